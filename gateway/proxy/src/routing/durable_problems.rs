//! Holds the fields and methods that routes' `durable` tables name against the back ends' schemas.

use gateway_spec::{RouteConfig, Spec, suggest};
use gateway_transcode::schema::{Method, ScalarPath, Schema};

const NOTICE: &str = "tidegate.calls.v1.DurableCall";

/// `schema_of` gives a back end's schema, if that is known.
pub fn durable_problems<'a>(spec: &Spec, schema_of: impl Fn(&str) -> Option<&'a Schema>) -> Vec<String> {
    let mut problems = Vec::new();
    for (index, route) in spec.routes.iter().enumerate() {
        let leads_to = |name: &&String| {
            !route.names_backends() || route.backend.as_ref() == Some(name) || route.split.contains_key(*name)
        };
        for (key, path) in route.durable.fields() {
            let methods =
                spec.backends.keys().filter(leads_to).filter_map(|it| schema_of(it)).flat_map(Schema::methods);
            let mut taken = methods.filter(|method| is_unary(method) && takes(spec, index, &method.path));
            problems.extend(taken.find_map(|method| {
                let fault = ScalarPath::new(method.input()?, path).err()?;
                Some(format!(
                    "routes[{index}].durable.{key}: {fault}, so durable calls to {} are refused; correct the field, or \
                     give that method a route of its own above this one",
                    method.path
                ))
            }));
        }
        let fault = route.durable.notify.as_ref().and_then(|path| fault_of_notices(spec, &schema_of, path));
        problems.extend(fault.map(|fault| format!("routes[{index}].durable.notify: {fault}")));
    }
    problems
}

fn fault_of_notices<'a>(spec: &Spec, schema_of: impl Fn(&str) -> Option<&'a Schema>, path: &str) -> Option<String> {
    let schemas: Vec<_> = spec.backends.keys().filter_map(|name| schema_of(name)).collect();
    let Some(method) = schemas.iter().find_map(|schema| schema.method(path)) else {
        let known = schemas.iter().flat_map(|schema| schema.methods()).map(|method| method.path.as_str());
        let is_certain = schemas.len() == spec.backends.values().filter(|backend| !backend.is_web()).count();
        return is_certain
            .then(|| format!("no back end has {path}, so notices cannot be delivered; {}", suggest(path, known)));
    };
    unfit_for_notices(method).map(|fault| format!("{fault}, so notices are not delivered"))
}

/// Why a method must not get notices: it would read one as some other request, and no guard stops them.
pub fn unfit_for_notices(method: &Method) -> Option<String> {
    let input = method.input()?.full_name();
    // A message of another package may be a copy, as where a team would rather not import Tidegate's files.
    let takes_notices = is_unary(method) && input.rsplit('.').next() == NOTICE.rsplit('.').next();
    (!takes_notices).then(|| format!("{} must be unary and take a {NOTICE}, and it takes a {input}", method.path))
}

fn is_unary(method: &Method) -> bool {
    !method.client_streaming && !method.server_streaming
}

/// Whether the route at `index` gets any calls to `path`.
fn takes(spec: &Spec, index: usize, path: &str) -> bool {
    let (service, method) = path.trim_start_matches('/').split_once('/').unwrap_or_default();
    let fits = |route: &RouteConfig| {
        [(&route.service, service), (&route.method, method)]
            .into_iter()
            .all(|(glob, name)| glob.as_ref().is_none_or(|glob| route.fits(glob, name)))
    };
    let takes_all =
        |route: &RouteConfig| !route.is_web() && fits(route) && route.authority.is_none() && route.metadata.is_empty();
    fits(&spec.routes[index]) && !spec.routes[..index].iter().any(|earlier| takes_all(earlier))
}
