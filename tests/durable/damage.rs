//! A single node whose files are damaged, and its backups.

use std::fs;
use std::path::{Path, PathBuf};

use tidegate_test_harness::eventually;
use tonic::Code;

use crate::{Scene, WAIT, assert_refused, job_id, text, with_echo};

/// Texts that do not compress, so that they can be found on disk.
const TEXTS: [&str; 3] = ["Hn4%bQ7&", "Zq8#kV2$", "Tc1@mR5*"];

/// The one segment that has `text`, and where.
fn place_of(scene: &Scene, text: &str) -> (PathBuf, usize) {
    let files = walkdir::WalkDir::new(scene.site.path("up")).into_iter().flatten().map(walkdir::DirEntry::into_path);
    let place = |file: &Path| fs::read(file).ok()?.windows(text.len()).position(|bytes| bytes == text.as_bytes());
    let mut places: Vec<_> = files.filter_map(|file| Some((file.clone(), place(&file)?))).collect();
    assert_eq!(places.len(), 1, "{places:?}");
    places.remove(0)
}

fn flip(file: &Path, place: usize) {
    let mut bytes = fs::read(file).expect("a file");
    bytes[place] ^= 1;
    fs::write(file, bytes).expect("a file");
}

async fn offline(scene: &Scene, arguments: &[&str]) -> (bool, String) {
    let output = scene.site.run(&scene.up, &[&["journal"], arguments, &["--data-dir", "up"]].concat()).await;
    (output.status.success(), String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

async fn restore_from_a_backup(scene: &mut Scene) -> String {
    scene.command(&["journal", "backup", "backup"]).await;
    scene.up.kill().await;
    fs::remove_dir_all(scene.site.path("up")).expect("a directory");
    let (succeeded, said) = offline(scene, &["restore", "backup"]).await;
    assert!(succeeded, "{said}");
    scene.up.restart().await;
    said
}

#[tokio::test]
async fn damage_to_ended_calls_stops_nothing_else_and_their_keys_never_run_again() {
    let cut: fn(&Path, usize) = |file, place| fs::write(file, &fs::read(file).unwrap()[..place]).unwrap();
    let remove: fn(&Path, usize) = |file, _| fs::remove_file(file).unwrap();
    for (harm, lost) in [(flip as fn(&Path, usize), 1..2), (cut, 1..3), (remove, 0..3)] {
        let mut scene = Scene::new("durable.retention = '300d'").await;
        let backend = scene.backend().await;
        let call = async |scene: &Scene, name: &str| {
            scene.echo(text(name), &[WAIT, ("idempotency-key", &hex::encode(name))]).await
        };
        let mut ids = Vec::new();
        for name in TEXTS {
            ids.push(job_id(call(&scene, name).await.unwrap().metadata()));
        }
        scene.up.stop().await;
        let (file, place) = place_of(&scene, TEXTS[1]);
        harm(&file, place);
        scene.up.restart().await;

        for round in 0..2 {
            call(&scene, &format!("new {round}")).await.unwrap();
            for (position, name) in TEXTS.into_iter().enumerate() {
                if lost.contains(&position) {
                    assert_refused(call(&scene, name).await, Code::DataLoss, "may have run");
                    assert_eq!(scene.get(&ids[position], 0).await.unwrap_err().code(), Code::DataLoss);
                } else {
                    assert_eq!(call(&scene, name).await.unwrap().get_ref().text, name);
                }
            }
            restore_from_a_backup(&mut scene).await;
        }
        assert_eq!(backend.calls().len(), 5);
        scene.status_shows(&format!("Problem: {} stored jobs or calls were lost", lost.len())).await;
        let listed = scene.command(&["job", "list"]).await;
        let marked: Vec<_> = listed.lines().filter(|line| line.ends_with("Echo (lost to damage)")).collect();
        assert_eq!(marked.len(), lost.len(), "{listed}");
        let line = marked.iter().find(|line| line.starts_with(&ids[1][..16])).unwrap();
        scene.command(&["call", "delete", &line[..32]]).await;
        call(&scene, TEXTS[1]).await.unwrap();
    }
}

#[tokio::test]
async fn damage_to_a_pending_call_shows_in_readiness_and_a_repair_says_what_it_drops() {
    let listeners = "[[listeners]]\naddress = '$1'\nserves = ['backends']";
    let mut scene = Scene::configured(&with_echo(listeners)).await;
    let mut ids = Vec::new();
    for name in TEXTS {
        ids.push(scene.submit(text(name), &[]).await);
    }
    scene.up.stop().await;
    let (file, place) = place_of(&scene, TEXTS[1]);
    flip(&file, place);
    scene.up.restart().await;
    scene.up.logged("run `tidegate journal repair`").await;
    assert!(scene.up.get("/_tidegate/ready").await.unwrap().contains("503"));
    scene.status_shows("run `tidegate journal repair`").await;
    assert_refused(scene.echo(text("new"), &[WAIT]).await, Code::Unavailable, "run `tidegate journal repair`");
    let own_address = std::mem::replace(&mut scene.up.address, scene.addresses[1].clone());
    scene.up.ready().await;
    scene.up.address = own_address;
    scene.up.stop().await;

    let before = fs::read(&file).unwrap();
    let (succeeded, said) = offline(&scene, &["repair"]).await;
    assert!(
        !succeeded && said.contains("1 records of the resource manager are dropped") && said.contains("--yes"),
        "{said}"
    );
    assert_eq!(fs::read(&file).unwrap(), before);
    assert!(offline(&scene, &["repair", "--yes"]).await.0 && offline(&scene, &["verify"]).await.0);

    let backend = scene.backend().await;
    scene.up.restart().await;
    scene.up.ready().await;
    for id in [&ids[0], &ids[2]] {
        scene.ended(id).await;
    }
    assert_eq!((scene.get(&ids[1], 0).await.unwrap_err().code(), backend.calls().len()), (Code::NotFound, 2));
}

#[tokio::test]
async fn a_restore_says_what_came_back_and_keeps_history_and_keys() {
    let mut scene = Scene::new("").await;
    let backend = scene.backend().await;
    scene.echo(text("ended"), &[WAIT, ("idempotency-key", "k")]).await.unwrap();
    for _ in 0..5 {
        scene.submit(text("pending"), &[("tidegate-delay", "1h")]).await;
    }
    scene.up.stop().await;
    fs::remove_dir_all(scene.site.path("up/journal/index")).unwrap();
    scene.up.restart().await;
    scene.up.ready().await;

    let said = restore_from_a_backup(&mut scene).await;
    assert!(
        said.starts_with("restored 0 journals, 5 pending calls, 1 ended call, 0 unfinished jobs and 0 ended jobs"),
        "{said}"
    );
    let repeat =
        eventually("an answer", async || scene.echo(text("ended"), &[WAIT, ("idempotency-key", "k")]).await).await;
    assert!(repeat.metadata().contains_key("tidegate-replayed") && backend.calls().len() == 1);
}
