//! The probes of the image and of the manifests speak plaintext, whatever the port speaks.

use crate::support::*;

const MUTUAL_TLS: [&str; 8] = [
    "--tls-cert",
    "tls/node.pem",
    "--tls-key",
    "tls/node.key",
    "--tls-ca",
    "tls/ca.pem",
    "--tls-client-ca",
    "tls/ca.pem",
];

#[tokio::test]
async fn under_mutual_tls_every_role_answers_its_readiness_and_nothing_else_in_plaintext() {
    let site = Gateway::site();
    let [journal, manager, executor, gateway] = [(); 4].map(|()| site.address());
    let host = journal.split(':').next().unwrap();
    let made = site.command(&["certificate", "node", "--host", host, "--dir", "tls"]).output().await.unwrap();
    assert!(made.status.success(), "{made:?}");
    let serve = async |role, address, flags: &[&str]| site.serve(role, address, &[flags, &MUTUAL_TLS].concat()).await;

    let executor = serve("task-executor", &executor, &["--data-dir", "executor", "--resource-manager", &manager]).await;
    let alone = executor.get("/_tidegate/ready").await.unwrap();
    assert!(alone.starts_with("HTTP/1.1 503"), "{alone}");
    let roles = [
        executor,
        serve("journal", &journal, &["--data-dir", "journal"]).await,
        serve("resource-manager", &manager, &["--journal", &journal]).await,
        serve("gateway", &gateway, &["--journal", &journal, "--resource-manager", &manager]).await,
        site.up(&MUTUAL_TLS).await,
    ];
    for role in &roles {
        role.ready().await;
        assert!(!role.log().contains("spoke plaintext"), "{}", role.log());
        for path in ["/", "/_tidegate/metrics", "/_tidegate/ready/", "/_tidegate/ready/../metrics", "/_tidegate/readyx"]
        {
            let answer = role.get(path).await.unwrap();
            assert!(answer.starts_with("HTTP/1.1 400") && answer.contains("TLS_REQUIRED"), "{path}: {answer}");
        }
        let caller = Caller::connect(&role.address).await;
        for path in ["/_tidegate/ready", "/grpc.health.v1.Health/Check"] {
            caller.call(path, &text(""), &[]).await.assert_refused(Code::FailedPrecondition, "TLS_REQUIRED");
        }
    }
}
