//! Path templates, and the router that is built of them.

use http::Method;

use super::router::{Routed, Router};
use super::template::{Segment, Template};

/// The input is a template, a space and a path. Any path that matches gives a value for each variable, and a path
/// that is made from the template matches it and gives back what was put in.
pub fn path_templates(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let (text, path) = text.split_once(' ').unwrap_or((text, "/"));
    let Ok(template) = Template::parse(text) else { return };
    let mut router = Router::default();
    router.insert(None, &template, ());
    if router.find(&Method::GET, path) == Routed::Found(()) {
        assert_eq!(template.capture(path).len(), template.variables.len());
    }

    let escape =
        |text: &str| percent_encoding::utf8_percent_encode(text, percent_encoding::NON_ALPHANUMERIC).to_string();
    let segments = template.segments.iter().map(|segment| match segment {
        Segment::Literal(text) => format!("/{}", escape(text)),
        Segment::One | Segment::Rest => "/x%20y".to_owned(),
    });
    let verb = if template.verb.is_empty() { String::new() } else { format!(":{}", template.verb) };
    let made = segments.collect::<String>() + &verb;
    assert_eq!(router.find(&Method::GET, &made), Routed::Found(()), "{made}");
    for (variable, (_, value)) in template.variables.iter().zip(template.capture(&made)) {
        if let [Segment::One | Segment::Rest] = template.segments[variable.segments.clone()] {
            assert_eq!(value, b"x y", "{made}");
        }
    }
}
