//! The load program, straight at the back end.

use std::process::Command;

use tidegate_test_backend::Backend;

#[tokio::test(flavor = "multi_thread")]
async fn calls_take_the_order_keys_in_turn_and_can_be_made_to_fail() {
    let backend = Backend::start().await;
    for flags in [["--calls=3", "--order-keys=2"], ["--calls=1", "--fail-with=13"]] {
        let mut load = Command::new(env!("CARGO_BIN_EXE_tidegate-test-load"));
        let output = load.arg(backend.address().to_string()).arg("--in-flight=1").args(flags).output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    let calls = backend.calls();
    let keys: Vec<_> = calls.iter().map(|call| call.metadata.get("tidegate-order-key").map(String::as_str)).collect();
    assert_eq!(keys, [Some("0"), Some("1"), Some("0"), None]);
    assert!(calls[3].path.ends_with("/Echo"));
}
