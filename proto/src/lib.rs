//! Messages, clients and servers generated from Tidegate's API.
//!
//! The package `tidegate.journal.v1` is the module `journal::v1`, and so on. Packages under `internal` are what roles
//! say to each other and store on disk; they are not part of the public API.

mod codec;
mod revision;

#[allow(missing_docs, unreachable_pub, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/packages.rs"));
}

pub use generated::tidegate::*;

/// Every file of the API with its imports, comments and HTTP rules, as an encoded `FileDescriptorSet`.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
