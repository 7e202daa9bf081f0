//! What a configuration file may say, and the error for each mistake.

use std::time::Duration;

use gateway_proxy::routing::{guard_problems, name_problems};
use gateway_spec::{MAX_FILE_BYTES, Offer, read};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const BACKEND: &str = "[backends.a]\naddresses = ['a.test:1']\n";

fn flags() -> crate::Config {
    crate::Config { file: Some("t.toml".into()), default_listen: "127.0.0.1:7400".parse().ok(), ..<_>::default() }
}

/// Compiles it too, since some mistakes show only in the files that it names.
fn parse(text: &str, flags: &crate::Config) -> Result<Spec, ConfigError> {
    load(text, flags, None).map(|settings| settings.spec)
}

fn refusal(text: &str) -> String {
    parse(text, &flags()).expect_err(text).to_string()
}

fn listeners(text: &str, flags: &crate::Config) -> Vec<String> {
    parse(text, flags).unwrap().listeners.iter().map(|(address, _)| address.to_string()).collect()
}

#[test]
fn a_mistake_is_named_by_file_line_and_key_with_advice() {
    // Each follows the two lines of `BACKEND`.
    let cases = [
        ("balance = 'roundrobin'", "3: backends.a.balance: ", "did you mean `round_robin`?"),
        ("balance = 'hash'", "3: backends.a.balance: ", "add hash_key"),
        ("hash_key = 'x-user'", "3: backends.a.hash_key: ", "add balance"),
        ("connect_timeout = 5", "3: backends.a.connect_timeout: ", "a number and a unit"),
        ("connect_timeout = '0s'", "3: backends.a.connect_timeout: ", "1ms or more"),
        ("queue_timeout = '9999years'", "3: backends.a.queue_timeout: ", "at most a year"),
        ("max_calls = 0", "3: backends.a.max_calls: ", "1 or more"),
        ("versions = '3-1'", "3: backends.a.versions: ", "a rising range"),
        ("services = ['a.B',\n'tidegate.tasks.v1.TaskService']", "4: backends.a.services[1]: ", "remove it"),
        ("retry_budget.ratio = nan", "3: backends.a.retry_budget.ratio: ", "from 0 to 4"),
        ("health.intervall = '1s'", "3: backends.a.health.intervall: ", "did you mean `interval`?"),
        ("schema.descriptor_set = 'missing.binpb'", "3: backends.a.schema.descriptor_set: ", "missing.binpb"),
        ("[backends.b]\ndefault = false", "3: backends.b.addresses: ", "needs a replica"),
        ("[backends.b]\naddresses = ['b.test:0']", "4: backends.b.addresses[0]: ", "cannot be called"),
        ("[backends.'b c']\naddresses = ['b.test:1']", "3: backends.b c: ", "letters, digits"),
        (
            "default = true\n[backends.b]\naddresses = ['b.test:1']\ndefault = true",
            "6: backends.b.default: ",
            "keep one",
        ),
        ("[[route]]", "3: route: ", "did you mean `routes`?"),
        ("[[routes]]\n[[routes]]\nbackend = 'zzz'", "5: routes[1].backend: ", "use one of a"),
        ("[[routes]]\nservice = '/a.B/C'", "4: routes[0].service: ", "no slash"),
        ("[[routes]]\nauthority = 'A.test'", "4: routes[0].authority: ", "lower case"),
        ("[[routes]]\nsplit = { a = 0 }", "4: routes[0].split: ", "above 0"),
        ("[[routes]]\nbackend = 'a'\nsplit.a = 1", "5: routes[0].split: ", "not both"),
        ("[[routes]]\nmirror = { backend = 'a', percent = 101 }", "4: routes[0].mirror.percent: ", "0 to 100"),
        ("[[routes]]\nmirror = {}", "4: routes[0].mirror: ", "`backend` is missing"),
        ("[[routes]]\nretry = {}\nhedge = {}", "5: routes[0].hedge: ", "not both"),
        ("[[routes]]\nretry = {}\nidempotent = false", "5: routes[0].idempotent: ", "remove them"),
        ("[[routes]]\nretry.max_attempts = 1", "4: routes[0].retry.max_attempts: ", "2 or more"),
        ("[[routes]]\nretry.codes = ['UNAVAILBLE']", "4: routes[0].retry.codes[0]: ", "did you mean `UNAVAILABLE`?"),
        ("[[routes]]\nremove_metadata = ['grpc-timeout']", "4: routes[0].remove_metadata[0]: ", "cannot be changed"),
        ("[[listeners]]\nnodelay = true", "3: listeners[0].address: ", "host:port"),
        ("[[listeners]]\naddress = 'h:1'\n[[listeners]]\naddress = 'h:1'", "6: listeners[1].address: ", "twice"),
        ("[limits]\nmax_metadata_size = '1MiB'", "4: limits.max_metadata_size: ", "512KiB"),
        ("[limits]\nmax_buffered_size = 'lots'", "4: limits.max_buffered_size: ", "not a size"),
        ("max_calls = -1", "3: backends.a.max_calls: ", "write a whole number from 0"),
        ("default = 'yes'", "3: backends.a.default: ", "write true or false"),
        ("services = 'a.B'", "3: backends.a.services: ", "write a list in brackets"),
        ("[routes]", "3: routes: ", "[[NAME]]"),
        ("[[routes]]\nretry = 3", "4: routes[0].retry: ", "write a table"),
        ("addresses = []", "3: addresses: ", "given twice"),
        ("max_calls = ", "3: ", ""),
    ];
    let wrong: Vec<_> = (cases
        .iter()
        .map(|(text, place, advice)| (refusal(&format!("{BACKEND}{text}")), place, advice)))
    .filter(|(error, place, advice)| !error.starts_with(&format!("t.toml:{place}")) || !error.contains(**advice))
    .collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_guard_is_refused_only_if_an_earlier_route_takes_all_its_calls() {
    for (earlier, later, shadowed) in [
        ("open = true", "service = 'a.B'", true),
        ("open = true\nservice = 'a.*'", "service = 'a.v?.B*'\nmethod = 'M'", true),
        ("open = true\nservice = '*'\nmethod = '*'", "", true),
        ("open = true\nservice = 'a.B'", "service = 'a.B'\nmetadata.x = '1'", true),
        ("open = true\nauthority = 'a.test'", "authority = 'a.test:443'", true),
        ("open = true\nmetadata.x = 'beta-*'", "metadata = { x = 'beta-1', y = '2' }", true),
        ("auth = ['token']\nservice = 'A.b'", "service = 'a.B'", true),
        ("open = true\nservice = 'A.b'", "service = 'a.B'", false),
        ("open = true\nservice = 'a.?'", "service = 'a.*'", false),
        ("open = true\nmethod = 'Get*'", "service = 'a.B'", false),
        ("open = true\nauthority = 'a.test:443'", "authority = 'a.test'", false),
        ("open = true\nmetadata.x = '*'", "", false),
    ] {
        let text = format!("[[routes]]\n{earlier}\n[[routes]]\nallow = []\n{later}");
        let error = parse(&text, &flags()).err().map(|error| error.to_string());
        assert_eq!(error.is_some(), shadowed, "{text}: {error:?}");
        assert!(error.is_none_or(|error| error.contains("routes[1]: ") && error.contains("because routes[0]")));
    }
}

#[test]
fn a_guard_is_no_problem_while_a_back_end_with_no_schema_may_serve_it() {
    let own = Schema::own();
    let problems = |backend: &str, route: &str| {
        let text =
            format!("{BACKEND}[backends.b]\naddresses = ['b.test:1']\n{backend}\n[[routes]]\nallow = []\n{route}");
        guard_problems(&parse(&text, &flags()).unwrap(), |name| (name == "a").then_some(&own)).len()
    };
    assert_eq!(problems("", "service = 'p.S'"), 0);
    assert_eq!(problems("services = ['p.*']", "service = 'p.S'"), 0);
    assert_eq!(problems("services = ['p.S']", "service = 'p.*'"), 0);
    assert_eq!(problems("services = ['p.S']", "service = 'p.T'"), 1);
    assert_eq!(problems("", "service = 'p.S'\nbackend = 'a'"), 1);
    assert_eq!(problems("", "service = '.p.S'"), 1);
}

#[test]
fn a_misspelt_service_is_a_problem_and_one_that_the_schema_only_lacks_is_not() {
    let own = Schema::own();
    let problems = |services: &str| {
        name_problems(&parse(&format!("{BACKEND}services = [{services}]"), &flags()).unwrap(), |_| Some(&own))
    };
    let expected = "backends.a.services: its schema has no grpc.helth.v1.Health; did you mean `grpc.health.v1.Health`?";
    assert_eq!(problems("'grpc.helth.v1.Health'"), [expected]);
    assert_eq!(problems("'grpc.helth.v2.Health', 'p.S'"), [""; 0]);
}

#[test]
fn a_misspelt_service_for_openapi_is_a_problem() {
    let own = Schema::own();
    let problems = |service: &str| {
        let spec = parse(&format!("{BACKEND}[http.openapi]\nservices = ['{service}']"), &flags()).unwrap();
        name_problems(&spec, |_| Some(&own)).concat()
    };
    for service in ["grpc.helth.v1.Health", "Health", "grpc.haelth.*"] {
        assert!(problems(service).ends_with("did you mean `grpc.health.v1.Health`?"), "{}", problems(service));
    }
    assert_eq!(["grpc.health.*", "shop.v1.*", "grpc.health.v2.Health"].map(problems), [""; 3]);
}

#[test]
fn a_misspelt_name_in_a_route_with_no_guard_is_a_problem_too() {
    let own = Schema::own();
    let problems = |route: &str| {
        let spec = parse(&format!("{BACKEND}[[routes]]\ntimeout = '1s'\n{route}"), &flags()).unwrap();
        name_problems(&spec, |name| (name == "a").then_some(&own)).concat()
    };
    for (route, meant) in [
        ("service = 'grpc.helth.v1.Health'", "grpc.health.v1.Health"),
        ("service = 'Health'", "grpc.health.v1.Health"),
        ("method = 'Chekc'", "Check"),
        ("service = '*.Health'\nmethod = 'WATCH'", "Watch"),
    ] {
        assert!(problems(route).ends_with(&format!("did you mean `{meant}`?")), "{route}: {}", problems(route));
    }
    let undescribed = "service = 'grpc.helth.v1.Health'\n[backends.b]\naddresses = ['b.test:1']";
    for route in ["", "method = 'Check'", "method = 'Unreleased'", "service = 'grpc.helth.v2.Health'", undescribed] {
        assert_eq!(problems(route), "", "{route}");
    }
}

#[test]
fn a_metadata_value_is_never_shown() {
    assert!(!refusal(&format!("{BACKEND}set_metadata.x-key = 'sécret'")).contains("cret"));
    let settings = parse(&format!("{BACKEND}set_metadata.x-key = 'secret'"), &flags()).unwrap();
    assert!(!format!("{:?}", settings.backends).contains("secret"));
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let saved = |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        read(file.path())
    };
    let backends = |bytes: &[u8]| parse(&saved(bytes).unwrap(), &flags()).unwrap().backends;
    let windows = format!("\u{feff}{}", BACKEND.trim_end().replace('\n', "\r\n"));
    assert_eq!(backends(windows.as_bytes()), backends(BACKEND.as_bytes()));
    assert!(saved(b"\n# caf\xe9").unwrap_err().to_string().contains(":2: this is not UTF-8"));
    file.as_file().set_len(MAX_FILE_BYTES + 1).unwrap();
    assert!(read(file.path()).unwrap_err().to_string().contains("over the limit"));
}

