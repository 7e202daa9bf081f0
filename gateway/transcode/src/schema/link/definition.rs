//! Takes a file apart into its top-level definitions.

use std::collections::HashMap;

use prost::Message;
use prost_types::SourceCodeInfo;

use super::descriptors::{Features, FileProto};
use crate::schema::file::{File, join};

/// The numbers of a file's fields, with which the paths of comments start.
const MESSAGE: i32 = 4;
const ENUM: i32 = 5;
const SERVICE: i32 = 6;
const EXTENSION: i32 = 7;

/// A message with all that is nested in it, an enum, an extension or a service.
pub(super) struct Definition<'a> {
    /// A file that holds only this, and is called by its full name.
    pub(super) proto: FileProto,
    pub(super) file: &'a File,
    pub(super) features: Result<Features, String>,
}

/// One that cannot be decoded is left out, and so is missing for whatever uses it.
pub(super) fn all_in(file: &File) -> Vec<Definition<'_>> {
    let (features, mut comments) = (Features::of(file), comments_of(file));
    let mut definitions = Vec::new();
    for (part, encoded) in [MESSAGE, ENUM, SERVICE, EXTENSION].into_iter().zip(file.definitions()) {
        for (bytes, place) in encoded.iter().cloned().zip(0..) {
            let mut proto = FileProto { package: file.package().to_owned(), ..FileProto::default() };
            let name = match part {
                MESSAGE => Message::decode(bytes).map(|it| &proto.message.insert(it).name),
                ENUM => Message::decode(bytes).map(|it| &proto.enumeration.insert(it).name),
                SERVICE => Message::decode(bytes).map(|it| &proto.service.insert(it).name),
                _ => Message::decode(bytes).map(|it| &proto.extension.insert(it).name),
            };
            let Ok(name) = name else { continue };
            (proto.name, proto.comments) = (join(file.package(), name), comments.remove(&(part, place)));
            definitions.push(Definition { proto, file, features: features.clone() });
        }
    }
    definitions
}

/// By the start of their paths, which are changed to those of a definition that is alone in its file.
fn comments_of(file: &File) -> HashMap<(i32, i32), SourceCodeInfo> {
    let mut comments = HashMap::<_, SourceCodeInfo>::new();
    for mut location in file.source_locations() {
        if let [part, place, ..] = &mut location.path[..]
            && (location.leading_comments.is_some() || location.trailing_comments.is_some())
        {
            comments.entry((*part, std::mem::take(place))).or_default().location.push(location);
        }
    }
    comments
}
