//! A schema as bytes, so that it can outlast the process that learnt it.

use std::io::{self, Read, Write};

use bytes::Bytes;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use prost::Message;

use super::Schema;
use super::file::{File, RawSet};

impl Schema {
    pub fn packed_files(&self) -> Bytes {
        pack(self.files.iter().map(|file| file.bytes.clone()).collect())
    }

    pub fn from_packed_files(packed: &[u8], services: Vec<String>) -> io::Result<Self> {
        Ok(Self::of_backend(unpack(packed)?, services))
    }
}

/// Encoded files as a gzipped `FileDescriptorSet`.
pub(super) fn pack(files: Vec<Bytes>) -> Bytes {
    let (set, mut encoder) = (RawSet { file: files }.encode_to_vec(), GzEncoder::new(Vec::new(), Compression::fast()));
    encoder.write_all(&set).and_then(|()| encoder.finish()).expect("writing to memory cannot fail").into()
}

pub(super) fn unpack(packed: &[u8]) -> io::Result<Vec<File>> {
    let mut set = Vec::new();
    GzDecoder::new(packed).read_to_end(&mut set)?;
    Ok(File::decode_set(set.into())?)
}
