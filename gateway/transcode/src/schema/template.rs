//! The path templates of `google.api.http`, such as `/v1/{name=shelves/*}/books:list`.

use std::ops::Range;

use percent_encoding::percent_decode_str;

/// Bounds the depth of the router's tree, and so of its recursion.
pub(super) const MAX_SEGMENTS: usize = 64;

#[derive(Debug, PartialEq)]
pub(crate) struct Template {
    pub(crate) segments: Vec<Segment>,
    pub(crate) variables: Vec<Variable>,
    /// Empty when there is none.
    pub(crate) verb: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Segment {
    Literal(String),
    /// `*`: one segment that is not empty.
    One,
    /// `**`: any number of segments.
    Rest,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Variable {
    pub field: String,
    pub(crate) segments: Range<usize>,
}

impl Template {
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.strip_prefix('/').ok_or("the leading / is missing")?;
        let (mut rest, verb) = match text.rsplit_once(':') {
            Some((_, "")) => return Err("the verb is empty"),
            Some((path, verb)) if !verb.contains(['/', '{', '}', '*']) => (path, verb),
            _ => (text, ""),
        };
        let mut template = Self { segments: Vec::new(), variables: Vec::new(), verb: verb.to_owned() };
        loop {
            let after = if let Some(variable) = rest.strip_prefix('{') {
                let (variable, after) = variable.split_once('}').ok_or("a { is not closed")?;
                template.push_variable(variable)?;
                after
            } else {
                let (segment, after) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
                // Only the last segment may be empty, as in `/` and `/books/`.
                if segment.is_empty() && !after.is_empty() {
                    return Err("a segment is empty");
                }
                template.push_segment(segment)?;
                after
            };
            if after.is_empty() {
                return Ok(template);
            }
            rest = after.strip_prefix('/').ok_or("a variable is not a whole segment")?;
        }
    }

    fn push_variable(&mut self, text: &str) -> Result<(), &'static str> {
        let (field, pattern) = text.split_once('=').unwrap_or((text, "*"));
        if field.is_empty() || self.variables.iter().any(|variable| variable.field == field) {
            return Err("a variable has no name of its own");
        }
        let start = self.segments.len();
        for segment in pattern.split('/') {
            if segment.is_empty() {
                return Err("a segment is empty");
            }
            self.push_segment(segment)?;
        }
        self.variables.push(Variable { field: field.to_owned(), segments: start..self.segments.len() });
        Ok(())
    }

    fn push_segment(&mut self, text: &str) -> Result<(), &'static str> {
        if text == "**" && self.segments.contains(&Segment::Rest) {
            return Err("there is more than one **");
        }
        if self.segments.len() == MAX_SEGMENTS {
            return Err("there are more than 64 segments");
        }
        self.segments.push(match text {
            "*" => Segment::One,
            "**" => Segment::Rest,
            _ if text.contains(['{', '}', '*', '?', '#']) => return Err("a segment mixes text with one of { } * ? #"),
            _ => Segment::Literal(percent_decode_str(text).decode_utf8_lossy().into_owned()),
        });
        Ok(())
    }

    /// Each variable's field and decoded value, for a `path` that matches.
    pub(crate) fn capture(&self, path: &str) -> Vec<(&str, Vec<u8>)> {
        if self.variables.is_empty() {
            return Vec::new();
        }
        let path = if self.verb.is_empty() { path } else { path.rsplit_once(':').map_or(path, |(path, _)| path) };
        let parts: Vec<_> = path.split('/').skip(1).collect();
        let rest = self.segments.iter().position(|segment| *segment == Segment::Rest).unwrap_or(usize::MAX);
        // What follows `**` is counted from the end.
        let part_at =
            |place: usize| if place > rest { (parts.len() + place).saturating_sub(self.segments.len()) } else { place };
        let value = |variable: &Variable| {
            let text = parts.iter().take(part_at(variable.segments.end)).skip(part_at(variable.segments.start));
            let text = text.copied().collect::<Vec<_>>().join("/");
            match &self.segments[variable.segments.clone()] {
                [Segment::One | Segment::Literal(_)] => percent_decode_str(&text).collect(),
                _ => decode_all_but_slashes(&text),
            }
        };
        self.variables.iter().map(|variable| (variable.field.as_str(), value(variable))).collect()
    }
}

/// A slash would shift the segments of a name such as `shelves/*/books/*`.
fn decode_all_but_slashes(text: &str) -> Vec<u8> {
    let (mut decoded, mut rest) = (Vec::with_capacity(text.len()), text.as_bytes());
    while let Some((&first, after)) = rest.split_first() {
        let escaped = rest.get(..3).filter(|_| first == b'%').and_then(|escape| {
            let mut bytes = percent_encoding::percent_decode(escape);
            bytes.next().filter(|byte| bytes.next().is_none() && *byte != b'/')
        });
        decoded.push(escaped.unwrap_or(first));
        rest = if escaped.is_some() { &rest[3..] } else { after };
    }
    decoded
}
