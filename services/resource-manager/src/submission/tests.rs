use tidegate_proto::tasks::v1::{Call, Command, TaskArray};

use super::*;
use crate::scheduler::tests::specs::{array, command, job, named};

fn check(job: SubmitJobRequest) -> Result<(), String> {
    Submission::of_job("id".into(), job, String::new(), Vec::new()).map(drop).map_err(|it| it.message().to_owned())
}

fn running(argv: &[&str], change: impl FnOnce(&mut Command)) -> TaskSpec {
    let mut command = Command { argv: argv.iter().map(ToString::to_string).collect(), ..Default::default() };
    change(&mut command);
    TaskSpec { work: Some(Work::Command(command)), ..Default::default() }
}

#[test]
fn a_refusal_names_its_cause() {
    let delayed = |seconds| TaskSpec { delay: Some(Duration { seconds, nanos: 0 }), ..command() };
    let call = || TaskSpec { work: Some(Work::Call(Call::default())), ..Default::default() };
    let long_item = Some(TaskArray { inputs: vec![vec![b'x'; 1 << 20].into()], ..Default::default() });
    let cases = [
        (job([]), "it has no tasks"),
        (SubmitJobRequest { queue: "a b".into(), ..job([command()]) }, "\"a b\" cannot name a queue"),
        (job([command(), TaskSpec::default()]), "tasks[1] is refused: it has neither a command nor a call"),
        (job([running(&[], |_| ())]), "its argv names no program"),
        (job([running(&["a\0"], |_| ())]), "a NUL byte"),
        (job([running(&["a"], |it| it.raw_argv.push("b".into()))]), "both argv and raw_argv"),
        (job([running(&["a"], |it| _ = it.env.insert("A=".into(), String::new()))]), "\"A=\" cannot name"),
        (job([TaskSpec { array: long_item, ..running(&["a", &"{}".repeat(9)], |_| ()) }]), "the limit is 8388608"),
        (job([array(0)]), "its array needs either inputs or a count"),
        (job([array(u32::MAX), array(u32::MAX)]), "8589934590 tasks in 2 entries, and the limits are 2000000"),
        (job([TaskSpec { attempts: 101, ..command() }]), "the limit is 100"),
        (job([TaskSpec { attempts: 2, at_most_once: true, ..command() }]), "at most once and have 2 attempts"),
        (job([delayed(-1)]), "its delay is negative"),
        (job([delayed(i64::MAX)]), "its delay must be under 3,650 days"),
        (job([named("a", &[]), named("a", &[])]), "task \"a\" is refused: another task has its name"),
        (job([named("a", &["b"])]), "depends on \"b\", but no task"),
        (job([named("a", &["a"])]), "a cycle, a -> a;"),
        (job([named("a", &["b"]), named("b", &["c"]), named("c", &["d"]), named("d", &["b"])]), ", b -> c -> d -> b;"),
        (job([TaskSpec { attempts: 101, ..call() }]), "the limit is 100"),
        (job([TaskSpec { backoff: Some(Duration { seconds: 1, nanos: 0 }), ..call() }]), "or a backoff"),
        (job([TaskSpec { attempts: 100, ..call() }]), "through a gateway"),
    ];
    for (job, cause) in cases {
        let refusal = check(job).unwrap_err();
        assert!(refusal.contains(cause), "{refusal:?} lacks {cause:?}");
    }
}

#[test]
fn a_long_ladder_of_dependencies_is_accepted() {
    let rung = |n: u32| named(&n.to_string(), &[&(n + 1).to_string(), &(n + 2).to_string()]);
    let ladder = (0..50_000).map(rung).chain([named("50000", &[]), named("50001", &[])]);
    assert_eq!(check(job(ladder.collect::<Vec<_>>())), Ok(()));
}
