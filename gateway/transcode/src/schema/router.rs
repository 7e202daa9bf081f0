//! Finds the HTTP rule for a request, in time that does not grow with the number of rules.

use std::collections::{BTreeSet, HashMap};

use percent_encoding::percent_decode_str;

use super::template::{MAX_SEGMENTS, Segment, Template};

/// A tree of path segments. Where several rules match, a literal beats `*` and `*` beats `**`, from left to right.
pub(super) struct Router<T> {
    literals: HashMap<String, Self>,
    one: Option<Box<Self>>,
    rest: Option<Box<Self>>,
    ends: Vec<End<T>>,
}

struct End<T> {
    verb: String,
    http_method: Option<http::Method>,
    target: T,
}

#[derive(Debug, PartialEq)]
pub enum Routed<T> {
    Found(T),
    /// The path is known, but only with these HTTP methods.
    OtherMethods(BTreeSet<String>),
    Unknown,
}

impl<T> Default for Router<T> {
    fn default() -> Self {
        Self { literals: HashMap::new(), one: None, rest: None, ends: Vec::new() }
    }
}

struct Search<'a> {
    http_method: &'a http::Method,
    verb: &'a str,
    other_methods: BTreeSet<String>,
}

impl<T: Clone> Router<T> {
    /// Adds a rule, unless an earlier one matches the same requests. Then that one's target is returned.
    pub(super) fn insert(&mut self, http_method: Option<http::Method>, template: &Template, target: T) -> Option<T> {
        if let Some(earlier) = self.same_but_for_stars(http_method.as_ref(), template) {
            return Some(earlier.clone());
        }
        let node = template.segments.iter().fold(self, |node, segment| match segment {
            Segment::Literal(text) => node.literals.entry(text.clone()).or_default(),
            Segment::One => node.one.get_or_insert_default(),
            Segment::Rest => node.rest.get_or_insert_default(),
        });
        if let Some(earlier) = node.ends.iter().find(|end| end.verb == template.verb && end.http_method == http_method)
        {
            return Some(earlier.target.clone());
        }
        let place = if http_method.is_some() { 0 } else { node.ends.len() };
        node.ends.insert(place, End { verb: template.verb.clone(), http_method, target });
        None
    }

    /// `**` and `**/*` take the same paths, so nothing in a request could tell their rules apart.
    fn same_but_for_stars(&self, http_method: Option<&http::Method>, template: &Template) -> Option<&T> {
        let last = template.segments.iter().rposition(|segment| !matches!(segment, Segment::One))?;
        matches!(template.segments[last], Segment::Rest).then_some(())?;
        let node = template.segments[..=last].iter().try_fold(self, |node, segment| match segment {
            Segment::Literal(text) => node.literals.get(text),
            Segment::One => node.one.as_deref(),
            Segment::Rest => node.rest.as_deref(),
        });
        let mut ends = std::iter::successors(node, |node| node.one.as_deref()).flat_map(|node| &node.ends);
        ends.find(|end| end.verb == template.verb && end.http_method.as_ref() == http_method).map(|end| &end.target)
    }

    pub(super) fn find(&self, http_method: &http::Method, path: &str) -> Routed<T> {
        let Some(path) = path.strip_prefix('/') else { return Routed::Unknown };
        // A colon starts a verb only if a rule for that path has the verb.
        let with_verb = path.rsplit_once(':').filter(|(_, verb)| !verb.is_empty());
        for (path, verb) in with_verb.into_iter().chain([(path, "")]) {
            let mut search = Search { http_method, verb, other_methods: BTreeSet::new() };
            if let Some(target) = self.descend(Some(path), &mut search) {
                return Routed::Found(target.clone());
            }
            if !search.other_methods.is_empty() {
                return Routed::OtherMethods(search.other_methods);
            }
        }
        Routed::Unknown
    }

    fn descend(&self, path: Option<&str>, search: &mut Search<'_>) -> Option<&T> {
        let closer = match path {
            None => self.end(search),
            Some(path) => {
                let (segment, after) = path.split_once('/').map_or((path, None), |(one, after)| (one, Some(after)));
                let literal = self.literals.get(percent_decode_str(segment).decode_utf8_lossy().as_ref());
                let one = self.one.as_deref().filter(|_| !segment.is_empty());
                literal.into_iter().chain(one).find_map(|node| node.descend(after, search))
            }
        };
        closer.or_else(|| {
            let rest = self.rest.as_ref()?;
            // `**` takes as little as it can, so a rule that goes on after it beats one that does not.
            let path = path.filter(|_| !rest.literals.is_empty() || rest.one.is_some());
            let cuts = path.into_iter().flat_map(|path| path.rmatch_indices('/').map(move |(at, _)| &path[at + 1..]));
            let tails: Vec<_> = cuts.chain(path).take(MAX_SEGMENTS).collect();
            tails.into_iter().rev().find_map(|tail| rest.descend(Some(tail), search)).or_else(|| rest.end(search))
        })
    }

    fn end(&self, search: &mut Search<'_>) -> Option<&T> {
        let ends = || self.ends.iter().filter(|end| end.verb == search.verb);
        let takes = |wanted: &http::Method| ends().find(|end| end.http_method.as_ref().is_none_or(|it| it == wanted));
        let as_get = || takes(&http::Method::GET).filter(|_| search.http_method == http::Method::HEAD);
        if let Some(end) = takes(search.http_method).or_else(as_get) {
            return Some(&end.target);
        }
        let head = takes(&http::Method::GET).map(|_| http::Method::HEAD);
        let others: Vec<_> = ends().flat_map(|end| &end.http_method).chain(&head).map(ToString::to_string).collect();
        search.other_methods.extend(others);
        None
    }
}

