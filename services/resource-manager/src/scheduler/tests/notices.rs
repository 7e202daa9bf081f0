//! The calls that tell of other calls' ends.

use prost::Message;
use tidegate_proto::calls::v1::DurableCall;
use tidegate_proto::internal::assignments::v1::assignment::Work;
use tidegate_proto::internal::calls::v1::{BackendLimits, Notice, SubmitCallRequest};
use tidegate_proto::tasks::v1::outcome::End;
use tidegate_proto::tasks::v1::{Reply, TaskState};
use tidegate_rpc::MAX_CALL_BODY_BYTES;
use tonic::Code;

use super::rig::Rig;
use super::specs::{UNLIMITED, answer, call_to, call_with};

fn watched() -> SubmitCallRequest {
    let destination = call_to("events", BackendLimits { max_pending: 1, ..UNLIMITED }).destination.map(Box::new);
    call_with(UNLIMITED, |to| to.notice = Some(Box::new(Notice { method: "/a.Events/End".into(), destination })))
}

fn notices(rig: &mut Rig) -> Vec<DurableCall> {
    let deliveries = rig.executor("a").starts.iter().filter_map(|start| match &start.work {
        Some(Work::Delivery(delivery)) if delivery.caller == "tidegate:notify" => delivery.call.clone(),
        _ => None,
    });
    deliveries.map(|call| DurableCall::decode(call.body).unwrap()).collect()
}

#[test]
fn each_end_makes_one_notice_past_any_quota_and_a_notice_makes_none() {
    let mut rig = Rig::with_slots(0);
    let ids = [(); 3].map(|()| rig.call(watched()));
    rig.finish(answer(Code::NotFound));
    rig.finish(End::Reply(Reply { body: vec![0; MAX_CALL_BODY_BYTES].into(), ..Reply::default() }));
    rig.cancel(&ids[2]).unwrap();
    rig.settle();
    rig.advance(1);
    rig.retry(&ids[0]).unwrap();
    rig.deliver(1000, Some(answer(Code::Ok)));

    let told = |call: &DurableCall| (call.job_id.clone(), call.state(), call.reply.as_ref().map(|it| it.body.len()));
    let expected = [
        (ids[0].clone(), TaskState::Failed, Some(7)),
        (ids[1].clone(), TaskState::Succeeded, Some(0)),
        (ids[2].clone(), TaskState::Cancelled, None),
        (ids[0].clone(), TaskState::Succeeded, Some(7)),
    ];
    assert_eq!(notices(&mut rig).iter().map(told).collect::<Vec<_>>(), expected);
}
