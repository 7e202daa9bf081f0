//! One file of a schema, kept as the bytes that it came in, since prost-types would drop options that it does not know.

mod pruning;

use std::collections::{BTreeMap, HashSet};

use bytes::Bytes;
use prost::{DecodeError, Message};
use prost_types::source_code_info::Location;
use prost_types::{DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto, SourceCodeInfo};

use super::builtin;
use super::method::RawService;

#[derive(Clone, PartialEq)]
pub(super) struct File {
    pub(super) bytes: Bytes,
    outline: Outline,
    services: Vec<RawService>,
}

/// A `FileDescriptorProto` whose inner messages stay encoded.
#[derive(Clone, PartialEq, Message)]
struct Outline {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    package: String,
    #[prost(string, repeated, tag = "3")]
    dependency: Vec<String>,
    #[prost(bytes = "bytes", repeated, tag = "4")]
    message_type: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "5")]
    enum_type: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "6")]
    service: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "7")]
    extension: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "8")]
    options: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "9")]
    source_code_info: Vec<Bytes>,
    #[prost(int32, repeated, packed = "false", tag = "10")]
    public_dependency: Vec<i32>,
    #[prost(int32, repeated, packed = "false", tag = "11")]
    weak_dependency: Vec<i32>,
    #[prost(string, tag = "12")]
    syntax: String,
    #[prost(int32, optional, tag = "14")]
    edition: Option<i32>,
    #[prost(string, repeated, tag = "15")]
    option_dependency: Vec<String>,
}

/// A `FileDescriptorSet` whose files stay encoded.
#[derive(Message)]
pub(super) struct RawSet {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub(super) file: Vec<Bytes>,
}

/// The names that a file defines.
#[derive(Default)]
pub(super) struct Symbols {
    pub(super) names: Vec<String>,
    /// Each extension as the message that it extends and its number.
    pub(super) extensions: Vec<(String, i32)>,
}

impl File {
    pub(super) fn decode(bytes: Bytes) -> Result<Self, DecodeError> {
        let outline = Outline::decode(bytes.clone())?;
        let services = outline.service.iter().cloned().map(RawService::decode).collect::<Result<_, _>>()?;
        Ok(Self { bytes, outline, services })
    }

    pub(super) fn decode_set(bytes: Bytes) -> Result<Vec<Self>, DecodeError> {
        RawSet::decode(bytes)?.file.into_iter().map(Self::decode).collect()
    }

    fn empty(name: &str) -> Self {
        let outline = Outline { name: name.to_owned(), ..Outline::default() };
        Self { bytes: outline.encode_to_vec().into(), outline, services: Vec::new() }
    }

    pub(super) fn name(&self) -> &str {
        &self.outline.name
    }

    pub(super) fn package(&self) -> &str {
        &self.outline.package
    }

    pub(super) fn imports(&self) -> &[String] {
        &self.outline.dependency
    }

    pub(super) fn has_public_imports(&self) -> bool {
        !self.outline.public_dependency.is_empty()
    }

    /// With its edition, if it is in one.
    pub(super) fn syntax(&self) -> (&str, Option<i32>) {
        (&self.outline.syntax, self.outline.edition)
    }

    /// Its encoded `FileOptions`.
    pub(super) fn options(&self) -> Vec<u8> {
        self.outline.options.concat()
    }

    /// Its encoded messages, enums, services and extensions.
    pub(super) fn definitions(&self) -> [&[Bytes]; 4] {
        let Outline { message_type, enum_type, service, extension, .. } = &self.outline;
        [message_type, enum_type, service, extension]
    }

    /// Go sends one in place of a file that the program was built without.
    pub(super) fn is_placeholder(&self) -> bool {
        self.outline.syntax.starts_with('<') && self.definitions().iter().all(|part| part.is_empty())
    }

    pub(super) fn source_locations(&self) -> impl Iterator<Item = Location> {
        let sources = self.outline.source_code_info.iter().filter_map(|it| SourceCodeInfo::decode(it.clone()).ok());
        sources.flat_map(|source| source.location)
    }

    /// Each service with its full name.
    pub(super) fn services(&self) -> impl Iterator<Item = (String, &RawService)> {
        self.services.iter().map(|service| (join(self.package(), &service.name), service))
    }

    pub(super) fn service_names(&self) -> impl Iterator<Item = String> {
        self.services().map(|(name, _)| name)
    }

    /// The same file under another name, or with other names for its imports.
    pub(super) fn renamed(&self, name: String, imports: Vec<String>) -> Self {
        if name == self.name() && imports == self.imports() {
            return self.clone();
        }
        let outline = Outline { name, dependency: imports, ..self.outline.clone() };
        Self { bytes: outline.encode_to_vec().into(), outline, services: self.services.clone() }
    }

    /// Whether two files differ in no more than their names and comments.
    pub(super) fn defines_the_same(&self, other: &Self) -> bool {
        let bare = |file: &Self| Outline { name: String::new(), source_code_info: Vec::new(), ..file.outline.clone() };
        bare(self) == bare(other)
    }

    pub(super) fn symbols(&self) -> Symbols {
        let file = FileDescriptorProto::decode(self.bytes.clone()).unwrap_or_default();
        let mut symbols = Symbols::default();
        symbols.add(file.package(), &file.message_type, &file.enum_type, &file.extension);
        for (name, service) in self.services() {
            symbols.names.extend(service.method.iter().map(|method| join(&name, &method.name)));
            symbols.names.push(name);
        }
        symbols
    }
}

impl Symbols {
    fn add(
        &mut self,
        scope: &str,
        messages: &[DescriptorProto],
        enums: &[EnumDescriptorProto],
        extensions: &[FieldDescriptorProto],
    ) {
        for message in messages {
            let name = join(scope, message.name());
            self.names.extend(message.field.iter().map(|field| join(&name, field.name())));
            self.names.extend(message.oneof_decl.iter().map(|oneof| join(&name, oneof.name())));
            self.add(&name, &message.nested_type, &message.enum_type, &message.extension);
            self.names.push(name);
        }
        for enumeration in enums {
            self.names.push(join(scope, enumeration.name()));
            self.names.extend(enumeration.value.iter().map(|value| join(scope, value.name())));
        }
        for extension in extensions {
            self.names.push(join(scope, extension.name()));
            self.extensions.push((extension.extendee().trim_start_matches('.').to_owned(), extension.number()));
        }
    }
}

pub(super) fn join(scope: &str, name: &str) -> String {
    if scope.is_empty() { name.to_owned() } else { format!("{scope}.{name}") }
}

/// Orders files so that each follows its imports, whatever order they came in, and supplies the missing ones.
pub(super) fn with_imports_first(files: Vec<File>) -> Vec<File> {
    let real = files.into_iter().filter(|file| !file.is_placeholder());
    let mut waiting: BTreeMap<_, _> = real.map(|file| (file.name().to_owned(), file)).collect();
    let (mut ordered, mut visited) = (Vec::new(), HashSet::new());
    while let Some((name, root)) = waiting.pop_first() {
        visited.insert(name);
        let mut stack = vec![(root, 0)];
        while let Some((file, imports_done)) = stack.pop() {
            let Some(import) = file.imports().get(imports_done).cloned() else {
                ordered.push(file);
                continue;
            };
            stack.push((file, imports_done + 1));
            if visited.insert(import.clone()) {
                let found = waiting.remove(&import).or_else(|| builtin::standard_file(&import).cloned());
                // Servers often omit files that only declare options. An empty file serves as well as those.
                stack.push((found.unwrap_or_else(|| File::empty(&import)), 0));
            }
        }
    }
    ordered
}
