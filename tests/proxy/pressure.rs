//! Slow and careless callers cost only themselves, and memory stays bounded.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

fn endless() -> EchoRequest {
    scripted(Script { replies: u32::MAX, reply_bytes: 64 << 10, ..Script::default() })
}

#[tokio::test]
async fn a_flood_of_tiny_messages_to_a_paused_reader_is_only_held_back() {
    let mut puppet = Puppet::start().await;
    let gateway = Gateway::before(&[puppet.address], "").await;
    let caller = gateway.caller().await;
    let paused = caller.start(EXPAND, &text("a"), &[]);
    let (mut flood, mut sent) = (puppet.next().await, Vec::new());
    flood.begin(&[]);
    for number in 0..100_000 {
        let message = framed(format!("{number:010}").as_bytes());
        sent.extend_from_slice(&message);
        flood.write(message);
    }
    flood.end(&[("grpc-status", "0")]);
    gateway.until("the window to fill", |status| status.buffered_bytes > 500_000).await;

    let beside = caller.start(ECHO, &text("a"), &[]);
    puppet.next().await.succeed();
    beside.answer().await.reply();
    assert!(gateway.status().await.buffered_bytes <= 1 << 20);
    assert!(paused.answer().await.assert_code(Code::Ok).body == sent);
}

#[tokio::test]
async fn stalled_readers_hold_up_nobody_and_hold_little() {
    let backend = Backend::start().await;
    let gateway = Gateway::before(&[backend.address()], "").await;
    let (slow, before) = (gateway.caller().await, gateway.resident_mib());
    let stalled: Vec<_> = (0..24).map(|_| slow.start(EXPAND, &endless(), &[])).collect();
    gateway.until("the windows to fill", |status| status.buffered_bytes > 20 << 20).await;

    let other = gateway.caller().await;
    for _ in 0..100 {
        other.served_by(&[]).await;
    }
    slow.served_by(&[]).await;
    assert!(gateway.status().await.buffered_bytes <= 24 << 20);
    assert!(gateway.resident_mib() < before + 80, "{before} MiB became {}", gateway.resident_mib());
    drop(stalled);
    gateway.until("the buffers to be freed", |status| status.buffered_bytes == 0).await;
}

#[tokio::test]
async fn uploads_that_their_back_end_does_not_read_hold_up_no_new_call() {
    let backend = Backend::start().await;
    let gateway = Gateway::before(&[backend.address()], "").await;
    let (stuck, other) = (gateway.caller().await, gateway.caller().await);
    // Together they would use up a stock server's window for the whole connection.
    let mut uploads = Vec::new();
    for (messages, bytes) in [(100_000, 8), (15, 100_000), (15, 100_000)] {
        let (mut upload, message) = (stuck.open(COLLECT, &[]), text(&"a".repeat(bytes)));
        upload.send(&stalling());
        (0..messages).for_each(|_| upload.send(&message));
        uploads.push(upload);
        gateway.until("the upload to stall", |status| status.buffered_bytes > 350_000 * uploads.len() as u64).await;
    }
    for _ in 0..10 {
        other.served_by(&[]).await;
    }
    assert!(backend.calls().iter().all(|call| !call.cancelled));
}

#[tokio::test]
async fn past_the_limit_on_bytes_in_flight_only_the_slow_reader_fails() {
    let backend = Backend::start().await;
    let gateway = Gateway::before(&[backend.address()], "[limits]\nmax_buffered_size = '256KiB'").await;
    let caller = gateway.caller().await;
    let mut chat = caller.chat().await;
    let slow = caller.start(EXPAND, &endless(), &[]);
    backend.wait_for_calls(|calls| calls.iter().any(|call| call.cancelled)).await;
    assert!(slow.answer().await.assert_refused(Code::ResourceExhausted, "BUFFERS_FULL").contains("max_buffered_size"));
    chat.assert_alive().await;
}

#[tokio::test]
async fn an_upload_that_waits_for_a_place_counts_against_the_limit_on_bytes() {
    let backend = Backend::start().await;
    let config = "max_calls = 1\nqueue_timeout = '1h'\n[limits]\nmax_buffered_size = '256KiB'";
    let gateway = Gateway::before(&[backend.address()], config).await;
    let caller = gateway.caller().await;
    let mut chat = caller.chat().await;
    let mut queued = caller.open(COLLECT, &[]);
    queued.send(&text(&"a".repeat(900_000)));
    queued.answer().await.assert_refused(Code::ResourceExhausted, "BUFFERS_FULL");
    chat.assert_alive().await;
}

