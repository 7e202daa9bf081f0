//! Reads a schema from files, for back ends without reflection.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gateway_spec::SchemaConfig;
use protox::file::FileResolver;
use tidegate_rpc::text;
use walkdir::WalkDir;

use super::file::File;
use super::{Schema, builtin};

#[derive(Debug, thiserror::Error)]
pub(crate) enum LoadError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: String },
    #[error("{} is not a descriptor set; make one with `buf build -o` or `protoc --include_imports -o`", .0.display())]
    NotDescriptors(PathBuf),
    #[error("{0}; check the file and the import paths")]
    Compile(String),
    #[error(
        "{file} is in a protobuf edition, which needs protoc; give `descriptor_set = \"api.binpb\"` in place of \
         `proto_files`, after running: {command}"
    )]
    Edition { file: String, command: String },
    #[error("no service is defined in {0}; name the files that hold the services")]
    NoService(String),
}

impl Schema {
    /// Reads the files that `config` names, if it names any. It blocks.
    pub fn from_files(config: &SchemaConfig) -> Option<Result<Self, String>> {
        let loaded = match &config.descriptor_set {
            Some(path) => Self::from_descriptor_set(path),
            None if config.proto_files.is_empty() => return None,
            None => Self::from_protos(&config.proto_files, &config.import_paths),
        };
        Some(loaded.map_err(|error| error.to_string()))
    }

    pub(crate) fn from_descriptor_set(path: &Path) -> Result<Self, LoadError> {
        let bytes = fs::read(path).map_err(unreadable(path))?;
        let files = File::decode_set(bytes.into()).map_err(|_| LoadError::NotDescriptors(path.to_owned()))?;
        let services = files.iter().flat_map(File::service_names).collect();
        with_services(files, services, &[path.to_owned()])
    }

    /// Compiles `sources`, which are files or directories. Imports are looked for in `import_paths`, then beside the
    /// sources, then among Google's common files.
    pub(crate) fn from_protos(sources: &[PathBuf], import_paths: &[PathBuf]) -> Result<Self, LoadError> {
        let canonical = |path: &Path| path.canonicalize().map_err(unreadable(path));
        let mut roots = import_paths.iter().map(|path| canonical(path)).collect::<Result<Vec<_>, _>>()?;
        let mut paths = Vec::new();
        for source in sources {
            if fs::metadata(source).map_err(unreadable(source))?.is_dir() {
                let root = canonical(source)?;
                paths.extend(protos_under(&root)?);
                roots.push(root);
            } else {
                // The file itself may be a link to elsewhere, as in a Kubernetes ConfigMap.
                let root = canonical(Path::new(".").join(source).parent().unwrap_or(source))?;
                paths.extend(source.file_name().map(|name| root.join(name)));
                roots.push(root);
            }
        }
        let names: Vec<_> =
            paths.iter().filter_map(|path| roots.iter().find_map(|root| path.strip_prefix(root).ok())).collect();

        let in_edition = Rc::default();
        let resolver = Resolver { roots: roots.clone(), in_edition: Rc::clone(&in_edition) };
        let mut compiler = protox::Compiler::with_file_resolver(resolver);
        compiler.include_imports(true).include_source_info(true);
        compiler.open_files(&names).map_err(|error| match in_edition.take() {
            Some(file) => LoadError::Edition { file, command: protoc_command(&roots, &names) },
            // Only the Debug form has the file and the line.
            None => LoadError::Compile(format!("{error:?}")),
        })?;
        let named: HashSet<_> = compiler.files().filter(|file| !file.is_import()).map(|file| file.name()).collect();
        let files = File::decode_set(compiler.encode_file_descriptor_set().into()).expect("protox encoded it");
        let services = files.iter().filter(|file| named.contains(file.name())).flat_map(File::service_names).collect();
        with_services(files, services, sources)
    }
}

fn protoc_command(roots: &[PathBuf], names: &[&Path]) -> String {
    let mut seen = HashSet::new();
    let includes = roots.iter().filter(|root| seen.insert(*root)).map(|root| format!("-I{}", root.display()));
    let words: Vec<_> = includes.chain(names.iter().map(|name| name.display().to_string())).collect();
    let quoted = shlex::try_join(words.iter().map(String::as_str)).expect("no path holds a NUL");
    format!("protoc --include_imports --include_source_info -o api.binpb {quoted}")
}

fn with_services(files: Vec<File>, services: Vec<String>, sources: &[PathBuf]) -> Result<Schema, LoadError> {
    if services.is_empty() {
        let sources: Vec<_> = sources.iter().map(|source| source.display().to_string()).collect();
        return Err(LoadError::NoService(sources.join(", ")));
    }
    Ok(Schema::of_backend(files, services))
}

fn protos_under(root: &Path) -> Result<Vec<PathBuf>, LoadError> {
    let visible =
        |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.');
    let mut paths = Vec::new();
    for entry in WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter().filter_entry(visible) {
        let path = entry.map_err(unreadable(root))?.into_path();
        paths.extend(path.extension().is_some_and(|extension| extension == "proto").then_some(path));
    }
    Ok(paths)
}

fn unreadable<E: std::fmt::Display>(path: &Path) -> impl FnOnce(E) -> LoadError {
    move |cause| LoadError::Read { path: path.to_owned(), cause: cause.to_string() }
}

/// Unlike protox's own resolver, it accepts a byte order mark and knows `google/api` and `google/rpc`.
struct Resolver {
    roots: Vec<PathBuf>,
    /// The file that could not be parsed, if it is in an edition.
    in_edition: Rc<Cell<Option<String>>>,
}

impl FileResolver for Resolver {
    fn open_file(&self, name: &str) -> Result<protox::file::File, protox::Error> {
        if let Some(path) = self.roots.iter().map(|root| root.join(name)).find(|path| path.is_file()) {
            let bytes = fs::read(&path).map_err(|error| protox::Error::new(unreadable(&path)(error).to_string()))?;
            let source = text::decode_lossy(&bytes).replace("\r\n", "\n");
            let names_edition = |line: &str| line.split('=').next().is_some_and(|key| key.trim() == "edition");
            return protox::file::File::from_source(name, &source)
                .inspect_err(|_| self.in_edition.set(source.lines().any(names_edition).then(|| name.to_owned())));
        }
        let file = builtin::standard_file(name).ok_or_else(|| protox::Error::file_not_found(name))?;
        protox::file::File::decode_file_descriptor_proto(file.bytes.clone()).map_err(protox::Error::new)
    }
}
