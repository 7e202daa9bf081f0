//! Catches a misspelt back end, method or code, which would otherwise pause or find nothing without a word.

use gateway_proxy::routing::Snapshot;
use gateway_spec::suggest;
use tidegate_rpc::call_filter::MethodGlob;
use tidegate_rpc::{Reason, Refusal, status};

const MAX_TEXT_BYTES: usize = 1024;

pub(super) fn check_length(what: &str, text: &str) -> Result<(), Refusal> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(mistake(format!("{what} has {} bytes, and the limit is {MAX_TEXT_BYTES}", text.len())));
    }
    Ok(())
}

pub(super) fn check_pause(snapshot: &Snapshot, backend: &str, method: &str) -> Result<(), Refusal> {
    if backend.is_empty() && method.trim_start_matches('/').is_empty() {
        return Err(mistake("a pause needs a back end or a method; the method * pauses all".to_owned()));
    }
    check_length("the back end", backend).and(check_length("the method", method))?;
    check_backend(snapshot, backend).and(check_method(snapshot, backend, method))
}

/// An empty name means any.
pub(super) fn check_backend(snapshot: &Snapshot, name: &str) -> Result<(), Refusal> {
    if name.is_empty() || snapshot.backend(name).is_some() {
        return Ok(());
    }
    let advice = suggest(name, snapshot.backends().map(|(backend, _)| backend.name()));
    Err(mistake(format!("there is no back end {name:?}; {advice}")))
}

pub(super) fn check_code(name: &str) -> Result<(), Refusal> {
    check_length("a code", name)?;
    status::code_named(name).map(drop).ok_or_else(|| {
        let advice = suggest(&name.to_uppercase(), (0..=16).map(|number| status::code_name(number.into())));
        mistake(format!("{name:?} is no gRPC code; {advice}"))
    })
}

/// It passes where a back end with no schema may have such a method.
pub(super) fn check_method(snapshot: &Snapshot, backend: &str, glob: &str) -> Result<(), Refusal> {
    let mut known = Vec::new();
    for (_, discovered) in snapshot.backends().filter(|(it, _)| backend.is_empty() || it.name() == backend) {
        let Some(schema) = &discovered.schema else { return Ok(()) };
        let former = discovered.former_methods.iter().map(String::as_str);
        known.extend(schema.methods().map(|method| method.path.as_str()).chain(former));
    }
    let pattern = MethodGlob::new(glob);
    if known.is_empty() || known.iter().any(|path| pattern.matches(path)) {
        return Ok(());
    }
    let advice = match glob.contains(['/', '.']) {
        true => suggest(glob, known.iter().copied()),
        false => suggest(glob, known.iter().filter_map(|path| path.rsplit('/').next())),
    };
    Err(mistake(format!("the method {glob:?} fits none that is known; {advice}")))
}

pub(super) fn mistake(message: String) -> Refusal {
    Reason::FilterInvalid.refusal(message)
}
