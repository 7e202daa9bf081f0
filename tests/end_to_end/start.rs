//! Starting and stopping.

use std::os::unix::fs::PermissionsExt;

use tidegate_test_harness::{Site, within_patience};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;

use crate::site;

async fn assert_refused(mut command: Command, parts: &[&str]) {
    let output = within_patience("a failed start", command.output()).await.expect("the program starts");
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{stderr}");
    assert!(parts.iter().all(|part| stderr.contains(part)), "{stderr} lacks one of {parts:?}");
}

fn up(site: &Site, address: &str, data_dir: &str) -> Command {
    site.command(&["up", "--listen", address, "--data-dir", data_dir])
}

/// The processes whose working directory is in the site, as that of everything started there is.
fn leftovers(site: &Site) -> usize {
    let processes = std::fs::read_dir("/proc").expect("a list of processes").flatten();
    processes
        .filter(|entry| entry.path().join("cwd").read_link().is_ok_and(|cwd| cwd.starts_with(site.directory())))
        .count()
}

#[tokio::test]
async fn a_failed_start_says_why_and_leaves_nothing() {
    let site = site();
    let (taken, free) = (site.address(), site.address());
    let _holder = TcpListener::bind(&taken).await.unwrap();
    assert_refused(up(&site, &taken, "data"), &[&taken, "in use"]).await;
    assert_refused(site.command(&["serve", "journal", "--listen", &taken, "--data-dir", "j"]), &[&taken, "in use"])
        .await;
    std::fs::write(site.path("file"), "").unwrap();
    assert_refused(up(&site, &free, "file/data"), &["file/data", "cannot write"]).await;
    assert_eq!(leftovers(&site), 0);

    let _running = site.start(up(&site, &free, "data"), &free).await;
    let other = site.address();
    assert_refused(up(&site, &other, "data"), &["data", "locked"]).await;
    assert!(TcpStream::connect(&other).await.is_err());
}

#[tokio::test]
async fn a_failed_start_has_had_no_executor_that_could_begin_a_task() {
    let site = site();
    let (taken, free) = (site.address(), site.address());
    let _holder = TcpListener::bind(&taken).await.unwrap();
    assert_refused(up(&site, &taken, "data"), &["in use"]).await;
    std::fs::write(site.path("wrong.toml"), "wrong = 1").unwrap();
    let mut misconfigured = up(&site, &free, "data");
    misconfigured.args(["--config", "wrong.toml"]);
    assert_refused(misconfigured, &["wrong.toml", "unknown key"]).await;
    let executors_files = site.directory().join("data/executor");
    assert!(!executors_files.exists());

    let running = site.start(up(&site, &free, "data"), &free).await;
    site.stdout(&running, &["run", "--", "true"]).await;
    assert!(executors_files.exists());
}

#[tokio::test]
async fn a_role_with_an_api_does_not_start_without_a_token() {
    let site = site();
    let peer = site.address();
    for role in [
        &["journal", "--data-dir", "d"][..],
        &["resource-manager", "--journal", &peer],
        &["task-executor", "--data-dir", "d", "--resource-manager", &peer],
        &["gateway", "--journal", &peer],
    ] {
        let mut command = site.command(&[&["serve"], role, &["--listen", &site.address()]].concat());
        command.env_remove("TIDEGATE_TOKEN");
        assert_refused(command, &["TIDEGATE_TOKEN"]).await;
    }
}

#[tokio::test]
async fn up_makes_a_private_token_that_commands_find_and_stops_cleanly() {
    let site = site();
    let address = site.address();
    let tokenless = |arguments: &[&str]| {
        let mut command = site.command(arguments);
        command.env_remove("TIDEGATE_TOKEN").env("TIDEGATE_ENDPOINT", &address);
        command
    };
    let mut up = site.start(tokenless(&["up", "--listen", &address]), &address).await;
    assert_eq!(tokenless(&["run", "--", "echo", "hi"]).output().await.unwrap().stdout, b"hi\n");

    let file = site.path(".local/state/tidegate/token");
    let token = std::fs::read_to_string(&file).unwrap();
    assert_eq!(std::fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(tokenless(&["token"]).output().await.unwrap().stdout, token.as_bytes());

    assert!(up.stop().await.success());
    assert!(!up.log().contains(token.trim()));
}

#[tokio::test]
async fn logs_can_be_json() {
    let site = site();
    let journal = site.serve("journal", &site.address(), &["--data-dir", "d", "--log-format", "json"]).await;
    journal.logged("listening").await;
    let line: serde_json::Value = serde_json::from_str(journal.log().lines().next().unwrap()).unwrap();
    assert_eq!((&line["message"], &line["address"]), (&"listening".into(), &journal.address.as_str().into()));
}

#[tokio::test]
async fn the_images_address_gives_way_to_the_listeners_of_a_file() {
    let mut settings = include_str!("../../deploy/Dockerfile").split_whitespace();
    let variable = settings.find_map(|word| word.strip_suffix("=0.0.0.0:7400")).unwrap();
    let site = site();
    let (default, listed) = (site.address(), site.address());
    let in_image = |arguments: &[&str]| {
        let mut command = site.command(arguments);
        command.env(variable, &default);
        command
    };
    for role in [&["serve", "gateway"][..], &["serve", "journal", "--data-dir", "d"]] {
        site.start(in_image(role), &default).await.kill().await;
    }

    std::fs::write(site.path("gateway.toml"), format!("[[listeners]]\naddress = '{listed}'")).unwrap();
    let gateway = site.start(in_image(&["serve", "gateway", "--config", "gateway.toml"]), &listed).await;
    gateway.ready().await;
    assert!(TcpStream::connect(&default).await.is_err());
}

#[tokio::test]
async fn a_roles_log_tells_of_its_limit_on_open_files() {
    let site = site();
    let gateway = site.serve("gateway", &site.address(), &["--log", "tidegate=debug"]).await;
    gateway.logged("the limit on open files").await;
}
