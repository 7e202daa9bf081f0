//! Compiles the test protos with protox.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto", "../../proto/imports"])?;
    compiler.include_imports(true).include_source_info(true);
    compiler.open_files(["test/echo/v1/echo.proto", "test/mirror/v1/mirror.proto"])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), compiler.encode_file_descriptor_set())?;

    let bank = protox::compile(["test/bank/v1/bank.proto"], ["proto"])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("bank.bin"), prost::Message::encode_to_vec(&bank))?;

    let mut files = compiler.file_descriptor_set();
    files.file.retain(|file| file.package() == "test.echo.v1");
    tonic_prost_build::configure().build_client(false).build_server(false).compile_fds(bank)?;
    tonic_prost_build::configure().build_transport(false).bytes(".").compile_fds(files)?;
    Ok(())
}
