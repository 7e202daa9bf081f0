//! Finds the misspelt names among a back end's `services`, and in routes that have no guard.

use gateway_spec::{RouteConfig, Spec};
use gateway_transcode::schema::Schema;

use super::guard_problems::{fits, is_slip, may_serve, services_in};

/// A back end may serve what its schema lacks, so only a name that is close to a known one counts.
pub fn name_problems<'a>(spec: &Spec, schema_of: impl Fn(&str) -> Option<&'a Schema>) -> Vec<String> {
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
    let schemas = Vec::from_iter(spec.backends.keys().filter_map(|name| schema_of(name)));
    let undescribed =
        Vec::from_iter(spec.backends.iter().filter(|(name, it)| !it.is_web() && schema_of(name).is_none()));
    for (index, route) in spec.routes.iter().enumerate().filter(|(_, route)| !route.is_guarded() && !route.is_web()) {
        if let Some((key, written, meant)) = slip_in(route, &schemas)
            && !undescribed.iter().any(|(name, _)| may_serve(spec, name, route, key == "method"))
        {
            problems.push(format!(
                "routes[{index}].{key}: {written:?} fits no known method, so calls go without this route's settings; \
                 did you mean `{meant}`?"
            ));
        }
    }
    problems
}

/// The key of `route` that is misspelt, its value, and the name that was meant.
fn slip_in<'a>(route: &'a RouteConfig, schemas: &[&'a Schema]) -> Option<(&'static str, &'a str, &'a str)> {
    let fitting = Vec::from_iter(services_in(schemas).filter(|(_, name)| fits(route, &route.service, name)));
    let (key, glob, known) = if fitting.is_empty() {
        ("service", &route.service, Vec::from_iter(services_in(schemas).map(|(_, name)| name)))
    } else {
        ("method", &route.method, fitting.iter().flat_map(|(schema, service)| schema.method_names(service)).collect())
    };
    let written = glob.as_ref()?.literal().filter(|_| !known.iter().any(|name| fits(route, glob, name)))?;
    let is_meant = |name: &&str| {
        let is_unqualified = name.strip_suffix(written).is_some_and(|package| package.ends_with('.'));
        is_unqualified || name.eq_ignore_ascii_case(written) || is_slip(written, name)
    };
    Some((key, written, known.into_iter().find(is_meant)?))
}
