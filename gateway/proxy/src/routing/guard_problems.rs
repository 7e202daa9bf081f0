//! Finds the guards that guard nothing, by holding the routes against the back ends' schemas.

use gateway_spec::{Glob, RouteConfig, Spec, Text, is_any, suggest};
use gateway_transcode::schema::Schema;

/// The guards and denials that fit no method. A misspelt one leaves its calls to a later route, or lets them pass.
///
/// `schema_of` gives a back end's schema, if that is known.
pub fn guard_problems<'a>(spec: &Spec, schema_of: impl Fn(&str) -> Option<&'a Schema>) -> Vec<String> {
    let schemas: Vec<_> = spec.backends.keys().filter_map(|name| schema_of(name)).collect();
    if schemas.is_empty() {
        return Vec::new();
    }
    let undescribed: Vec<_> = spec.backends.keys().filter(|name| schema_of(name).is_none()).collect();
    let mut problems = Vec::new();
    for (index, route) in spec.routes.iter().enumerate().filter(|(_, route)| route.is_guarded() && !route.is_web()) {
        let fits = |glob: &Option<Text<Glob>>, name: &str| fits(route, glob, name);
        let services = || services_in(&schemas);
        let fitting: Vec<_> = services().filter(|(_, name)| fits(&route.service, name)).collect();
        let wanted = route.service.as_ref().and_then(|glob| glob.literal());
        let is_misspelt =
            fitting.is_empty() && services().any(|(_, known)| wanted.is_some_and(|it| is_slip(it, known)));
        let uncertain = !is_misspelt && undescribed.iter().any(|it| may_serve(spec, it, route, !fitting.is_empty()));
        if uncertain || fitting.iter().any(|(schema, service)| schema.method_names(service).next().is_none()) {
            continue;
        }
        let methods = || fitting.iter().flat_map(|(schema, service)| schema.method_names(service));
        let mut report = |key: &str, wrong: &Option<Text<Glob>>, known: Vec<&str>| {
            let Some(wrong) = wrong.as_ref().map(|glob| glob.as_str()).filter(|wrong| *wrong != "*") else {
                return;
            };
            let suffix = format!(".{}", wrong.trim_start_matches('.'));
            let advice = match known.iter().find(|name| format!(".{name}").ends_with(&suffix)) {
                Some(full) => format!("did you mean `{full}`?"),
                None => suggest(wrong, known),
            };
            problems
                .push(format!("routes[{index}].{key}: {wrong:?} fits no known method, so it guards nothing; {advice}"));
        };
        if fitting.is_empty() {
            report("service", &route.service, services().map(|(_, name)| name).collect());
            continue;
        }
        let matched: Vec<_> = methods().filter(|name| fits(&route.method, name)).collect();
        if matched.is_empty() {
            report("method", &route.method, methods().collect());
            continue;
        }
        for (place, rule) in route.deny.iter().enumerate() {
            if !matched.iter().any(|name| fits(&rule.method, name)) {
                report(&format!("deny[{place}].method"), &rule.method, matched.clone());
            }
        }
        let mut paths =
            fitting.iter().flat_map(|(schema, service)| schema.method_names(service).map(move |it| (*service, it)));
        // A route for any call is a safety net, for the methods that are yet to come.
        let is_specific = !is_any(&route.service) || !is_any(&route.method);
        if is_specific
            && paths
                .all(|(service, method)| !fits(&route.method, method) || is_opened_before(spec, index, service, method))
        {
            problems.push(format!(
                "routes[{index}]: earlier routes take every known method that this one fits, so it guards nothing; \
                     move it above them"
            ));
        }
    }
    problems
}

/// Whether `name` fits `glob`, which is part of `route`. An absent one fits any.
pub(super) fn fits(route: &RouteConfig, glob: &Option<Text<Glob>>, name: &str) -> bool {
    glob.as_ref().is_none_or(|glob| route.fits(glob, name))
}

/// Each service's name, after its schema.
pub(super) fn services_in<'a>(schemas: &[&'a Schema]) -> impl Iterator<Item = (&'a Schema, &'a str)> {
    schemas.iter().flat_map(|schema| schema.services().map(move |name| (*schema, name)))
}

/// Whether an open route above the one at `index` takes all the calls to a method that the latter is written for.
fn is_opened_before(spec: &Spec, index: usize, service: &str, method: &str) -> bool {
    let first = spec.routes[..index].iter().find(|earlier| {
        !earlier.is_web()
            && fits(earlier, &earlier.service, service)
            && fits(earlier, &earlier.method, method)
            && earlier.covers_conditions_of(&spec.routes[index])
    });
    first.is_some_and(|earlier| earlier.open)
}

/// Whether `backend`, which has no schema, may get calls by `route`. `described` says that a schema has its service.
pub(super) fn may_serve(spec: &Spec, backend: &str, route: &RouteConfig, described: bool) -> bool {
    let service = route.service.as_ref().map_or("*", |glob| glob.as_str());
    if service.starts_with('.') {
        // No path with such a name is accepted.
        return false;
    }
    if route.backend.is_some() || !route.split.is_empty() {
        return route.backend.as_deref() == Some(backend) || route.split.contains_key(backend);
    }
    let (config, is_glob) = (&spec.backends[backend], service.contains(['*', '?']));
    let may_fit = |listed: &Text<Glob>| match (listed.literal(), &route.service) {
        (Some(name), Some(glob)) => glob.matches_any_case(name),
        _ => is_glob || listed.matches_any_case(service),
    };
    let takes_unclaimed = config.default || config.services.is_none();
    config.services.iter().flatten().any(may_fit) || (takes_unclaimed && (is_glob || !described))
}

/// Whether `written` is `known` with a letter or two wrong. Another version number is another service.
pub(super) fn is_slip(written: &str, known: &str) -> bool {
    let digits = |name: &str| name.chars().filter(char::is_ascii_digit).collect::<String>();
    strsim::damerau_levenshtein(written, known) <= 2 && digits(written) == digits(known)
}
