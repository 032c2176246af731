//! Every parser of our own, as a function that must not panic on any input. The fuzzer runs these too.

use topic_relay::connector::{Endpoint, fuzz};
use topic_relay::server::protocol::{Event, Request};
use topic_relay::topic::{Filter, Mapping, Selector};

type Parser = fn(&[u8]);

/// Each with its name, and an input that it accepts.
pub const PARSERS: [(&str, Parser, &[u8]); 9] = [
    ("selector", selector, br"#?fx/(EUR|\QG.\E)\w[^\d&&a]{1,2}//////*a/.*\p{Alpha}/////>b/c"),
    ("mapping", mapping, b"m/x<path(0,1)>/<path(1)>y/z\nm/xa/b/cy/z"),
    ("websocket", websocket, br#"[{"op":"set","path":"a","value":{"a":[1]},"pad":[" ",""],"headers":[["a","b"]]},{"op":"value","path":"a","type":"DOUBLE","value":"+.5"}]"#),
    ("nats", fuzz::nats_frames, b"INFO {}\r\nLS+ a.*.> q 1\r\nHMSG a 1 r 18 19\r\nNATS/1.0\r\na: b\r\n\r\nx\r\n-ERR 'x'\r\n"),
    ("mosquitto-log", |data| fuzz::mosquitto_log(&String::from_utf8_lossy(data)), b"New client connected from a as c 1 (p5, c0, k6).\nc 1 0 $share/g/a/+\nc 1 a\nClient c 1 disconnected."),
    ("mqtt", fuzz::mqtt_packets, b"\x32\x10\0\x01a\0\x01\x09\x0B\x01\x26\0\x01a\0\x01bx\x40\x03\0\x01\x10\x90\x04\0\x01\0\x01\x20\x06\0\0\x03\x21\0\x14"),
    ("redis", fuzz::redis_replies, b"*3\r\n$7\r\nmessage\r\n$1\r\na\r\n$-1\r\n:1\r\n-ERR x\r\n"),
    ("amqp", fuzz::amqp_frames, AMQP),
    ("names", names, "a.b/%252E/*/ %2F/%/é".as_bytes()),
];

/// An acknowledgement, and a delivery with a content type, nested headers and an expiration.
const AMQP: &[u8] = b"\x01\0\x01\0\0\0\x0D\0\x3C\0\x50\0\0\0\0\0\0\0\x01\0\xCE\
    \x01\0\x01\0\0\0\x13\0\x3C\0\x3C\x01c\0\0\0\0\0\0\0\x01\0\x01e\x01k\xCE\
    \x02\0\x01\0\0\0\x32\0\x3C\0\0\0\0\0\0\0\0\0\x02\xA1\0\x01t\
    \0\0\0\x1C\x01aA\0\0\0\x0DF\0\0\0\x08\x01bS\0\0\0\x01x\x01dD\x02\0\0\0\x07\x015\xCE\
    \x03\0\x01\0\0\0\x02hi\xCE";

fn selector(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    for pattern in text.parse::<Selector>().iter().flat_map(Selector::patterns) {
        assert_eq!(pattern.to_string().parse::<Selector>().unwrap().patterns(), std::slice::from_ref(pattern));
        for path in ["fx/EURUSD", "a/b/c", &text] {
            assert!(!pattern.matches(path) || pattern.cut_to(&Filter::exact(path)).is_some());
        }
    }
}

fn mapping(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    let (function, path) = text.split_once('\n').unwrap_or((&text, "a/b"));
    let Ok(mapping) = function.parse::<Mapping>() else { return };
    drop((mapping.apply(path), mapping.image(&Filter::branch(path))));
    // Past the limits of a path, a filter is widened and no longer stands for that text alone.
    if let Some(inverse) =
        mapping.inverse(&Filter::branch("")).filter(|_| topic_relay::topic::path::check(path).is_ok())
    {
        drop(inverse.apply(&Filter::branch(path)));
        for source in inverse.apply(&Filter::exact(path)).iter().filter_map(Filter::as_path) {
            assert_eq!(mapping.apply(source).as_deref(), Some(path));
        }
    }
}

fn websocket(data: &[u8]) {
    let (text, mut requests, mut events) = (String::from_utf8_lossy(data), Vec::new(), Vec::new());
    Request::read_frame(&text, &mut requests);
    drop(Event::read_frame(&text, &mut events));
    for event in events {
        let mut written = Vec::new();
        event.write(&mut written);
        Event::read_frame(std::str::from_utf8(&written).unwrap(), &mut Vec::new()).unwrap();
    }
}

fn names(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    for naming in ["nats://h", "amqp://h", "mqtt://h"].map(|url| Endpoint::parse(url).unwrap().naming()) {
        drop(naming.to_path(data));
        assert!(naming.to_name(&text).is_none_or(|name| naming.to_path(name.as_bytes()).as_deref() == Some(&*text)));
    }
}

#[test]
fn no_parser_panics_on_mangled_input() {
    let mut random = fastrand::Rng::with_seed(5);
    for (name, parser, sample) in PARSERS {
        for _ in 0..1500 {
            let mut input = sample.to_vec();
            for _ in 0..random.usize(..4) {
                let (at, byte) = (
                    random.usize(..input.len()),
                    if random.bool() { random.u8(..) } else { sample[random.usize(..sample.len())] },
                );
                drop(input.splice(at..at + random.usize(..2), std::iter::repeat_n(byte, random.usize(..3))));
            }
            assert!(std::panic::catch_unwind(|| parser(&input)).is_ok(), "{name}: {}", input.escape_ascii());
        }
    }
}

#[test]
fn a_path_with_too_many_levels_does_not_upset_a_mapping() {
    mapping(format!("m/<path(0)>/z\nm{}", "/z".repeat(300)).as_bytes());
    assert!(Filter::exact(&"z/".repeat(300)).is_open());
}
