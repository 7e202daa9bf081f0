//! What is known about a back end's schema, and how each finding changes that.

use std::collections::BTreeSet;
use std::sync::Arc;

use gateway_spec::SchemaConfig;
use gateway_transcode::schema::{FetchError, Schema};
use tidegate_proto::internal::calls::v1::SavedSchema;
use tonic::Code;

const MAX_FORMER_METHODS: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SchemaSource {
    /// The back end has never answered.
    #[default]
    Unknown,
    /// It has answered that it has no reflection, or it is not asked.
    None,
    Reflection,
    DescriptorSet,
    ProtoFiles,
}

/// What is known about a back end's API.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DiscoveredSchema {
    pub source: SchemaSource,
    /// The last good one.
    pub schema: Option<Arc<Schema>>,
    /// The paths of methods that an earlier schema had, and this one has not.
    pub former_methods: Arc<BTreeSet<String>>,
    /// It comes from before this process started, and the back end has not answered since.
    pub is_loaded: bool,
    /// The resource manager has been asked for what was known before this process started.
    pub has_sought_saved: bool,
    /// Its last answer was an error that may pass, or it has lost the reflection that it had.
    pub is_refused: bool,
    /// Why the last try gave no schema.
    pub error: Option<String>,
    /// The first try is over, however it went.
    pub tried: bool,
    /// The back end was added more than `DISCOVERY_WAIT` ago.
    pub overdue: bool,
}

impl DiscoveredSchema {
    /// Takes in where the configuration says that the schema comes from.
    pub(super) fn configure(&mut self, config: &SchemaConfig, loaded: Option<Arc<Schema>>) {
        let source = match &loaded {
            Some(_) if config.descriptor_set.is_some() => SchemaSource::DescriptorSet,
            Some(_) => SchemaSource::ProtoFiles,
            None if !config.reflection => SchemaSource::None,
            // What files said stands until reflection says otherwise, so that a reload drops no route.
            None if self.schema.is_some() => return self.source = SchemaSource::Reflection,
            None => return,
        };
        // What has been worked out from the schema stays valid for as long as it is the same one.
        if self.schema != loaded {
            self.replace_schema(loaded);
        }
        (self.source, self.error, self.is_loaded, self.is_refused) = (source, None, false, false);
    }

    /// Whether it has answered with no schema, and a saved one may yet say what it serves.
    pub fn awaits_saved(&self) -> bool {
        self.source == SchemaSource::None && self.error.is_some() && !self.has_sought_saved
    }

    /// Whether a saved schema would be better than what is known.
    pub fn wants_saved(&self) -> bool {
        self.source == SchemaSource::Unknown || self.awaits_saved()
    }

    /// Takes in what was known before this process started, to the same effect before or after the first answer.
    pub(super) fn take_in_saved(&mut self, schema: Option<Arc<Schema>>, former_methods: Vec<String>) {
        let has_no_reflection = self.source == SchemaSource::None && !self.is_refused;
        self.source = if schema.is_some() { SchemaSource::Reflection } else { SchemaSource::None };
        self.former_methods = Arc::new(former_methods.into_iter().collect());
        (self.schema, self.is_loaded) = (schema, true);
        if has_no_reflection {
            self.lose_reflection();
        }
    }

    /// Of a schema, all its own methods are remembered, and no older ones, which may have moved to another back end.
    fn lose_reflection(&mut self) {
        if let Some(schema) = self.schema.take() {
            self.former_methods = Arc::new(schema.methods().map(|method| method.path.clone()).collect());
        }
        (self.source, self.is_loaded, self.is_refused) = (SchemaSource::None, false, false);
    }

    pub(crate) fn had_service(&self, service: &str) -> bool {
        let prefix = format!("/{service}/");
        self.former_methods.range(prefix.clone()..).next().is_some_and(|path| path.starts_with(&prefix))
    }

    /// Whether both would be saved alike.
    pub fn says_the_same(&self, other: &Self) -> bool {
        let schema = |discovered: &Self| discovered.schema.as_ref().map(Arc::as_ptr);
        (self.source, self.wants_saved(), schema(self)) == (other.source, other.wants_saved(), schema(other))
    }

    pub fn to_saved(&self, source: String) -> SavedSchema {
        SavedSchema {
            source,
            files: self.schema.as_ref().map(|schema| schema.packed_files()).unwrap_or_default(),
            services: self.schema.iter().flat_map(|schema| schema.services()).map(str::to_owned).collect(),
            former_methods: self.former_methods.iter().cloned().collect(),
        }
    }

    fn replace_schema(&mut self, new: Option<Arc<Schema>>) {
        let old = std::mem::replace(&mut self.schema, new);
        let newest_first = old.iter().flat_map(|old| old.methods()).map(|it| &it.path).chain(&*self.former_methods);
        let gone = newest_first.filter(|path| self.schema.as_ref().is_none_or(|new| new.method(path).is_none()));
        self.former_methods = Arc::new(gone.take(MAX_FORMER_METHODS).cloned().collect());
    }

    pub(super) fn take_in(&mut self, outcome: Result<Arc<Schema>, FetchError>) {
        self.tried = true;
        self.error = outcome.as_ref().err().map(ToString::to_string);
        match outcome {
            Ok(schema) => {
                (self.is_loaded, self.is_refused) = (false, false);
                if self.schema.as_ref() != Some(&schema) {
                    self.replace_schema(Some(schema));
                }
                if matches!(self.source, SchemaSource::Unknown | SchemaSource::None) {
                    self.source = SchemaSource::Reflection;
                }
            }
            Err(FetchError::Down(_) | FetchError::Busy(..)) => {}
            // What was loaded may be of another server that had this address.
            Err(FetchError::NoReflection(Code::Unimplemented, _)) if self.schema.is_none() || self.is_loaded => {
                self.lose_reflection();
            }
            // It may be the same server with a passing fault, whose calls must not go to another back end.
            Err(FetchError::NoReflection(..) | FetchError::Invalid(..)) => {
                self.is_refused = true;
                if self.source == SchemaSource::Unknown {
                    self.source = SchemaSource::None;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_saved_schema_has_the_same_effect_before_and_after_the_first_answer() {
        let schema = Arc::new(Schema::own());
        let service = schema.services().next().unwrap();
        for (code, is_kept) in [(Code::Unauthenticated, true), (Code::Unimplemented, false)] {
            let load = |it: &mut DiscoveredSchema| it.take_in_saved(Some(schema.clone()), vec!["/moved.S/M".into()]);
            let answer = |it: &mut DiscoveredSchema| it.take_in(Err(FetchError::NoReflection(code, "no".into())));
            let (mut loaded_first, mut answered_first) = Default::default();
            load(&mut loaded_first);
            answer(&mut loaded_first);
            answer(&mut answered_first);
            assert!(answered_first.wants_saved());
            load(&mut answered_first);
            assert_eq!(loaded_first, answered_first);
            assert_eq!((loaded_first.schema.is_some(), loaded_first.had_service(service)), (is_kept, !is_kept));
            assert_eq!(loaded_first.had_service("moved.S"), is_kept);
            assert!(!loaded_first.had_service(&service[..3]));
        }
    }
}
