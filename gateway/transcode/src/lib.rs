//! Internal to Tidegate. It offers no stable Rust API.
//!
//! What the gateway knows of APIs, and how it turns gRPC-Web, Connect and REST into gRPC calls to any tower `Service`.
//! It knows nothing of routes or back ends.

#![allow(missing_docs, reason = "only the gateway's other crates use this one, and most names say enough")]

pub mod compression;
mod convert;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod protocols;
pub mod schema;

pub use self::convert::convert;
pub use self::protocols::{
    Abandonment, AnsweredBy, Audience, Converted, Describer, OPENAPI_PATH, Scheme, Terms, Transcoder, knowing_details,
    own_details, protocol_name, recode, redacted, template,
};
