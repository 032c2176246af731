//! The offline commands and the demo.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::*;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

#[tokio::test]
async fn the_demo_tells_its_story_from_any_folder_even_if_its_ports_are_taken() {
    let _taken = [8080, 8081, 8085].map(|port| std::net::TcpListener::bind(("127.0.0.1", port)));
    let folder = tempfile::tempdir().unwrap();
    let (status, story, log) = command(folder.path(), &["demo", "--once"]).await;
    assert!(
        status == 0
            && story.contains("3. The upstream subscription opens: >fx/EURUSD")
            && story.contains("is released"),
        "{story}{log}"
    );
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn every_example_passes_check_which_states_its_signal_and_guarantee() {
    let cases = [
        ("services.json.example", "the server's `watch`"),
        ("examples/mqtt.json", "log topics"),
        ("examples/nats.json", "leaf link"),
        ("examples/redis.json", "PUBSUB CHANNELS"),
        ("examples/rabbitmq.json", "rabbitmq_event_exchange"),
        ("examples/fanout.json", "at least once"),
        ("examples/cluster.json", "delivery"),
        ("examples/schemas-demo/services.json", "never fetched"),
    ];
    for (file, text) in cases {
        let (status, output, log) = command(root(), &["check", file]).await;
        assert!(
            status == 0 && output.contains(text) && output.contains("0 warning(s)") && !output.contains("exactly"),
            "{file}: {output}{log}"
        );
    }
}

#[tokio::test]
async fn explain_follows_a_topic_both_ways() {
    let relay = Relay::new(bridge(
        json!({"url": "mqtt://a"}),
        json!({"url": "nats://b"}),
        merged(on_demand("mirror"), json!({"topicMappingFunction": "mirror/<path(0)>"})),
    ));
    let explain = async |topic| {
        serde_json::from_str::<Value>(&command(relay.folder.path(), &["explain", "--json", "--topic", topic]).await.1)
            .unwrap()["services"][0]
            .take()
    };
    assert!(explain("fx/a.b").await["asSourceTopic"].as_str().unwrap().contains("`mirror.fx.a%2Eb` on nats://b"));
    assert_eq!(explain("mirror/fx/EUR").await["opens"], json!([">fx/EUR"]));
    assert_eq!(explain("mirrors/fx").await["opens"], json!([]));
}

#[tokio::test]
async fn exit_statuses_tell_usage_from_failure() {
    for (arguments, status) in [
        (&["check", "absent.json"][..], 1),
        (&["run", "absent.json"], 1),
        (&["explain"], 2),
        (&["sub", "ws://a", "?"], 2),
        (&["sub", "ws://a", "fx/#"], 2),
        (&["completions", "bash"], 0),
    ] {
        assert_eq!(command(root(), arguments).await.0, status, "{arguments:?}");
    }
}

#[tokio::test]
async fn sub_fails_if_nothing_answers_in_its_time_and_shows_no_password_from_swapped_arguments() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("ws://u:s3cret@{}", silent.local_addr().unwrap());
    for (arguments, cause) in [(["sub", &url, "a"], "no answer in"), (["sub", "a", &url], "not a URL")] {
        let (status, _, log) = command(root(), &[&arguments[..], &["--timeout", "0.1"]].concat()).await;
        assert!(status == 1 && log.contains(cause) && !log.contains("s3cret"), "{log}");
    }
}

#[tokio::test]
async fn a_json_log_stays_json_when_the_start_fails() {
    let log = command(root(), &["run", "absent.json", "--log-json"]).await.2;
    let levels: Vec<_> = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["level"].take()).collect();
    assert_eq!(levels, ["ERROR", "ERROR"]);
}