#[test]
fn a_listener_inherits_what_it_leaves_out() {
    let text = "[listener_defaults]\nmax_streams = 7\nnodelay = false\nserves = ['backends']\n\
                [[listeners]]\naddress = 'unix:a.sock'\nnodelay = true\nreceive_buffer = '1MiB'";
    let settings = parse(text, &crate::Config { listen: "[::1]:1".parse().ok(), ..flags() }).unwrap();
    let [(_, flagged), (_, listed)] = &settings.listeners[..] else { panic!("{:?}", settings.listeners) };
    assert_eq!((flagged.max_streams, flagged.nodelay, flagged.receive_buffer), (7, false, None));
    assert_eq!((listed.max_streams, listed.nodelay, listed.receive_buffer), (7, true, Some(1 << 20)));
    assert!(listed.serves.has(Offer::Backends) && !listed.serves.has(Offer::Tidegate));
    assert_eq!(listed.keepalive_interval, Duration::from_secs(30));
}

#[test]
fn flags_add_to_the_file() {
    let listed = "[[listeners]]\naddress = '127.0.0.1:1'";
    let listen = |address: &str| crate::Config { listen: address.parse().ok(), ..flags() };
    assert_eq!(listeners("", &flags()), ["127.0.0.1:7400"]);
    assert_eq!(listeners(listed, &flags()), ["127.0.0.1:1"]);
    assert_eq!(listeners(listed, &listen("127.0.0.1:1")), ["127.0.0.1:1"]);
    assert_eq!(listeners(listed, &listen("127.0.0.1:2")), ["127.0.0.1:2", "127.0.0.1:1"]);

    let flags = crate::Config { backends: vec![vec!["b.test:1".parse().unwrap()]], ..flags() };
    let settings = parse(&format!("{BACKEND}[[routes]]\nbackend = 'backend-1'"), &flags).unwrap();
    assert_eq!(Vec::from_iter(settings.backends.keys()), ["a", "backend-1"]);
    let clash = parse(&BACKEND.replace(".a]", ".backend-1]"), &flags).unwrap_err();
    assert!(clash.to_string().contains("a --backend flag has this name"), "{clash}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_file_loads_or_is_refused_at_one_of_its_lines(
        at in any::<prop::sample::Index>(),
        cut in 0..12_usize,
        noise in "[\\[\\]{}=.,'\"\n#a0é -]{0,4}",
    ) {
        let mut text = format!(
            "{BACKEND}versions = '1-2'\n[[listeners]]\naddress = 'h:1'\nsend_buffer = '1KiB'\n\
             [[routes]]\nsplit = {{ a = 1 }}\ntimeout = '1s'\nretry = {{ codes = [14, 'aborted'] }}\n"
        );
        let start = at.index(text.len());
        text.replace_range(start..text.len().min(start + cut), &noise);
        if let Err(error) = parse(&text, &flags()) {
            let line = error.to_string().split(':').nth(1).and_then(|line| line.parse::<usize>().ok());
            prop_assert!(line.is_some_and(|line| line <= text.lines().count() + 1), "{error} in {text}");
        }
    }
}
