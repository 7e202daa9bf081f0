//! Who gets in and who is refused, through real processes, in every protocol.

mod any_configuration;
mod caller;
mod certificates;
mod configuration;
mod durable;
mod frames;
mod guards;
mod issuer;
mod jwt;
mod limits;
mod loopback;
mod metadata;
mod routes;
mod schedules;
mod secrets;
mod tokens;
mod uploads;

use std::fs;

use tidegate_test_backend::Backend;
use tidegate_test_harness::{Process, Site};
use tokio::process::Command;

use self::caller::Caller;

const ECHO: &str = "/test.echo.v1.EchoService/Echo";
const GET: &str = "/test.echo.v1.EchoService/Get";
const PUT: &str = "/test.echo.v1.EchoService/Put";
const SUBMIT_JOB: &str = "/tidegate.tasks.v1.TaskService/SubmitJob";
const LIST_JOBS: &str = "/tidegate.tasks.v1.TaskService/ListJobs";
const GET_CALL: &str = "/tidegate.calls.v1.CallService/GetCall";

/// The provider `partners`, for the file `keys`.
const PARTNERS: &str = "[auth.partners.api_keys]\nfile = 'keys'\n";
const ALICE: &str = "secret-of-alice";
const BOB: &str = "secret-of-bob";
/// Each is also the name of a scoped token, whose secret [`scoped`] gives.
const SCOPES: [&str; 5] = ["read", "journal-write", "submit-calls", "submit-commands", "admin"];

fn scoped(scope: &str) -> String {
    format!("secret-for-{scope}")
}

/// A back end, and a directory with API keys and scoped tokens.
struct Scene {
    site: Site,
    backend: Backend,
}

impl Scene {
    async fn new() -> Self {
        let scene = Self { site: Site::new(env!("CARGO_BIN_EXE_tidegate")), backend: Backend::start().await };
        scene.write("keys", format!("\u{feff}alice {ALICE}\r\nbob {BOB}"));
        scene.write("scoped", SCOPES.map(|scope| format!("{scope} {} {scope}\n", scoped(scope))).concat());
        scene
    }

    /// Replaces a file at once.
    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.site.path("new"), contents).expect("a writable directory");
        fs::rename(self.site.path("new"), self.site.path(name)).expect("a writable directory");
    }

    /// `settings` follow the back end's own table.
    fn configure(&self, settings: &str) {
        let address = self.backend.address();
        self.write("gateway.toml", format!("[backends.echo]\naddresses = ['{address}']\ndefault = true\n{settings}"));
    }

    /// Starts a server on a new address, once `prepare` has had its command.
    async fn start(&self, arguments: &[&str], prepare: impl FnOnce(&mut Command) -> &mut Command) -> Process {
        let address = self.site.address();
        let mut command = self.site.command(&[arguments, &["--listen", &address]].concat());
        prepare(command.env("TIDEGATE_SCOPED_TOKENS_FILE", "scoped"));
        self.site.start(command, &address).await
    }

    async fn gateway(&self, settings: &str) -> Process {
        self.configure(settings);
        self.start(&["serve", "gateway", "--config", "gateway.toml"], |command| command).await
    }

    async fn up(&self, settings: &str) -> Process {
        self.configure(settings);
        self.start(&["up", "--data-dir", "up", "--config", "gateway.toml"], |command| command).await
    }

    /// The output of a command that calls no server, and must succeed.
    async fn run(&self, arguments: &[&str]) -> String {
        let output = self.site.command(arguments).output().await.expect("the program starts");
        assert!(output.status.success(), "{output:?}");
        String::from_utf8_lossy(&output.stdout).trim().to_owned()
    }

    /// What a command says as it fails.
    async fn complaint(&self, mut command: Command) -> String {
        let output = tidegate_test_harness::within_patience("a refusal", command.output()).await.expect("a program");
        assert!(!output.status.success(), "{output:?}");
        String::from_utf8_lossy(&output.stderr).into_owned()
    }

    /// The values of one metadata entry in the calls that the back end has had.
    fn seen(&self, name: &str) -> Vec<Option<String>> {
        self.backend.calls().into_iter().map(|mut call| call.metadata.remove(name)).collect()
    }

    /// Checks that `caller` gets through in every protocol, and that the back end is told this `name`.
    async fn assert_known_as(&self, caller: &Caller, path: &str, name: Option<&str>) {
        let before = self.backend.calls().len();
        caller.assert_passes(path).await;
        assert_eq!(self.seen("tidegate-caller")[before..], vec![name.map(str::to_owned); caller::PROTOCOLS.len()]);
    }
}
