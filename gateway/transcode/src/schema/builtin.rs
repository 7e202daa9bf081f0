//! The descriptors that are built into the program.

use std::sync::LazyLock;

use bytes::Bytes;
use prost_reflect::DescriptorPool;

use super::file::File;
use super::link::Linked;

/// The well-known types, `google.rpc`'s error details, and the declaration of HTTP rules.
static STANDARD: LazyLock<Vec<File>> = LazyLock::new(|| {
    let mut files = decode(DescriptorPool::global().encode_to_vec());
    files.extend(with_usual_names(tonic_types::pb::FILE_DESCRIPTOR_SET, "google.rpc"));
    files.extend(decode(tidegate_proto::FILE_DESCRIPTOR_SET).into_iter().filter(|file| file.package() == "google.api"));
    files
});

pub(super) fn standard_file<'a>(name: &str) -> Option<&'a File> {
    STANDARD.iter().find(|file| file.name() == name)
}

/// The files whose types an `Any` may hold though no schema imports them. Each follows its imports.
pub(super) fn ambient_files<'a>() -> impl Iterator<Item = &'a File> {
    let names = ["any", "duration", "empty", "field_mask", "struct", "timestamp", "wrappers"];
    let well_known = names.into_iter().filter_map(|name| standard_file(&format!("google/protobuf/{name}.proto")));
    well_known.chain(STANDARD.iter().filter(|file| file.package() == "google.rpc"))
}

/// The types that are known without any schema.
pub fn standard_types() -> &'static DescriptorPool {
    static TYPES: LazyLock<DescriptorPool> = LazyLock::new(|| Linked::new(&[]).types);
    &TYPES
}

/// Tidegate's public files, with those of health and reflection.
pub(super) fn own_files() -> Vec<File> {
    let mut files = decode(tidegate_proto::FILE_DESCRIPTOR_SET);
    files.retain(|file| !file.package().starts_with("tidegate.internal") && file.package() != "google.protobuf");
    files.retain(|file| !matches!(file.name(), "google/api/field_behavior.proto" | "google/api/httpbody.proto"));
    files.extend(with_usual_names(tonic_health::pb::FILE_DESCRIPTOR_SET, "grpc.health.v1"));
    files.extend(with_usual_names(tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET, "grpc.reflection.v1"));
    files.extend(with_usual_names(tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET, "grpc.reflection.v1alpha"));
    files
}

/// The files of one package, in that package's directory. tonic compiles them under bare names.
fn with_usual_names(set: &'static [u8], package: &'static str) -> impl Iterator<Item = File> {
    decode(set).into_iter().filter(move |file| file.package() == package).map(move |file| {
        let base = file.name().rsplit('/').next().unwrap_or_default();
        let base = if base.starts_with("reflection") { "reflection.proto" } else { base };
        file.renamed(format!("{}/{base}", package.replace('.', "/")), file.imports().to_vec())
    })
}

fn decode(set: impl Into<Bytes>) -> Vec<File> {
    File::decode_set(set.into()).expect("the descriptors were built with this program")
}
