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
    /// Its files, as a gzipped `FileDescriptorSet`.
    pub fn packed_files(&self) -> Bytes {
        let set = RawSet { file: self.files.iter().map(|file| file.bytes.clone()).collect() }.encode_to_vec();
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&set).and_then(|()| encoder.finish()).expect("writing to memory cannot fail").into()
    }

    pub fn from_packed_files(packed: &[u8], services: Vec<String>) -> io::Result<Self> {
        let mut set = Vec::new();
        GzDecoder::new(packed).read_to_end(&mut set)?;
        Ok(Self::of_backend(File::decode_set(set.into())?, services))
    }
}