#[tokio::test]
async fn long_streams_do_not_keep_their_large_first_message() {
    let backend = Backend::start().await;
    let gateway = Gateway::before(&[backend.address()], "[[routes]]\nretry = {}").await;
    let (caller, mut held, mut sizes) = (gateway.caller().await, Vec::new(), Vec::new());
    let script = Script { reply_bytes: 1, ..Script::default() };
    let large = EchoRequest { payload: vec![1; 3 << 20].into(), ..scripted(script) };
    for _ in 0..4 {
        for _ in 0..10 {
            let mut chat = caller.open(CHAT, &[]);
            chat.send(&large);
            chat.reply().await;
            held.push(chat);
        }
        sizes.push(gateway.resident_mib());
    }
    assert!(sizes[3] < sizes[0] + 15, "{sizes:?} MiB");
    assert_eq!(gateway.status().await.replay_bytes, 0);
    held[0].assert_alive().await;
}

#[tokio::test]
async fn a_caller_that_stops_responding_is_noticed_and_its_call_cancelled() {
    let (backend, site) = (Backend::start().await, Gateway::site());
    let address = site.address();
    let listener =
        format!("[[listeners]]\naddress = '{address}'\nkeepalive_interval = '100ms'\nkeepalive_timeout = '3s'");
    let _gateway = Gateway::at(site, 1, &(backend_table("echo", &[backend.address()]) + &listener)).await;
    let (frozen, quiet) = (Caller::connect(&address).await, Caller::connect(&address).await);
    let (mut alive, _lost) = (quiet.chat().await, frozen.chat().await);
    frozen.freeze();
    assert!(!backend.wait_for_calls(|calls| calls[1].cancelled).await[1].half_closed);
    alive.assert_alive().await;
}

#[tokio::test]
async fn a_connection_that_resets_without_pause_is_the_only_one_sent_away() {
    const HEADERS: u8 = 1;
    const RST_STREAM: u8 = 3;
    const SETTINGS: u8 = 4;
    const GOAWAY: u8 = 7;
    const END_HEADERS: u8 = 4;
    fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
        [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
    }
    let backend = Options { record: false, ..Options::default() }.start().await;
    let gateway = Gateway::before(&[backend.address()], "").await;
    let (caller, before) = (gateway.caller().await, gateway.resident_mib());
    let mut chat = caller.chat().await;

    let (mut reader, mut writer) = TcpStream::connect(&gateway.process.address).await.unwrap().into_split();
    let resets = async {
        // HPACK for POST, http, the path and the content type.
        let block = [&[0x83, 0x86, 4, ECHO.len() as u8], ECHO.as_bytes(), b"\x0f\x10\x10application/grpc"].concat();
        let pair = |id| [frame(HEADERS, END_HEADERS, id, &block), frame(RST_STREAM, 0, id, &8_u32.to_be_bytes())];
        let mut bytes = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(), frame(SETTINGS, 0, 0, &[])].concat();
        for batch in 0..1000 {
            bytes.extend((0..200).flat_map(|number| pair((batch * 200 + number) * 2 + 1).concat()));
            if writer.write_all(&std::mem::take(&mut bytes)).await.is_err() {
                break;
            }
            tokio::task::yield_now().await;
        }
        std::future::pending().await
    };
    let farewell = async {
        loop {
            let mut head = [0; 9];
            reader.read_exact(&mut head).await.expect("GOAWAY comes before the end");
            let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
            reader.read_exact(&mut payload).await.expect("a whole frame");
            if head[3] == GOAWAY {
                return h2::Reason::from(u32::from_be_bytes(payload[4..8].try_into().unwrap()));
            }
        }
    };
    let reason =
        within_patience("GOAWAY", async { tokio::select!(reason = farewell => reason, never = resets => never) });
    assert_eq!(reason.await, h2::Reason::ENHANCE_YOUR_CALM);
    chat.assert_alive().await;
    caller.served_by(&[]).await;
    assert!(gateway.resident_mib() < before + 64, "{before} MiB became {}", gateway.resident_mib());
}
