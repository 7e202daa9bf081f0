//! Messages that were stored under one release, and are sent, shown or repeated under another.

use base64::Engine;
use bytes::Bytes;
use prost_types::DescriptorProto;
use prost_types::field_descriptor_proto::Type;
use serde_json::{Value, json};
use tidegate_rpc::status;
use tidegate_test_backend::Options;
use tidegate_test_harness::eventually;

use super::{BINARY, ONE_REPLICA, PAYEE, PAYER, mirror_of};
use crate::steps::assert_has;
use crate::{ASYNC, Scene, WAIT};

#[tokio::test]
async fn a_schema_that_changes_between_steps_is_followed_by_name_or_fails_the_step_unsent() {
    let (id, cents, fee) = (("id", Type::String), ("cents", Type::Int64), ("fee", Type::Int64));
    let job = "[[tasks]]\nname = 'a'\ncall = { method = '/test.S/First', body = { id = 'p-1', cents = 5 } }
        undo = { method = '/test.S/Undo', body = { id = '${a.id}' } }
        [[tasks]]\nname = 'b'\ncall = { method = '/test.S/Second', body = { cents = '${a.cents}' } }";
    let scene = Scene::new("").await;
    for (changed, shown, sent) in [
        (&[id, fee, cents][..], &["state succeeded", r#"reply {"cents":"5"}"#][..], "/test.S/Second"),
        (&[id, fee], &["undone", "was not sent", "cents"], "/test.S/Undo"),
        (&[id, ("cents", Type::String)], &["undone", "of type int64, and the field is of type string"], "/test.S/Undo"),
    ] {
        let backend = scene.backend_at(0, mirror_of(&[id, cents])).await;
        scene.write_job(&[job.to_owned()]);
        eventually("the first schema", async || {
            let checked = scene.site.run(&scene.up, &["job", "submit", "job.toml", "--dry-run"]).await;
            if checked.status.success() { Ok(()) } else { Err(checked) }
        })
        .await;
        scene.command(&["call", "pause", "--method", "Second"]).await;
        let job = scene.submit_job(&[job.to_owned()]).await;
        scene.command(&["job", "logs", &job, "--task", "0", "--follow"]).await;
        backend.kill().await;
        let backend = scene.backend_at(0, mirror_of(changed)).await;
        scene.command(&["call", "resume", "--method", "Second"]).await;
        assert_has(&scene.status_at_end(&job).await, shown);
        assert_eq!(Vec::from_iter(backend.calls().into_iter().map(|call| call.path)), [sent]);
        backend.kill().await;
    }
}

#[tokio::test]
async fn a_job_is_shown_under_the_names_that_its_messages_had() {
    let mut scene = Scene::configured(ONE_REPLICA).await;
    let backend = scene.release(None, &[PAYER, PAYEE]).await;
    let job = "[[tasks]]\nname = 'a'\ncall = { method = '/test.S/First', body = { payer = 'ann' } }
        [[tasks]]\nname = 'b'\ncall = { method = '/test.S/Second', body = { payee = '${a.payer}' } }";
    let job = scene.submit_job(&[job.to_owned()]).await;
    let shown =
        [r#"request {"payer":"ann"} │ reply {"payer":"ann"}"#, r#"request {"payee":"ann"} reply {"payee":"ann"}"#];
    assert_has(&scene.status_at_end(&job).await, &shown);

    let _backend = scene.release(Some(backend), &[PAYEE, ("iban", Type::String)]).await;
    scene.up.restart().await;
    assert_has(&scene.command(&["job", "status", &job]).await, &shown);
    assert_has(&scene.command(&["job", "logs", &job, "--task", "0"]).await, &[r#"{"payer":"ann"}"#]);
}

#[tokio::test]
async fn a_stored_call_is_delivered_found_shown_and_repeated_by_its_names() {
    let (mut scene, paid) = (Scene::configured(ONE_REPLICA).await, json!({"payer": "ann", "payee": "bob"}));
    let backend = scene.release(None, &[PAYER, PAYEE]).await;
    let keyed = [WAIT, ("idempotency-key", "k")];
    let first = scene.post(&paid, &keyed).await;
    assert_eq!(first.1, paid);
    scene.command(&["call", "pause", "--method", "First"]).await;
    let (waiting, _) = scene.post(&paid, &[ASYNC]).await;

    let _backend = scene.release(Some(backend), &[PAYEE, PAYER]).await;
    scene.up.restart().await;
    scene.command(&["call", "resume", "--method", "First"]).await;
    // The back end says back what it got.
    assert_eq!(scene.ended(&waiting).await.reply.unwrap().body, b"\n\x03bob\x12\x03ann"[..]);
    for id in [&first.0, &waiting] {
        let shown = scene.shown(id).await;
        assert_eq!((&shown["request"], &shown["response"]), (&paid, &paid));
        assert!(
            format!("{:?}", scene.ended(id).await.response)
                .contains(r#""payer": Value { kind: Some(StringValue("ann"))"#)
        );
    }
    let found = async |condition| scene.command(&["call", "list", "--where", condition, "--ids"]).await.lines().count();
    assert_eq!((found("payer=ann").await, found("payer=bob").await), (2, 0));
    assert_eq!(scene.post(&paid, &keyed).await, first);
    // These are the very bytes of the first, and another payment.
    let (_, refusal) = scene.post(&json!({"payer": "bob", "payee": "ann"}), &keyed).await;
    assert!(refusal.to_string().contains("was used with another request"), "{refusal}");
}

#[tokio::test]
async fn a_stored_call_waits_while_one_of_its_numbers_is_reused_and_holds_up_no_other() {
    let scene = Scene::configured(ONE_REPLICA).await;
    let backend = scene.release(None, &[PAYER, PAYEE]).await;
    scene.command(&["call", "pause", "--method", "First"]).await;
    let (stuck, _) = scene.post(&json!({"payee": "bob"}), &[ASYNC]).await;
    let (other, _) = scene.post(&json!({"payer": "ann"}), &[ASYNC]).await;

    let backend = scene.release(Some(backend), &[PAYER, ("iban", Type::String)]).await;
    scene.command(&["call", "resume", "--method", "First"]).await;
    scene.waits_for(&stuck, "the number of test.M.payee is another field's").await;
    scene.status_shows("durable calls wait").await;
    scene.ended(&other).await;
    assert_eq!(backend.calls().len(), 1);

    let _backend = scene.release(Some(backend), &[PAYER, ("iban", Type::String), PAYEE]).await;
    assert_eq!(scene.ended(&stuck).await.reply.unwrap().body, b"\x1a\x03bob"[..]);
}

#[tokio::test]
async fn a_repeat_joins_its_first_call_after_a_field_has_gone_or_become_text() {
    let (scene, keyed) = (Scene::configured(ONE_REPLICA).await, [WAIT, ("idempotency-key", "k")]);
    let backend = scene.release(None, &[("cents", Type::Int64), PAYER]).await;
    let first = scene.post(&json!({"cents": "5", "payer": "ann"}), &keyed).await;
    let _backend = scene.release(Some(backend), &[("cents", Type::String)]).await;
    assert_eq!(scene.post(&json!({"cents": "5"}), &keyed).await, first);
}

#[tokio::test]
async fn a_message_whose_types_are_not_stored_is_neither_sent_nor_read_by_others() {
    let (scene, paid) = (Scene::configured(ONE_REPLICA).await, json!({"payer": "ann"}));
    // Types that are too large to store are like those that have been forgotten.
    let mut random = fastrand::Rng::with_seed(1);
    let noise = String::from_iter((0..12 << 20).map(|_| random.alphanumeric()));
    let vast = [PAYER, PAYEE, (&noise, Type::Bool)];
    let backend = scene.release(None, &[PAYEE, PAYER]).await;
    scene.command(&["call", "pause", "--method", "First"]).await;
    let keyed = [WAIT, ("idempotency-key", "k")];
    let (first, _) = scene.post(&json!({}), &[ASYNC, keyed[1]]).await;
    let backend = scene.release(Some(backend), &vast).await;
    scene.command(&["call", "resume", "--method", "First"]).await;
    scene.ended(&first).await;
    let of_json = [WAIT, ("idempotency-key", "j")];
    assert_eq!(scene.post(&paid, &of_json).await.1, paid);
    scene.command(&["call", "pause", "--method", "First"]).await;
    let (waiting, _) = scene.post(&paid, &[ASYNC]).await;

    let backend = scene.release(Some(backend), &[PAYEE, PAYER]).await;
    scene.command(&["call", "resume", "--method", "First"]).await;
    scene.waits_for(&waiting, "by types that are no longer known").await;
    let (id, refusal) = scene.post(&json!({}), &keyed).await;
    assert!(id == first && refusal.to_string().contains("the types of its reply are not known"), "{refusal}");
    // These are the very bytes of that call, and another payment.
    let (_, refusal) = scene.post(&json!({"payee": "ann"}), &of_json).await;
    assert!(refusal.to_string().contains("cannot be compared"), "{refusal}");
    assert!(backend.calls().is_empty());

    let _backend = scene.release(Some(backend), &vast).await;
    assert_eq!(scene.ended(&waiting).await.reply.unwrap().body, b"\n\x03ann"[..]);
}

#[tokio::test]
async fn the_details_of_a_stored_error_keep_their_names() {
    let mut scene = Scene::new("").await;
    let backend = scene.backend().await;
    scene.status_shows("reflection").await;
    // A `google.rpc.Status` whose one detail has "ann" in its first field.
    let details = status::BASE64.encode("\x1a\x24\n\x1bt/test.echo.v1.EchoResponse\x12\x05\n\x03ann");
    let failing = json!({"script": {"code": 9, "trailers": {"grpc-status-details-bin": details}}}).to_string();
    let details_of = async |scene: &Scene| {
        let keyed = [WAIT, ("idempotency-key", "k")];
        let (_, error) = scene.post_to("/test.echo.v1.EchoService/Echo", failing.clone().into(), &keyed).await;
        serde_json::from_slice::<Value>(&error).unwrap()["details"].take()
    };
    let expected = json!([{"@type": "t/test.echo.v1.EchoResponse", "text": "ann"}]);
    assert_eq!(details_of(&scene).await, expected);

    backend.kill().await;
    let swap = |it: &mut DescriptorProto| (it.field[0].number, it.field[2].number) = (Some(3), Some(1));
    let _backend = scene.backend_at(0, Options::default().describing("EchoResponse", swap)).await;
    scene.up.restart().await;
    scene.echo(crate::text("to have the new schema"), &[WAIT]).await.unwrap();
    assert_eq!(details_of(&scene).await, expected);
}

#[tokio::test]
async fn a_repeat_in_the_other_encoding_is_compared_by_names() {
    let (scene, bytes) = (Scene::configured(ONE_REPLICA).await, Bytes::from_static(b"\n\x03ann"));
    let backend = scene.release(None, &[PAYER, PAYEE]).await;
    let [of_binary, of_json] = ["b", "j"].map(|key| [WAIT, ("idempotency-key", key), BINARY]);
    let (binary, _) = scene.post_bytes(bytes.clone(), &of_binary).await;
    let (json, _) = scene.post(&json!({"payer": "ann"}), &of_json[..2]).await;

    let _backend = scene.release(Some(backend), &[PAYEE, PAYER]).await;
    // These are the very bytes of the first, and another payment.
    let (_, refusal) = scene.post(&json!({"payee": "ann"}), &of_binary[..2]).await;
    assert!(refusal.to_string().contains("was used with another request"), "{refusal}");
    let (_, refusal) = scene.post_bytes(bytes.clone(), &of_json).await;
    assert!(String::from_utf8_lossy(&refusal).contains("was used with another request"), "{refusal:?}");

    assert_eq!(scene.post(&json!({"payer": "ann"}), &of_binary[..2]).await.0, binary);
    assert_eq!(scene.post_bytes(Bytes::from_static(b"\x12\x03ann"), &of_json).await.0, json);
    // A caller that has not changed sends the same bytes.
    assert_eq!(scene.post_bytes(bytes, &of_binary).await.0, binary);
}
