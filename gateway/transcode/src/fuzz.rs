//! What `tests/fuzz` holds this crate's parsers to. Each function panics if a rule is broken.

pub use crate::protocols::fuzz::{grpc_web_text, json_replies, json_requests};
pub use crate::schema::fuzz::path_templates;

#[test]
fn the_rules_hold_for_samples() {
    grpc_web_text(b"\x02aGk=\r\naGk=aGV5a");
    grpc_web_text(b"\0a=Gk");
    path_templates(b"/v1/{name=a/*}/{rest=**}:do /v1/a/b%2F/c/d:do");
    json_requests(br#"{"a":-1,"d":0.5,"s":"x","m":{"l":[1,"2"],"e":"ONE"},"k":{"b":1,"a":2}}"#);
    json_requests(br#"{"t":"1970-01-01T00:00:01Z","v":{"a":[null]},"y":{"@type":"/M","f":-0.0}}"#);
    json_replies(b"\x08\x01\x3a\x01x\x52\x02\x08\x05");
}
