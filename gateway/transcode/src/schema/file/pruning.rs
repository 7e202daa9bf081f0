//! Takes definitions out of a file, with their comments, and leaves the rest as it came.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet};

use bytes::Bytes;
use prost::Message;
use prost_types::SourceCodeInfo;

use super::{File, Outline, join};

/// The numbers of the fields that hold definitions. A comment's path has such a number and a place for each level.
const IN_FILE: [i32; 4] = [4, 5, 6, 7];
const IN_MESSAGE: [i32; 3] = [3, 4, 6];

/// Any definition.
#[derive(Message)]
struct Named {
    #[prost(string, tag = "1")]
    name: String,
}

/// A `DescriptorProto` whose inner messages stay encoded.
#[derive(Message)]
struct MessageOutline {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    field: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "3")]
    nested_type: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "4")]
    enum_type: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "5")]
    extension_range: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "6")]
    extension: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "7")]
    options: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "8")]
    oneof_decl: Vec<Bytes>,
    #[prost(bytes = "bytes", repeated, tag = "9")]
    reserved_range: Vec<Bytes>,
    #[prost(string, repeated, tag = "10")]
    reserved_name: Vec<String>,
    #[prost(int32, optional, tag = "11")]
    visibility: Option<i32>,
}

impl File {
    /// The same file without the definitions that have these full `names`. Such a message keeps its name, and no more,
    /// if something that is nested in it stays.
    pub(in crate::schema) fn without(&self, names: &BTreeSet<String>) -> Cow<'_, Self> {
        if names.is_empty() {
            return Cow::Borrowed(self);
        }
        let mut pruning = Pruning { names, removed: HashMap::new(), emptied: HashSet::new() };
        let [message_type, enum_type, service, extension] = [0, 1, 2, 3]
            .map(|part| pruning.list(self.package(), &[IN_FILE[part]], self.definitions()[part], part == 0));
        if pruning.removed.is_empty() && pruning.emptied.is_empty() {
            return Cow::Borrowed(self);
        }
        let comments = self.outline.source_code_info.iter().filter_map(|encoded| {
            let mut source = SourceCodeInfo::decode(encoded.clone()).ok()?;
            source.location.retain_mut(|it| pruning.new_path(&it.path).map(|path| it.path = path).is_some());
            Some(source.encode_to_vec().into())
        });
        let source_code_info = comments.collect();
        let outline = Outline { message_type, enum_type, service, extension, source_code_info, ..self.outline.clone() };
        let services = self.services().filter(|(name, _)| !names.contains(name)).map(|(_, it)| it.clone()).collect();
        Cow::Owned(Self { bytes: outline.encode_to_vec().into(), outline, services })
    }
}

struct Pruning<'a> {
    names: &'a BTreeSet<String>,
    /// The places that are gone from the list at each path, in order.
    removed: HashMap<Vec<i32>, Vec<i32>>,
    /// The paths of messages that have kept only their names and nested definitions.
    emptied: HashSet<Vec<i32>>,
}

impl Pruning<'_> {
    /// What stays of the `definitions` at `path`.
    fn list(&mut self, scope: &str, path: &[i32], definitions: &[Bytes], are_messages: bool) -> Vec<Bytes> {
        let mut kept = Vec::new();
        for (encoded, place) in definitions.iter().zip(0..) {
            let name = join(scope, &Named::decode(encoded.clone()).unwrap_or_default().name);
            let (is_hidden, within) = (self.names.contains(&name), format!("{name}."));
            let holds_hidden = self.names.range(within.clone()..).next().is_some_and(|it| it.starts_with(&within));
            let left = if are_messages && (is_hidden || holds_hidden) {
                self.message(&name, [path, &[place]].concat(), encoded)
            } else {
                (!is_hidden).then(|| encoded.clone())
            };
            match left {
                Some(left) => kept.push(left),
                None => self.removed.entry(path.to_vec()).or_default().push(place),
            }
        }
        kept
    }

    fn message(&mut self, name: &str, path: Vec<i32>, encoded: &Bytes) -> Option<Bytes> {
        let mut message = MessageOutline::decode(encoded.clone()).ok()?;
        let parts = [&message.nested_type, &message.enum_type, &message.extension];
        let [nested_type, enum_type, extension] =
            [0, 1, 2].map(|part| self.list(name, &[&path[..], &[IN_MESSAGE[part]]].concat(), parts[part], part == 0));
        if self.names.contains(name) {
            if nested_type.is_empty() && enum_type.is_empty() && extension.is_empty() {
                return None;
            }
            self.emptied.insert(path);
            message = MessageOutline { name: message.name, ..MessageOutline::default() };
        }
        Some(MessageOutline { nested_type, enum_type, extension, ..message }.encode_to_vec().into())
    }

    /// `None` if what was at `path` is gone.
    fn new_path(&self, path: &[i32]) -> Option<Vec<i32>> {
        let mut moved = path.to_vec();
        for at in (1..path.len()).step_by(2) {
            if let Some(removed) = self.removed.get(&path[..at]) {
                moved[at] -= removed.binary_search(&path[at]).err()? as i32;
            }
            if self.emptied.contains(&path[..=at]) && !path.get(at + 1).is_some_and(|part| IN_MESSAGE.contains(part)) {
                return None;
            }
        }
        Some(moved)
    }
}
