//! `tidegate check` and `tidegate status`, and the pages that describe the configuration.

use std::fs;
use std::path::Path;
use std::process::Output;

use serde_json::Value;
use tidegate_test_harness::Site;

use crate::support::*;

const DOCS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs");

fn page(name: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(DOCS).join(name)).expect("a page")
}

async fn check(site: &Site, config: &str) -> Output {
    fs::write(site.path("checked.toml"), config).expect("a writable directory");
    site.command(&["check", "checked.toml"]).output().await.expect("the program starts")
}

#[tokio::test]
async fn check_names_file_line_and_key_and_a_start_says_the_same() {
    let site = Gateway::site();
    let backend = "[backends.orders]\naddresses = ['127.0.0.1:1']\n";
    assert_eq!(check(&site, backend).await.stdout, b"checked.toml is valid\n");

    let checked = check(&site, &format!("{backend}[[routes]]\nbackend = 'order'")).await;
    let start = ["serve", "gateway", "--listen", &site.address(), "--config", "checked.toml"];
    for output in [checked, site.command(&start).output().await.unwrap()] {
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && output.stdout.is_empty());
        assert!(
            error.contains("checked.toml:4: routes[0].backend: no back end \"order\"; did you mean `orders`?"),
            "{error}"
        );
    }
}

#[tokio::test]
async fn status_shows_replicas_health_schema_and_routes_with_no_cluster_and_no_token() {
    let (backend, site) = (Backend::start().await, Gateway::site());
    let (address, up, down) = (site.address(), backend.address().to_string(), site.address());
    fs::write(site.path("routes.toml"), "[[routes]]\nservice = 'test.*'\nmethod = 'Get*'\nbackend = 'backend-1'")
        .unwrap();
    let mut serve = site.command(&["serve", "gateway", "--listen", &address, "--config", "routes.toml"]);
    serve.args(["--backend", &format!("{up},{down}")]).env_remove("TIDEGATE_TOKEN");
    let gateway = site.start(serve, &address).await;
    let status = async |arguments: &[&str]| {
        let output = site.client(&gateway, arguments).env_remove("TIDEGATE_TOKEN").output().await.unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    let rows = [
        format!("backend-1 {up} serving 0"),
        format!("backend-1 {down} unreachable 0 Connection refused"),
        "backend-1 reflection test.echo.v1.EchoService".to_owned(),
        "test.*/Get* backend-1".to_owned(),
    ];
    eventually("every row", async || {
        let shown = status(&["status"]).await.split_whitespace().collect::<Vec<_>>().join(" ");
        if rows.iter().all(|row| shown.contains(row)) { Ok(()) } else { Err(shown) }
    })
    .await;
    let json: Value = serde_json::from_str(&status(&["status", "--json"]).await).unwrap();
    assert_eq!(json["gateway"]["backends"][0]["name"], "backend-1");
}

#[tokio::test]
async fn the_published_schema_is_current() {
    let printed = Gateway::site().command(&["check", "--json-schema"]).output().await.unwrap().stdout;
    assert!(
        printed == page("configuration.schema.json").as_bytes(),
        "run `cargo run -- check --json-schema > docs/configuration.schema.json`"
    );
}

#[test]
fn every_key_is_documented() {
    let schema: Value = serde_json::from_str(&tidegate_gateway::json_schema()).unwrap();
    let names = fs::read_dir(DOCS).unwrap().map(|entry| entry.unwrap().path());
    let docs: String = names.filter(|name| name.extension().is_some_and(|ending| ending == "md")).map(page).collect();
    let tables = schema["$defs"].as_object().unwrap().values().chain([&schema]);
    let keys: Vec<_> = tables.filter_map(|table| table["properties"].as_object()).flat_map(|all| all.keys()).collect();
    let forms = |key: &str| [format!("`{key}`"), format!("{key}]"), format!("[{key}."), format!(".{key}`")];
    let missing: Vec<_> = keys.iter().filter(|key| !forms(key).iter().any(|form| docs.contains(form))).collect();
    assert!(keys.len() > 80 && missing.is_empty(), "{missing:?} of {}", keys.len());
}

#[tokio::test]
async fn the_examples_in_the_reference_are_valid() {
    let (site, pages) = (
        Gateway::site(),
        ["configuration.md", "retries.md", "web.md", "client-addresses.md", "external-authorization.md"]
            .map(page)
            .concat(),
    );
    let examples: Vec<_> = pages.split("```toml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(examples.len() >= 6);
    for example in examples {
        let output = check(&site, example).await;
        assert!(output.status.success(), "{example}{}", String::from_utf8_lossy(&output.stderr));
    }
}
