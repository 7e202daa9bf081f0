//! Finds the misspelt names among a back end's `services`.

use gateway_spec::Spec;
use gateway_transcode::schema::Schema;

use super::guard_problems::is_slip;

/// A back end may serve what its schema lacks, so only a name that is close to an unlisted one counts.
pub fn service_problems<'a>(spec: &Spec, schema_of: impl Fn(&str) -> Option<&'a Schema>) -> Vec<String> {
    let mut problems = Vec::new();
    for (name, backend) in &spec.backends {
        let Some((listed, schema)) = backend.services.as_ref().zip(schema_of(name)) else { continue };
        let unlisted = || schema.services().filter(|service| !listed.iter().any(|glob| glob.matches(service)));
        for written in listed.iter().filter_map(|glob| glob.literal()) {
            if !schema.services().any(|service| service == written)
                && let Some(meant) = unlisted().find(|service| is_slip(written, service))
            {
                problems
                    .push(format!("backends.{name}.services: its schema has no {written}; did you mean `{meant}`?"));
            }
        }
    }
    problems
}