#[cfg(test)]
mod tests {
    use http::Method;
    use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn router<'a>(templates: impl IntoIterator<Item = &'a str>) -> Router<&'a str> {
        let mut router = Router::default();
        for text in templates {
            router.insert(Some(Method::GET), &Template::parse(text).unwrap(), text);
        }
        router
    }

    fn captured(template: &str, path: &str) -> Vec<String> {
        assert_eq!(router([template]).find(&Method::GET, path), Routed::Found(template), "{path}");
        let template = Template::parse(template).unwrap();
        template.capture(path).into_iter().map(|(_, value)| String::from_utf8(value).unwrap()).collect()
    }

    #[test]
    fn variables_are_decoded_once_and_by_their_width() {
        assert_eq!(captured("/v1/{id}", "/v1/a%2Fb"), ["a/b"]);
        assert_eq!(captured("/v1/{id}", "/v1/%2523+"), ["%23+"]);
        assert_eq!(captured("/v1/{name=**}", "/v1/a%2Fb/c%20d%3f%zz%"), ["a%2Fb/c d?%zz%"]);
        assert_eq!(captured("/{name=a/*}/{rest=**}:do", "/a/b:c/d/e:do"), ["a/b:c", "d/e"]);
        assert_eq!(captured("/v1/{name=a/**}", "/v1/a"), ["a"]);
        assert_eq!(captured("/{name=users/*}", "/users/a%40b%2B%3A%2f%2540"), ["users/a@b+:%2f%40"]);
        assert_eq!(captured("/v1/{id}", "/v1/a:b"), ["a:b"]);
    }

    #[test]
    fn segments_after_a_double_star_are_counted_from_the_end() {
        assert_eq!(captured("/v1/{parent=docs/**}/{kind}", "/v1/docs/a/b/c"), ["docs/a/b", "c"]);
        assert_eq!(captured("/v1/{parent=docs/**}/{kind}", "/v1/docs/c"), ["docs", "c"]);
        assert_eq!(captured("/{a=**}/x/{b}:do", "/x/x/x/y:do"), ["x/x", "y"]);
        let router = router(["/v1/**", "/v1/**/*", "/v1/**/x", "/v1/**/x/*"]);
        for (path, rule) in [("/v1", "/v1/**"), ("/v1/a", "/v1/**"), ("/v1/a/x", "/v1/**/x"), ("/v1/x/x", "/v1/**/x/*")]
        {
            assert_eq!(router.find(&Method::GET, path), Routed::Found(rule));
        }
    }

    #[test]
    fn malformed_templates_are_refused() {
        for text in
            ["", "v1", "/a//b", "/{a", "/{a}b", "/a{b}", "/{a={b}}", "/**/a/**", "/{}", "/{a}/{a}", "/a:", "/{a=}"]
        {
            assert!(Template::parse(text).is_err(), "{text:?}");
        }
    }

    /// The meaning of a template, said in the plainest way.
    fn matches(template: &[&str], path: &[&str]) -> bool {
        match (template, path) {
            (["**"], _) | ([], []) => true,
            ([want, template @ ..], [got, path @ ..]) => {
                (want == got || (*want == "*" && !got.is_empty())) && matches(template, path)
            }
            _ => false,
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..ProptestConfig::default() })]

        #[test]
        fn the_most_specific_match_wins(
            templates in vec(r"(/[ab*]){1,3}(/\*\*)?(:v)?", 1..12),
            path in "(/[abc]?){1,4}(:[vw])?",
        ) {
            let best = |path: &str, verb: bool| {
                let segments = |text: &'_ str| text.split('/').skip(1).map(str::to_owned).collect::<Vec<_>>();
                let fits = |template: &&String| {
                    let (want, got) = (template.trim_end_matches(":v").split('/'), path.split('/'));
                    template.ends_with(":v") == verb && matches(&want.collect::<Vec<_>>(), &got.collect::<Vec<_>>())
                };
                templates.iter().filter(fits).min_by_key(|template| {
                    segments(template.trim_end_matches(":v")).iter().map(|s| s.matches('*').count()).collect::<Vec<_>>()
                })
            };
            let expected = path.strip_suffix(":v").and_then(|path| best(path, true)).or_else(|| best(&path, false));
            let found = router(templates.iter().map(String::as_str)).find(&Method::GET, &path);
            prop_assert_eq!(found, expected.map_or(Routed::Unknown, |template| Routed::Found(template.as_str())));
        }

        #[test]
        fn any_escaped_value_comes_back(first in ".{1,12}", second in ".{1,12}") {
            let escape = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
            let path = format!("/v1/{}/x/{}:do", escape(&first), escape(&second));
            prop_assert_eq!(captured("/v1/{a}/x/{b.c=*}:do", &path), [first.clone(), second.clone()]);
        }

        #[test]
        fn no_template_or_path_panics(text in "/[/a{}=*:.%é]{0,12}", path in "/[/a:%2Fé]{0,12}") {
            if let Ok(template) = Template::parse(&text) && router([&*text]).find(&Method::GET, &path) != Routed::Unknown {
                prop_assert_eq!(template.capture(&path).len(), template.variables.len());
            }
        }
    }
}
