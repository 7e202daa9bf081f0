//! What `tidegate up` has acknowledged outlives it.

use std::collections::BTreeMap;
use std::sync::Mutex;

use futures_util::TryStreamExt;
use futures_util::future::join_all;
use tidegate_proto::journal::v1::ReadRequest;
use tidegate_test_harness::eventually;

use crate::{client, site};

#[tokio::test]
async fn records_and_jobs_survive_a_kill_on_the_same_or_another_port() {
    let site = site();
    let mut up = site.up(&["--slots", "2"]).await;
    client(&up).journals().ensure("orders").await.unwrap();
    let acknowledged = Mutex::new(BTreeMap::new());

    for round in 0..2 {
        // Two of these jobs are running at the kill, and the rest are queued.
        let gate = site.path(&format!("gate-{round}"));
        let mut jobs = Vec::new();
        for _ in 0..5 {
            let wait = "until [ -e \"$0\" ]; do sleep 0.05; done; echo through";
            jobs.push(site.stdout(&up, &["run", "--detach", "--", "sh", "-c", wait, &gate]).await);
        }

        let journals = client(&up).journals();
        let writers = join_all((0..8).map(async |writer| {
            for number in 0.. {
                let record = format!("{round}-{writer}-{number}");
                let Ok(sequence) = journals.append_one("orders", record.clone()).await else { return };
                assert_eq!(acknowledged.lock().unwrap().insert(sequence, record), None, "{sequence} was given twice");
            }
        }));
        let goal = acknowledged.lock().unwrap().len() + 200;
        let killer = async {
            eventually("appends", async || (acknowledged.lock().unwrap().len() >= goal).then_some(()).ok_or(())).await;
            up.kill().await;
        };
        tokio::join!(writers, killer);

        std::fs::write(&gate, "").unwrap();
        if round == 0 {
            up.restart().await;
        } else {
            up = site.up(&["--slots", "2"]).await;
        }

        let read = client(&up).journals().read(ReadRequest { journal: "orders".into(), ..Default::default() });
        let records = read.try_concat().await.unwrap();
        for (sequence, text) in acknowledged.lock().unwrap().iter() {
            let record = &records[*sequence as usize - 1];
            assert_eq!((record.sequence, record.data.as_ref()), (*sequence, text.as_bytes()));
        }
        for job in jobs {
            site.stdout(&up, &["job", "wait", job.trim()]).await;
            assert_eq!(site.stdout(&up, &["job", "logs", job.trim()]).await, "through\n");
        }
    }
}
