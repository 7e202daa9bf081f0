//! Compiles every file under `tidegate/` with protox, so that no protoc is needed.

use std::{env, error::Error, fs, path::PathBuf};

use walkdir::WalkDir;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=tidegate");
    println!("cargo::rerun-if-changed=imports");

    let mut compiler = protox::Compiler::new(["imports", "."])?;
    compiler.include_imports(true).include_source_info(true);
    // For the gateway, which compiles its users' files.
    compiler.open_files(["imports/google/api/field_behavior.proto", "imports/google/api/httpbody.proto"])?;
    for entry in WalkDir::new("tidegate").sort_by_file_name() {
        let path = entry?.into_path();
        if path.extension().is_some_and(|extension| extension == "proto") {
            compiler.open_file(path).map_err(|error| format!("{error:?}"))?;
        }
    }

    // Encoded by protox, since a trip through prost-types would drop the HTTP rules.
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;

    let mut files = compiler.file_descriptor_set();
    files.file.retain(|file| !file.package().starts_with("google.api"));
    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names();
    tonic_prost_build::configure()
        .build_transport(false)
        .codec_path("crate::codec::SmallBuffers")
        .boxed(".tidegate.tasks.v1.TaskSpec.undo")
        .bytes(".")
        .btree_map(".")
        .include_file("packages.rs")
        .compile_fds_with_config(files, config)?;
    Ok(())
}
