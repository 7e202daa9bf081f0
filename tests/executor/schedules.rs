//! The `schedule` command.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::Tidegate;

const JOB: &str = "[[tasks]]\ncommand = ['sh', '-c', 'echo $TIDEGATE_JOB_ID $TIDEGATE_SCHEDULE_TIME >> runs']";

async fn shown(tidegate: &Tidegate, name: &str) -> Value {
    serde_json::from_str(&tidegate.stdout(&["schedule", "show", name, "--json"]).await).unwrap()
}

#[tokio::test]
async fn each_tick_makes_one_job_before_and_after_a_crash() {
    let mut tidegate = Tidegate::up(&[]).await;
    tidegate.write("job.toml", JOB);
    tidegate.stdout(&["schedule", "set", "pulse", "job.toml", "--every", "1s", "--overlap", "allow"]).await;
    let before = tidegate.lines("runs", 2).await.len();
    tidegate.front.restart().await;
    tidegate.lines("runs", before + 3).await;
    tidegate.stdout(&["schedule", "pause", "pulse"]).await;

    let jobs = tidegate.stdout(&["job", "list", "--ids"]).await;
    for job in jobs.lines() {
        assert_eq!(tidegate.tasks().wait(job).await.unwrap().schedule, "pulse");
    }
    // A command that the crash cut short runs again.
    let runs = BTreeSet::from_iter(tidegate.lines("runs", 0).await);
    let times: BTreeSet<_> = runs.iter().map(|run| run.split_once(' ').unwrap().1).collect();
    let schedule = shown(&tidegate, "pulse").await;
    assert_eq!([runs.len(), times.len()], [jobs.lines().count(); 2]);
    assert_eq!(schedule["counts"]["submitted"], runs.len().to_string());
    let metrics = tidegate.front.get("/_tidegate/metrics").await.unwrap();
    assert!(metrics.contains("tidegate_manager_schedules{state=\"paused\"} 1"), "{metrics}");
}

#[tokio::test]
async fn a_schedule_shows_its_next_times_in_its_zone_and_is_triggered_and_deleted() {
    let tidegate = Tidegate::up(&[]).await;
    tidegate.write("job.toml", JOB);
    let set = ["schedule", "set", "yearly", "job.toml", "--cron", "30 3 1 jul *", "--time-zone", "Europe/Berlin"];
    tidegate.stdout(&set).await;
    let job = tidegate.stdout(&["schedule", "trigger", "yearly"]).await;
    tidegate.tasks().wait(job.trim()).await.unwrap();
    let show = tidegate.stdout(&["schedule", "show", "yearly"]).await;
    assert_eq!(show.matches("-07-01T03:30:00+02:00").count(), 5, "{show}");
    assert!(show.lines().any(|line| line.contains("succeeded") && line.contains(job.trim())), "{show}");
    assert!(tidegate.stdout(&["schedule", "list"]).await.contains("30 3 1 jul * (Europe/Berlin)"));
    tidegate.stdout(&["schedule", "delete", "yearly"]).await;
    tidegate.run(&["schedule", "show", "yearly"]).await.expect(1, "there is no schedule \"yearly\"");
}

#[tokio::test]
async fn a_bad_schedule_is_refused_and_leaves_the_one_of_its_name_alone() {
    let tidegate = Tidegate::up(&[]).await;
    tidegate.write("job.toml", JOB);
    tidegate.write("cycle.toml", "[[tasks]]\nname = 'a'\ncommand = ['true']\ndepends_on = ['a']");
    tidegate.write("call.toml", "[[tasks]]\nname = 'a'\ncall = { method = '/no.Such/Method' }");
    tidegate.write("large.toml", format!("{JOB}\nstdin = '{}'", "x".repeat(300_000)));
    tidegate.stdout(&["schedule", "set", "s", "job.toml", "--cron", "@yearly"]).await;
    let before = shown(&tidegate, "s").await;
    for (arguments, cause) in [
        (&["s", "job.toml", "--cron", "0 25 * * *"][..], "\"25\" is no hour"),
        (&["s", "job.toml", "--cron", "0 0 30 2 *"], "never comes"),
        (&["s", "job.toml", "--cron", "@daily", "--time-zone", "Europe/Berlinn"], "is no time zone"),
        (&["s", "job.toml", "--every", "10ms"], "1s or more"),
        (&["s", "cycle.toml", "--every", "1h"], "cycle, a -> a"),
        (&["s", "call.toml", "--every", "1h"], "no.Such"),
        (&["s", "large.toml", "--every", "1h"], "the limit is 262144"),
        (&["s/../t", "job.toml", "--every", "1h"], "its name must have"),
    ] {
        tidegate.run(&[&["schedule", "set"], arguments].concat()).await.expect(1, cause);
    }
    assert_eq!(shown(&tidegate, "s").await, before);
}
