//! A JSON value arrives exactly or is refused, in both directions.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tidegate_test_backend::Backend;
use tidegate_test_harness::{Site, eventually};

use crate::client::{Call, Gateway, MIRROR};

/// A body as it is, and with a `null` that keeps it from the short cut for ordinary JSON.
fn both_ways(members: &str) -> [String; 2] {
    [format!("{{{members}}}"), format!(r#"{{"maybe":null,{members}}}"#)]
}

fn packed(name: &str, value: &str) -> String {
    format!(r#""packed":{{"@type":"type.googleapis.com/google.protobuf.{name}","value":{value}}}"#)
}

/// Checks that the back end's mirror gives `back` for `sent`, by REST and by Connect.
async fn assert_mirrored(gateway: &Gateway, sent: &str, back: &str) {
    for body in both_ways(sent) {
        let connect = gateway.json(&format!("{MIRROR}/Plain"), &body).header("connect-protocol-version", "1");
        for call in [gateway.json("/v1/things", &body), connect] {
            assert_eq!(call.send().await.text(), format!("{{{back}}}"), "{body}");
        }
    }
}

#[tokio::test]
async fn a_number_is_not_rounded_on_its_way() {
    let gateway = Gateway::start().await;
    for (sent, back) in [
        (r#""int64Value":1234567890123456789.0"#, r#""int64Value":"1234567890123456789""#),
        (r#""uint64Value":1.8446744073709551615e19"#, r#""uint64Value":"18446744073709551615""#),
        (r#""numbers":[9007199254740993e0]"#, r#""numbers":["9007199254740993"]"#),
        (r#""wrappedInt":9007199254740993.0"#, r#""wrappedInt":"9007199254740993""#),
        (r#""floatValue":1.00000005960464477539062501"#, r#""floatValue":1.0000001"#),
        (r#""anything":[3,0.1,9007199254740992]"#, r#""anything":[3,0.1,9007199254740992]"#),
        (r#""time":"2030-01-01T00:00:00.1000000000Z""#, r#""time":"2030-01-01T00:00:00.100Z""#),
    ] {
        assert_mirrored(&gateway, sent, back).await;
    }
    // A double holds 2 to the 63rd exactly.
    let large = gateway.json("/v1/things", r#"{"anything":9223372036854775808}"#).ok().await;
    assert_eq!(large["anything"].as_f64(), Some(2_f64.powi(63)));
}

#[tokio::test]
async fn a_value_that_would_change_is_refused() {
    let gateway = Gateway::start().await;
    for (members, cause) in [
        (r#""int64Value":9007199254740993.5"#, "int64Value"),
        (r#""int32Value":1.00000000000000001"#, "int32Value"),
        (r#""counts":{"a":1e-999}"#, "counts.a"),
        (r#""doubleValue":1e-999"#, "doubleValue"),
        (r#""floatValue":1e-60"#, "floatValue"),
        (r#""extra":{"id":9007199254740993}"#, "extra.id: 9007199254740993 would be rounded"),
        (r#""extra":{"id":196081270607038940}"#, "would be rounded"),
        (r#""duration":"0.0000000001s""#, "at most nine decimals"),
        (r#""time":"2030-01-01T00:00:00.0000000001Z""#, "whole nanoseconds"),
        (r#""time":"2016-12-31T23:59:60Z""#, "leap second"),
        (&packed("Int64Value", "9007199254740993.5"), "packed.value"),
    ] {
        for body in both_ways(members) {
            gateway.json("/v1/things", body).refused(400, cause).await;
        }
    }
    for query in ["int64Value=9007199254740993.5", "doubleValue=1e-999", "duration=0.0000000001s"] {
        gateway.get(&format!("/v1/things?{query}")).refused(400, "is invalid").await;
    }
    assert_eq!(gateway.backend.calls(), []);
}

#[tokio::test]
async fn a_field_or_a_key_that_is_given_twice_is_refused() {
    let gateway = Gateway::start().await;
    for members in [
        r#""display_name":"a","displayName":"b""#,
        r#""id":"a","id":null"#,
        r#""tags":["a"],"tags":["b"]"#,
        r#""children":[{"alias":"a","renamed":"b"}]"#,
        r#""counts":{"a":1,"b":2,"a":3}"#,
        r#""counts":{"a":1,"\u0061":2}"#,
        r#""extra":{"a":{"b":1,"b":2}}"#,
        r#""packed":{"id":"a","@type":"/test.mirror.v1.Thing","id":"b"}"#,
        r#""packed":{"@type":"/google.protobuf.Empty","@type":"/test.mirror.v1.Thing"}"#,
        &packed("Duration", r#""1s","value":"2s""#),
    ] {
        for body in both_ways(members) {
            gateway.json("/v1/things", body).refused(400, "given twice").await;
        }
    }
    for query in ["wrappedInt=1&wrappedInt.value=2", "duration.nanos=5&duration=1s"] {
        gateway.get(&format!("/v1/things?{query}")).refused(400, "one value").await;
    }
    assert_eq!(gateway.backend.calls(), []);
}

#[tokio::test]
async fn negative_zero_and_numbers_that_are_not_finite_are_kept() {
    let gateway = Gateway::start().await;
    for members in [r#""floatValue":-0.0,"doubleValue":-0.0"#, r#""child":{"doubleValue":-0.0}"#, r#""anything":-0.0"#]
    {
        assert_mirrored(&gateway, members, members).await;
    }
    for wrapper in ["DoubleValue", "FloatValue"] {
        for value in ["-0.0", r#""NaN""#, r#""Infinity""#, r#""-Infinity""#] {
            assert_mirrored(&gateway, &packed(wrapper, value), &packed(wrapper, value)).await;
        }
    }
    for path in ["/v1/things?doubleValue=-0.0", "/v1/typed/0/0/false/0/-0", "/v1/things/a/child?child.doubleValue=-0"] {
        assert_eq!(gateway.get(path).send().await.text(), r#"{"doubleValue":-0.0}"#, "{path}");
    }
}

#[tokio::test]
async fn a_reply_that_has_no_json_is_an_error_and_not_another_value() {
    let gateway = Gateway::start().await;
    for (query, cause) in [
        ("duration.seconds=1&duration.nanos=-1", "duration: a Duration"),
        ("duration.seconds=-1&duration.nanos=1", "duration: a Duration"),
        ("time.nanos=-1", "time: a Timestamp"),
        ("child.time.nanos=1000000000", "child.time: a Timestamp"),
        ("updateMask.paths=name_", "updateMask"),
        ("updateMask.paths=a,b", "updateMask"),
        ("updateMask.paths=", "updateMask"),
        ("anything.numberValue=NaN", "anything"),
    ] {
        let reply = gateway.get(&format!("/v1/things?{query}")).refused(500, cause).await;
        assert_eq!(reply.header("tidegate-error"), "REPLY_NOT_JSON");
    }
}

#[tokio::test]
async fn the_error_for_a_reply_that_has_no_json_holds_its_bytes() {
    let gateway = Gateway::start().await;
    let reply = gateway.get("/v1/things?anything.numberValue=NaN").refused(500, "anything").await;
    let detail = reply.json()["details"][1].take();
    assert_eq!(detail["@type"], "type.googleapis.com/test.mirror.v1.Thing");
    let bytes = BASE64_STANDARD.decode(detail["value"].as_str().unwrap()).unwrap();
    assert!(bytes.len() == 12 && bytes.ends_with(&f64::NAN.to_le_bytes()), "{bytes:?}");
}

#[tokio::test]
async fn the_stored_reply_of_a_durable_call_has_the_same_values() {
    let (site, backend) = (Site::new(env!("CARGO_BIN_EXE_tidegate")), Backend::start().await);
    let up = site.up(&["--backend", &backend.address().to_string()]).await;
    eventually("the first discovery", async || Call::new(&up.address, "GET", "/v1/things").send().await.having(200))
        .await;
    let stored = async |call: Call| {
        let accepted = call.header("tidegate-durable", "async").send().await.having(202).unwrap();
        Call::new(&up.address, "GET", &format!("{}?wait=60s", accepted.header("location"))).send().await
    };
    let nan = packed("DoubleValue", r#""NaN""#);
    let body = format!(r#"{{"doubleValue":-0.0,"int32Value":3,"int64Value":"9007199254740993",{nan}}}"#);
    let reply = stored(Call::new(&up.address, "POST", "/v1/things").body(body.clone())).await;
    assert!(reply.text().contains(&format!(r#""response":{body}"#)), "{reply:?}");

    let call = &stored(Call::new(&up.address, "GET", "/v1/things?time.nanos=-1")).await.json()["call"];
    assert!(call["response"].is_null() && call["reply"]["body"].is_string(), "{call}");
}
