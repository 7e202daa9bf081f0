//! Decodes as much of a schema as prost-reflect can, for JSON.

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};

use prost::Message;
use prost_reflect::{DescriptorPool, Kind, MessageDescriptor};

use super::builtin;
use super::file::{File, RawSet};

pub(super) struct TypePool {
    pub(super) types: DescriptorPool,
    /// The reason for each file that was left out.
    left_out: HashMap<String, String>,
}

impl TypePool {
    /// `files` come after their imports.
    pub(super) fn new(files: &[File]) -> Self {
        let names: HashSet<_> = files.iter().map(File::name).collect();
        let files: Vec<_> =
            files.iter().chain(builtin::ambient_files().filter(|f| !names.contains(f.name()))).collect();
        let mut pool = Self { types: DescriptorPool::new(), left_out: HashMap::new() };
        pool.add(&files);
        pool
    }

    /// The types, if `file` is among them.
    pub(super) fn with(&self, file: &File) -> Result<&DescriptorPool, &str> {
        self.left_out.get(file.name()).map_or(Ok(&self.types), |reason| Err(reason))
    }

    /// Adds the files together or, failing that, by halves, so that a few bad ones cost few attempts.
    fn add(&mut self, files: &[&File]) {
        let mut usable = Vec::new();
        for &file in files {
            let own = file.uses_editions().then(|| format!("{} uses protobuf editions", file.name()));
            match own.or_else(|| file.imports().iter().find_map(|import| self.left_out.get(import).cloned())) {
                Some(reason) => drop(self.left_out.insert(file.name().to_owned(), reason)),
                None => usable.push(file),
            }
        }
        match (extended(&self.types, &usable), usable.as_slice()) {
            (Ok(types), _) => self.types = types,
            (Err(_), []) => {}
            (Err(error), [file]) => {
                self.left_out.insert(file.name().to_owned(), format!("{} cannot be decoded: {error}", file.name()));
            }
            (Err(_), _) => usable.chunks(usable.len().div_ceil(2)).for_each(|half| self.add(half)),
        }
    }
}

fn extended(types: &DescriptorPool, files: &[&File]) -> Result<DescriptorPool, String> {
    let set = RawSet { file: files.iter().map(|file| file.without_bare_locations()).collect() }.encode_to_vec();
    let mut types = types.clone();
    // prost-reflect trusts descriptors to come from a compiler, and panics on some that do not.
    catch_unwind(AssertUnwindSafe(|| types.decode_file_descriptor_set(set.as_slice())))
        .map_err(|_| "it is malformed".to_owned())?
        .map_err(|error| error.to_string())?;
    let malformed = types.all_messages().find(|message| message.is_map_entry() && !is_sound_map_entry(message));
    match malformed {
        Some(entry) => Err(format!("{} is not a valid map entry", entry.full_name())),
        None => Ok(types),
    }
}

fn is_sound_map_entry(entry: &MessageDescriptor) -> bool {
    let (Some(key), Some(value)) = (entry.get_field(1), entry.get_field(2)) else { return false };
    let bad_key = matches!(key.kind(), Kind::Double | Kind::Float | Kind::Bytes | Kind::Message(_) | Kind::Enum(_));
    !bad_key && !key.is_list() && !value.is_list()
}
