//! What users of GNU parallel and Slurm reach for.

use tidegate_proto::task_executor::v1::GetInfoRequest;
use tidegate_proto::task_executor::v1::task_executor_service_client::TaskExecutorServiceClient;
use tidegate_proto::task_executor::v1::task_executor_service_server::SERVICE_NAME;
use tidegate_proto::tasks::v1::{Outcome, TaskState};
use tidegate_test_harness::within_patience;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::{Tidegate, client, until};

async fn last_outcome(tidegate: &Tidegate, job: &str) -> Outcome {
    tidegate.tasks().wait(job).await.unwrap();
    tidegate.tasks().task(job, 0).await.unwrap().attempts.pop().unwrap().outcome.unwrap()
}

#[tokio::test]
async fn markers_are_replaced_unless_another_is_named_and_lines_are_tagged() {
    let tidegate = Tidegate::up(&[]).await;
    for (arguments, expected) in [
        (&["--", "echo", "{}", "{.}.bak", "{/}", "{//}", "{/.}", "{#}"][..], "in/a.txt in/a.bak a.txt in a 1\n"),
        (&["--replace", "@", "--", "echo", ".b // {}", "@"], ".b // {} in/a.txt\n"),
        (&["--tag", "--", "printf", "one\\n%s"], "in/a.txt\tone\nin/a.txt\tin/a.txt"),
    ] {
        let run = tidegate.run_with(b"in/a.txt\n", &[&["run", "--each", "-"], arguments].concat()).await;
        assert_eq!(run.expect(0, "").text().trim_end(), expected.trim_end());
    }
}

#[tokio::test]
async fn no_more_run_at_once_than_are_asked_for_and_a_halt_starts_no_more() {
    let tidegate = Tidegate::up(&["--slots", "4"]).await;
    let script = "mkdir lock && echo $0 && sleep 0.05 && rmdir lock && [ $0 != 3 ]";
    let run = tidegate
        .run_with(b"1\n2\n3\n4\n5\n", &["run", "--each", "-", "-j", "1", "--halt", "--", "sh", "-c", script])
        .await;
    assert_eq!(run.expect(1, "task 2 (3) exited with 1").text(), "1\n2\n3\n");

    let script = "[ $0 = slow ] && exec sleep 600";
    let run = tidegate.run_with(b"slow\nbad\n", &["run", "--each", "-", "--halt=now", "--", "sh", "-c", script]).await;
    run.expect(1, "task 1 (bad) exited with 1");
}

#[tokio::test]
async fn the_failed_tasks_are_read_and_retried_and_one_is_cancelled() {
    let tidegate = Tidegate::up(&["--slots", "3"]).await;
    tidegate.write("list", "fine\nbad\nslow\n");
    let script = "echo ran $0; case $0 in bad) [ -e mended ];; slow) [ -e mended ] || exec sleep 600; esac";
    let job = tidegate.detach(&["--each", "list"], script).await;
    tidegate.stdout(&["job", "cancel", &job, "--task", "2"]).await;
    let counts = tidegate.tasks().wait(&job).await.unwrap().counts.unwrap();
    assert_eq!((counts.succeeded, counts.failed, counts.cancelled), (1, 1, 1));
    assert_eq!(tidegate.stdout(&["job", "logs", &job, "--state", "failed", "--tag"]).await, "bad\tran bad\n");

    tidegate.run(&["job", "retry", &job, "--task", "1", "--wait"]).await.expect(1, "");
    tidegate.run(&["job", "retry", &job, "--task", "0"]).await.expect(1, "has succeeded");
    tidegate.run(&["job", "retry", &job, "--task", "3"]).await.expect(1, "has no task 3");
    assert_eq!(tidegate.tasks().task(&job, 2).await.unwrap().state(), TaskState::Cancelled);
    tidegate.write("mended", "");
    tidegate.run(&["job", "retry", &job, "--wait"]).await.expect(0, "");
    assert_eq!(tidegate.tasks().task(&job, 1).await.unwrap().attempts.len(), 3);
}

#[tokio::test]
async fn a_job_waits_for_those_that_it_comes_after() {
    let mut tidegate = Tidegate::up(&[]).await;
    let first = tidegate.detach(&[], &format!("{}; echo first >> order", until("go"))).await;
    let second = tidegate.detach(&["--after", &first[..8]], "echo second >> order").await;
    tidegate.front.restart().await;
    assert!(tidegate.stdout(&["job", "status", &second]).await.contains(&first));
    tidegate.write("go", "");
    assert_eq!(tidegate.lines("order", 2).await, ["first", "second"]);

    tidegate.run(&["run", "--after", &second, "--", "true"]).await.expect(0, "");
    let failed = tidegate.detach(&[], "false").await;
    tidegate.run(&["run", "--after", &failed, "--", "true"]).await.expect(125, &format!("job {failed} has failed"));
    tidegate.run(&["run", "--after", "0123456789", "--", "true"]).await.expect(1, "0123456789");
}

#[tokio::test]
async fn a_job_that_no_executor_can_run_says_so_where_there_is_no_terminal() {
    let tidegate = Tidegate::up(&[]).await;
    let mut run = tidegate.spawn(&["run", "--resource", "gpu=1", "--", "true"]);
    let mut lines = BufReader::new(run.stderr.take().unwrap()).lines();
    let line = within_patience("a reason", lines.next_line()).await.unwrap().unwrap();
    let job = tidegate.stdout(&["job", "list", "--ids"]).await;
    assert!(line.contains(job.trim()) && line.contains("gpu"), "{line}");
}

#[tokio::test]
async fn an_attempt_has_its_cpu_time_and_peak_memory_and_is_held_to_its_memory_where_it_can_be() {
    // `tail` keeps all of a line.
    const HOG: &str = "head -c 100000000 /dev/zero | tail > /dev/null";
    let tidegate = Tidegate::without_executors().await;
    let executor = tidegate.executor(&[]).await;
    let outcome = last_outcome(&tidegate, &tidegate.detach(&[], HOG).await).await;
    assert!((100_000_000..300_000_000).contains(&outcome.peak_memory_bytes), "{outcome:?}");
    assert!(outcome.cpu_time.is_some_and(|time| time.seconds > 0 || time.nanos > 1_000_000), "{outcome:?}");
    assert_eq!(last_outcome(&tidegate, &tidegate.detach(&[], "true").await).await.peak_memory_bytes, 0);

    let mut service = TaskExecutorServiceClient::new(client([&executor]).channel(SERVICE_NAME));
    let is_limited = service.get_info(GetInfoRequest {}).await.unwrap().into_inner().limits_memory;
    let run = tidegate.run(&["run", "--memory", "30MiB", "--", "sh", "-c", &format!("{HOG}; true")]).await;
    assert_eq!((run.code != 0, run.errors().contains("30.0 MiB")), (is_limited, is_limited), "{}", run.errors());
    tidegate.run(&["run", "--memory", "300MiB", "--", "sh", "-c", HOG]).await.expect(0, "");
}
