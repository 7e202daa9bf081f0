//! Finds the misspelt names among the `services` of a back end or of OpenAPI, and in routes that have no guard.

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
    let known = || services_in(&schemas).map(|(_, service)| service);
    for glob in spec.http.openapi.services.iter().flatten().filter(|glob| !known().any(|it| glob.matches(it))) {
        let written = glob.as_str();
        let is_meant = |service: &&str| match written.strip_suffix('*') {
            Some(start) => service.get(..start.len()).is_some_and(|it| is_slip(start, it)),
            None => is_slip_or_short(written, service),
        };
        if let Some(meant) = known().find(is_meant) {
            problems.push(format!("http.openapi.services: {written:?} fits no known service; did you mean `{meant}`?"));
        }
    }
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
    Some((key, written, known.into_iter().find(|name| is_slip_or_short(written, name))?))
}

/// Whether `written` is `name` misspelt, or without its package.
fn is_slip_or_short(written: &str, name: &str) -> bool {
    let is_unqualified = name.strip_suffix(written).is_some_and(|package| package.ends_with('.'));
    is_unqualified || name.eq_ignore_ascii_case(written) || is_slip(written, name)
}
