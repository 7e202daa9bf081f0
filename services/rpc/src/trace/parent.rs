//! The `traceparent` header of W3C Trace Context.

use std::fmt;

/// A span, as its children know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TraceParent {
    /// Never 0.
    pub trace_id: u128,
    /// Never 0.
    pub span_id: u64,
    /// The trace is being recorded.
    pub sampled: bool,
}

impl TraceParent {
    /// Reads a header. The standard has a malformed one ignored, so there is no error to give.
    pub fn parse(header: &[u8]) -> Option<Self> {
        let mut fields = header.trim_ascii().split(|byte| *byte == b'-');
        let mut field = |digits| fields.next().filter(|field| field.len() == digits).and_then(lower_hex);
        let (version, trace_id, span_id, flags) = (field(2)?, field(32)?, field(16)?, field(2)?);
        // A later version may add fields.
        let complete = version != 0xff && (version != 0 || fields.next().is_none());
        let parent = Self { trace_id, span_id: span_id.try_into().ok()?, sampled: flags & 1 == 1 };
        (complete && trace_id != 0 && span_id != 0).then_some(parent)
    }
}

fn lower_hex(digits: &[u8]) -> Option<u128> {
    digits.iter().try_fold(0, |number: u128, digit| {
        let digit = char::from(*digit).to_digit(16).filter(|_| !digit.is_ascii_uppercase())?;
        Some(number << 4 | u128::from(digit))
    })
}

impl fmt::Display for TraceParent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-{:02x}", self.trace_id, self.span_id, u8::from(self.sampled))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const TRACE: &str = "000000000000000000000000000000ab";
    const SPAN: &str = "00000000000000cd";

    fn parse(text: &str) -> Option<TraceParent> {
        TraceParent::parse(text.as_bytes())
    }

    #[test]
    fn later_versions_and_flags_are_read_as_far_as_they_are_known() {
        let parent = |sampled| Some(TraceParent { trace_id: 0xab, span_id: 0xcd, sampled });
        assert_eq!(parse(&format!("00-{TRACE}-{SPAN}-03")), parent(true));
        assert_eq!(parse(&format!("07-{TRACE}-{SPAN}-02-more")), parent(false));
    }

    #[test]
    fn malformed_headers_are_ignored() {
        for text in [
            format!("ff-{TRACE}-{SPAN}-01"),
            format!("00-{TRACE}-{SPAN}-01-more"),
            format!("07-{TRACE}-{SPAN}-01more"),
            format!("00-{}-{SPAN}-01", TRACE.to_uppercase()),
            format!("00-{:032}-{SPAN}-01", 0),
            format!("00-{TRACE}-{:016}-01", 0),
            format!("00-{TRACE}-{SPAN}-+1"),
            format!("00-{TRACE}-{SPAN}"),
        ] {
            assert_eq!(parse(&text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

        #[test]
        fn a_header_reads_back_and_a_damaged_one_never_reads_as_something_else(
            trace_id in 1..=u128::MAX, span_id in 1..=u64::MAX, sampled: bool, at in 2..53_usize, byte: u8,
        ) {
            let parent = TraceParent { trace_id, span_id, sampled };
            let mut header = parent.to_string().into_bytes();
            prop_assert_eq!(TraceParent::parse(&header), Some(parent));
            header[at] = byte;
            if let Some(other) = TraceParent::parse(&header) {
                prop_assert_eq!(other.to_string().into_bytes(), header);
            }
        }
    }
}
