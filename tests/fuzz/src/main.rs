//! Gives libFuzzer's inputs to the target that `FUZZ_TARGET` names. Each target is in the crate of its parser.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> =
    LazyLock::new(|| match std::env::var("FUZZ_TARGET").unwrap_or_default().as_str() {
        "journal_frames" => tidegate_journal::fuzz::frames,
        "journal_recovery" => tidegate_journal::fuzz::recovery,
        "envelopes" => gateway_transport::fuzz::envelopes,
        "http2_frames" => gateway_transport::fuzz::http2_frames,
        "grpc_web_text" => gateway_transcode::fuzz::grpc_web_text,
        "path_templates" => gateway_transcode::fuzz::path_templates,
        "json_requests" => gateway_transcode::fuzz::json_requests,
        "json_replies" => gateway_transcode::fuzz::json_replies,
        other => {
            eprintln!("there is no fuzz target {other:?}; tests/fuzz/run lists them");
            std::process::exit(2)
        }
    });

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
