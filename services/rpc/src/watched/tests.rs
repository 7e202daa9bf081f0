use std::fs;

use tempfile::TempDir;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

/// A file with a number, which no poller checks, so that the test gives the time.
struct Scene {
    files: Arc<Files<u8>>,
    now: Instant,
    _directory: TempDir,
}

impl Scene {
    fn new(expires: bool) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("number");
        fs::write(&path, "\u{feff}1").unwrap();
        let files = Files::load(vec![path], Box::new(|files| files[0].text()?.parse().map_err(|e| files[0].error(e))));
        let scene = Self { files: Arc::new(files.unwrap()), now: Instant::now(), _directory: directory };
        scene.files.state.write().expires = expires;
        scene
    }

    fn write(&self, contents: Option<&str>) {
        let path = &self.files.paths[0];
        contents.map_or_else(|| fs::remove_file(path), |text| fs::write(path, text)).unwrap();
    }

    fn trusted_after(&mut self, time: Duration) -> Option<u8> {
        self.now += time;
        self.files.check(self.now);
        Watched(Source::Files(self.files.clone())).trusted().map(|number| *number)
    }
}

#[test]
fn a_value_that_does_not_expire_follows_good_changes_and_outlasts_bad_ones() {
    let mut scene = Scene::new(false);
    for (contents, expected) in [(Some("2"), 2), (Some("two"), 2), (None, 2), (Some("3"), 3)] {
        scene.write(contents);
        assert_eq!([SECOND, 1000 * LIFE_WHEN_BROKEN].map(|time| scene.trusted_after(time)), [Some(expected); 2]);
    }
}

#[test]
fn an_expiring_value_outlasts_its_file_for_a_time_and_comes_back_with_it() {
    for (contents, life) in [(None, LIFE_WHEN_GONE), (Some("#1\n"), LIFE_WHEN_GONE), (Some("one"), LIFE_WHEN_BROKEN)] {
        let mut scene = Scene::new(true);
        scene.write(contents);
        assert_eq!([SECOND, life - SECOND, SECOND].map(|time| scene.trusted_after(time)), [Some(1), Some(1), None]);
        assert!(scene.files.state.read().problem().unwrap().contains("expired"));
        scene.write(Some("2"));
        assert_eq!([SECOND, life].map(|time| scene.trusted_after(time)), [Some(2); 2]);
        assert_eq!(scene.files.state.read().problem(), None);
    }
}

#[test]
fn an_unreadable_file_is_a_broken_one() {
    let mut scene = Scene::new(true);
    scene.write(None);
    fs::create_dir(&scene.files.paths[0]).unwrap();
    let times = [SECOND, LIFE_WHEN_GONE, LIFE_WHEN_BROKEN];
    assert_eq!(times.map(|time| scene.trusted_after(time)), [Some(1), Some(1), None]);
}

#[test]
fn another_bad_change_gives_no_more_time() {
    let mut scene = Scene::new(true);
    for (contents, expected) in [(None, Some(1)), (Some("one"), None), (Some("uno"), None)] {
        scene.write(contents);
        assert_eq!(scene.trusted_after(LIFE_WHEN_GONE), expected);
    }
}

#[test]
fn an_empty_file_is_believed_at_the_second_check() {
    let mut scene = Scene::new(true);
    scene.write(Some(""));
    for is_problem in [false, true] {
        assert_eq!(scene.trusted_after(SECOND), Some(1));
        assert_eq!(scene.files.state.read().problem().is_some(), is_problem);
    }
    assert_eq!(scene.trusted_after(LIFE_WHEN_GONE), None);
}

#[test]
fn a_user_reads_no_file_and_waits_for_no_check() {
    let scene = Scene::new(true);
    scene.write(Some("2"));
    scene.files.state.write().checked -= 5 * SECOND;
    let _hung_check = scene.files.seen.lock();
    let watched = Watched(Source::Files(scene.files.clone()));
    assert_eq!((*watched.get(), watched.trusted().map(|number| *number)), (1, Some(1)));
}

#[test]
fn an_expiring_value_ends_when_its_checks_hang() {
    for expires in [true, false] {
        let scene = Scene::new(expires);
        let state = scene.files.state.read();
        let ages = [LIFE_WHEN_BROKEN - SECOND, LIFE_WHEN_BROKEN];
        assert_eq!(ages.map(|age| state.is_expired(state.checked + age)), [false, expires]);
    }
}

#[tokio::test]
async fn a_check_that_hangs_holds_up_no_other_file() {
    let directory = tempfile::tempdir().unwrap();
    let [stuck, sound] = ["stuck", "sound"].map(|name| directory.path().join(name));
    fs::write(&stuck, "1").and(fs::write(&sound, "1")).unwrap();
    let (entered, gate) = (Arc::new(tokio::sync::Notify::new()), Arc::new(std::sync::Once::new()));
    let (has_entered, is_open) = (entered.clone(), gate.clone());
    let hang_at_a_change = move |files: &[Contents]| {
        if files[0].bytes() == b"2" {
            has_entered.notify_one();
            is_open.wait();
        }
        Ok(())
    };
    let _stuck = Watched::load([&stuck], hang_at_a_change).unwrap();
    let watched = Watched::load([&sound], |files| Ok(files[0].bytes().to_vec())).unwrap();
    fs::write(&stuck, "2").unwrap();
    entered.notified().await;
    fs::write(&sound, "2").unwrap();
    tidegate_test_harness::eventually("the change", async || (*watched.get() == b"2").then_some(()).ok_or(())).await;
    gate.call_once(|| ());
}
