use fastrand::Rng;
use serde_json::{Value as Json, json};

use super::*;
use crate::protocols::json::tests::compile;

const FIELDS: &str = "string id = 1; int64 cents = 2; int32 small = 3; M inner = 4; repeated string tags = 5;
    optional string note = 6; map<string, string> labels = 7; google.protobuf.Timestamp at = 8; bytes raw = 9;
    bool paid = 10; google.protobuf.Value any = 11; E kind = 12;";

fn message(fields: &str) -> MessageDescriptor {
    let schema = compile("proto3", &format!("enum E {{ NONE = 0; CARD = 1; }} message M {{ {fields} }}"));
    schema.method("/S/Do").unwrap().types.as_ref().unwrap().input.clone()
}

fn plain(of: &MessageDescriptor, body: &Json) -> Bytes {
    fill(of, &body.to_string().replace("${", "$${"), |_| unreachable!()).unwrap()
}

/// The request that `body` makes, where `${a...}` reads `reply`.
fn made(input: &MessageDescriptor, body: &Json, (output, reply): (&MessageDescriptor, &Json)) -> Result<Bytes, String> {
    let look_up = |text: &str| {
        let path = text.strip_prefix('a').ok_or("no such task")?.trim_start_matches('.');
        let value = values_in(output, plain(output, reply), &[path.to_owned()]).remove(0);
        if value.fault.is_empty() {
            Ok(Referred { type_name: value.r#type, json: Some(value.json) })
        } else {
            Err(value.fault)
        }
    };
    fill(input, &body.to_string(), look_up)
}

#[test]
fn a_reference_keeps_its_type_alone_and_is_text_within_text() {
    let of = message(FIELDS);
    let reply = json!({
        "id": "p-\"1\"", "cents": "9007199254740993", "small": 7, "tags": ["x", "y"], "at": "2027-01-01T00:00:00Z",
        "raw": "AP8=", "paid": true, "kind": "CARD", "inner": {"id": "${a.id}"},
    });
    for (body, expected) in [
        (json!({"id": "${a.id}", "cents": "${a.cents}"}), json!({"id": "p-\"1\"", "cents": "9007199254740993"})),
        (json!({"cents": "${ a.small }", "tags": "${a.tags}"}), json!({"cents": 7, "tags": ["x", "y"]})),
        (json!({"inner": "${a}"}), json!({"inner": reply})),
        (json!({"raw": "${a.raw}", "any": "${a.paid}"}), json!({"raw": "AP8=", "any": true})),
        (
            json!({"id": "${a.cents} by ${a.kind} at ${a.at}: ${a.id}"}),
            json!({"id": "9007199254740993 by CARD at 2027-01-01T00:00:00Z: p-\"1\""}),
        ),
        (json!({"tags": ["${a.inner.id}", "$${a.id}", "$$5 {x}"]}), json!({"tags": ["${a.id}", "${a.id}", "$$5 {x}"]})),
        (json!({"note": "${a.note}", "id": "${a.inner.inner.id}"}), json!({})),
        (json!({"labels": {"$${k}": "${a.id}"}}), json!({"labels": {"${k}": "p-\"1\""}})),
    ] {
        assert_eq!(made(&of, &body, (&of, &reply)), Ok(plain(&of, &expected)), "{body}");
    }
}

#[test]
fn a_mistake_is_named_with_its_place() {
    let (of, reply) = (message(FIELDS), json!({"cents": "9000000000"}));
    for (body, expected) in [
        (json!({"inner": {"idd": "x"}}), &["inner", "idd"][..]),
        (json!({"id": "${a.idd}"}), &["id", "${a.idd}", "it has id, cents"]),
        (json!({"id": "${a.cents}"}), &["id", "${a.cents}", "of type int64, and the field is of type string"]),
        (json!({"cents": "1${a.small}"}), &["cents", "of type text"]),
        (json!({"small": "${a.cents}"}), &["small", "9000000000"]),
        (json!({"id": "of ${a.inner}"}), &["only a scalar can stand within text"]),
        (json!({"id": "${a.tags.0}"}), &["a reference can only take whole"]),
        (json!({"id": "by ${a.note}"}), &["${a.note}", "is not set"]),
        (json!({"tags": ["${a.note}"]}), &["tags[0]", "is not set"]),
        (json!({"id": "${a.id"}), &["is no reference", "write $${"]),
        (json!({"id": "${}"}), &["is no reference"]),
        (json!({"labels": {"${a.id}": ""}}), &["a key cannot have a reference"]),
        (json!({"tags": vec!["${a.id}"; MAX_REFERENCES + 1]}), &["may have 1000 references"]),
    ] {
        let fault = made(&of, &body, (&of, &reply)).unwrap_err();
        assert!(expected.iter().all(|part| fault.contains(part)), "{expected:?} is not in: {fault}");
    }
}

#[test]
fn a_field_that_has_moved_is_found_by_its_name_and_one_of_another_type_is_refused() {
    let (before, body, reply) = (message(FIELDS), json!({"cents": "${a.cents}"}), json!({"cents": 5}));
    let moved = made(&message("int64 fee = 2; int64 cents = 3;"), &body, (&before, &reply));
    assert_eq!(moved.unwrap(), [3 << 3, 5][..]);
    assert!(made(&message("string cents = 2;"), &body, (&before, &reply)).unwrap_err().contains("of type string"));
}

#[test]
fn large_values_are_refused_before_they_multiply() {
    let of = message(FIELDS);
    let reply = json!({"id": "x".repeat(1 << 20), "note": "x".repeat(3 << 20)});
    let fault = |body| made(&of, &body, (&of, &json!({"id": reply["id"]}))).unwrap_err();
    assert!(fault(json!({"tags": vec!["${a.id}"; 1000]})).contains("the references yield more than"));
    let values = values_in(&of, plain(&of, &json!({"note": reply["note"]})), &["note".to_owned()]);
    assert!(values[0].fault.contains("may read 2097152 bytes of one reply"));
}

#[test]
fn any_text_is_refused_or_filled_and_what_a_reference_yields_is_never_expanded() {
    let (of, mut random, mut filled) = (message(FIELDS), Rng::with_seed(1), 0);
    let parts = ["$", "${", "$${", "}", "{", "a", ".", "id", "${a.id}", " ", "é", "\"", "\\"];
    for _ in 0..3000 {
        let text: String = (0..random.usize(..8)).map(|_| parts[random.usize(..parts.len())]).collect();
        let (as_is, reply) = (plain(&of, &json!({"id": text})), json!({"id": text}));
        assert_eq!(
            DynamicMessage::decode(of.clone(), as_is.clone()).unwrap().get_field_by_number(1).unwrap().as_str(),
            Some(&*text)
        );
        assert_eq!(made(&of, &json!({"id": "${a.id}"}), (&of, &reply)), Ok(as_is));
        let within = made(&of, &json!({"id": "<${a.id}>"}), (&of, &reply));
        assert_eq!(within, Ok(plain(&of, &json!({"id": format!("<{text}>")}))));
        filled += usize::from(made(&of, &reply, (&of, &reply)).is_ok());
    }
    assert!((500..2900).contains(&filled), "{filled} were filled");
}
