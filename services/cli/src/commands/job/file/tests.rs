use super::*;
use crate::output::describe;

const JOB: &str = r#"
name = "nightly"
retention = "2d"

[[tasks]]
name = "shrink"
command = ["convert", "{}"]
inputs = ["a", "b"]
stdin = """
one
"""
cwd = "/srv"
timeout = "90s"
cpu = 2
memory = "1KiB"
resources = { gpu = 1 }

[[tasks]]
call = { method = "/a.B/C", metadata = { X-Shop = "1" } }
depends_on = ["shrink"]
"#;

#[test]
fn a_job_reads_the_same_with_crlf_and_a_bom() {
    let job = parse(JOB.as_bytes()).unwrap();
    assert_eq!(job, parse(format!("\u{feff}{}", JOB.replace('\n', "\r\n")).as_bytes()).unwrap());
    let [shrink, call] = &job.tasks[..] else { panic!("{job:?}") };
    let (Some(Work::Command(command)), Some(Work::Call(request))) = (&shrink.work, &call.work) else {
        panic!("{job:?}")
    };
    assert_eq!((command.cwd.as_str(), &command.stdin[..]), ("/srv", &b"one\n"[..]));
    assert_eq!((job.retention.unwrap().seconds, shrink.timeout.unwrap().seconds), (172_800, 90));
    let needs = shrink.requirements.as_ref().unwrap();
    assert_eq!((needs.cpu_millis, needs.memory_bytes, needs.resources["gpu"]), (2000, 1024, 1));
    assert_eq!((request.metadata[0].name.as_str(), call.depends_on[0].as_str()), ("x-shop", "shrink"));
}

#[test]
fn a_mistake_is_named_with_its_place() {
    for (text, expected) in [
        ("", "it has no [[tasks]]"),
        ("[[tasks]]\ncomand = ['a']", "line 2"),
        ("[[tasks]]\ncommand = 'a b'", "a command is a list of words, which no shell reads"),
        ("[[tasks]]\ncommand = ['a']\n[[tasks]]", "[[tasks]] number 2: give it either a command or a call"),
        ("[[tasks]]\ncommand =\u{a0}['a']", "line 2 has a no-break space (U+00A0); type a plain space there"),
        ("[[tasks]]\nname = \u{201c}a\u{201d}", "line 2 has a curly quotation mark"),
        (
            "[[tasks]]\nname = 'a'\ncommand = ['a']\nundo = {}",
            "task \"a\": its undo: give it either a method or a command",
        ),
        ("[[tasks]]\ncommand = ['a']\nundo = ['b']", "write undo = { command = [..] }"),
        ("[[tasks]]\ncommand = ['a']\nwhen = 'never'", "`success`, `failure`, `always`"),
        ("[[tasks]]\ncommand = ['a']\nconcurrency = 2", "need inputs or a count"),
        ("[[tasks]]\ncall = { method = '/a.B/C', body = {}, body_file = 'b' }", "only one of body,"),
        ("halt = 'later'", "write true, \"soon\" or \"now\""),
        ("[[tasks]]\ncommand = ['a']\ninputs = []", "its inputs are empty"),
        ("[[tasks]]\ncommand = ['a']\ncpu = -1", "cpu: write a number of cores"),
        ("[[tasks]]\ncommand = ['a']\ntimeout = '0s'", "a timeout of 0"),
        ("[[tasks]]\ncommand = ['a']\ncwd = ''", "give the task a cwd"),
    ] {
        let error = describe(&parse(text.as_bytes()).unwrap_err());
        assert!(error.contains(expected), "{text:?} gave {error}");
    }
}

fn call_in(text: &str) -> anyhow::Result<tidegate_proto::tasks::v1::Call> {
    match parse(format!("[[tasks]]\ncall = {{ method = '/a.B/C', {text} }}").as_bytes())?.tasks.remove(0).work {
        Some(Work::Call(call)) => Ok(call),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_body_keeps_every_value_as_json() {
    let body = "body = { id = 9007199254740993, at = 2026-01-02 03:04:05Z, rate = -inf, tags = [{ on = true }] }";
    let expected = r#"{"at":"2026-01-02T03:04:05Z","id":9007199254740993,"rate":"-Infinity","tags":[{"on":true}]}"#;
    let read = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
    assert_eq!(read(&call_in(body).unwrap().json_body), read(expected));
    assert_eq!(call_in(r#"body = '{"a": null}'"#).unwrap().json_body, r#"{"a": null}"#);
    assert_eq!(call_in("body = '${first}'").unwrap().json_body, r#""${first}""#);
}

#[test]
fn a_json_file_is_read_as_json_file_and_refused_as_body_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for saved in [&b"{\"a\": 1}\r\n"[..], b"\xef\xbb\xbf{\"a\": 1}", b"\xff\xfe{\0\"\0a\0\"\0:\0 \x001\0}\0"] {
        std::fs::write(&file, saved).unwrap();
        assert_eq!(call_in(&format!("json_file = {:?}", file.path())).unwrap().json_body.trim(), "{\"a\": 1}");
        let error = describe(&call_in(&format!("body_file = {:?}", file.path())).unwrap_err());
        assert!(error.contains("holds JSON") && error.contains("json_file"), "{error}");
    }
    // Field 1, with 123 bytes: its first two are a newline and a brace.
    let encoded = format!("\n{{\"a\":\"{}\"}}", "x".repeat(116));
    std::fs::write(&file, &encoded).unwrap();
    assert_eq!(call_in(&format!("body_file = {:?}", file.path())).unwrap().body, encoded);
}
