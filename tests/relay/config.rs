//! Reading configurations: as people save them, and with every error at once.

use std::path::Path;

use serde_json::{Value, json};
use topic_relay::config::{Plan, Source, json_schema, load_sources};

use crate::support::*;

const EXAMPLE: &str = include_str!("../../services.json.example");

fn load(files: &[&[u8]]) -> Result<Plan, Vec<String>> {
    let sources = files
        .iter()
        .enumerate()
        .map(|(i, bytes)| Source { name: format!("{i}.json").into(), bytes: Ok(bytes.to_vec()) });
    load_sources(sources.collect(), Path::new("/home"))
        .map_err(|errors| errors.iter().map(ToString::to_string).collect())
}

fn errors(config: &Value) -> String {
    load(&[config.to_string().as_bytes()]).map(drop).unwrap_err().join("\n")
}

fn between(source: &str, target: &str, application: Value) -> Value {
    bridge(json!({"url": source}), json!({"url": target}), application)
}

#[test]
fn the_example_reads_the_same_however_it_was_saved() {
    let clean = load(&[EXAMPLE.as_bytes()]).unwrap();
    let windows = format!("\u{feff}{}", EXAMPLE.replace('\n', "\r\n"));
    let variants = [
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        format!("// mine\n{}", EXAMPLE.replace("1000 }", "1000, /* soon */ }").replace("}\n  ]", "},\n  ]"))
            .into_bytes(),
        EXAMPLE.replace("1000", "\"${TOPIC_RELAY_UNSET:-1000}\"").into_bytes(),
    ];
    variants.iter().for_each(|bytes| assert_eq!(load(&[bytes]).unwrap().services, clean.services));
    let ambiguous: [(Vec<u8>, &str); 4] = [
        (EXAMPLE.replace("\"id\"", "“id”").into(), "0.json:2:3: this is not JSON"),
        (
            EXAMPLE.replace("london", "l\u{1}ndon").bytes().map(|byte| if byte == 1 { 0xF6 } else { byte }).collect(),
            "line 2 is not UTF-8",
        ),
        (EXAMPLE.replace("\"edge-london\",", "\"a\", \"id\": \"b\",").into(), "`id` is given twice"),
        ("[".repeat(100_000).into(), "depth"),
    ];
    for (bytes, cause) in ambiguous {
        let errors = load(&[&bytes]).unwrap_err();
        assert!(errors.len() == 1 && errors[0].contains(cause), "{errors:?}");
    }
}

#[test]
fn every_error_comes_at_once_with_its_place_and_remedy() {
    let broken = EXAMPLE
        .replace(r#""releaseDelayMs": 1000"#, r#""releaseDelay": 1000"#)
        .replace("true", r#""yes""#)
        .replace("?rates//", "?rates/(?=a)")
        .replace("status/<path(1)>", "<path(x)>")
        .replace("edge-london", "$TOPIC_RELAY_UNSET");
    let expected = [
        "0.json:2:3: id: the environment variable `TOPIC_RELAY_UNSET` is not set",
        "0.json:20:11: services[0].config.application.replicateTopicType: write true or false here",
        "0.json:21:65: services[0].config.application.onDemandPublication.releaseDelay: `releaseDelay` is not a key here; the nearest is `releaseDelayMs`",
        "0.json:32:11: services[1].config.application.diffusionTopicSelector: `?rates/(?=a)` is not a selector: look-around",
        "0.json:45:11: services[2].config.application.topicMappingFunction: `<path(x)>` is not a mapping directive; write",
    ];
    let errors = load(&[broken.as_bytes()]).unwrap_err();
    assert!(
        errors.len() == expected.len() && errors.iter().zip(expected).all(|(error, start)| error.starts_with(start)),
        "{errors:#?}"
    );
}

#[test]
fn files_merge_and_may_not_contradict_each_other() {
    let whole: Value = serde_json::from_str(EXAMPLE).unwrap();
    let parts = [
        whole["services"][0].clone(),
        json!([whole["services"][1], whole["services"][2]]),
        whole["sharedConfigs"][0].clone(),
        json!({"id": "a"}),
    ]
    .map(|part| part.to_string());
    let parts: Vec<&[u8]> = parts.iter().map(String::as_bytes).collect();
    assert_eq!(load(&parts).unwrap().services, load(&[EXAMPLE.as_bytes()]).unwrap().services);
    let errors = load(&[parts[0], parts[3], EXAMPLE.as_bytes()]).unwrap_err().join("\n");
    assert!(
        errors.contains("set differently at 1.json:1:2")
            && errors.contains("the service at 0.json:1:1 has this name too"),
        "{errors}"
    );
}

#[test]
fn what_cannot_work_is_refused() {
    let properties = |properties: Value| {
        let mut config = between("nats://a", "mqtt://b", always("a"));
        config["services"][0]["config"]["framework"] = json!({"topicProperties": properties});
        config
    };
    let cases = [
        (
            between("nats://a", "nats://b", json!({"onDemandPublicaton": {}, "diffusionTopicSelector": "?a//"})),
            "the nearest is `onDemandPublication`",
        ),
        (between("nats://a", "nats://b", json!({})), "a selector is missing"),
        (
            between("nats://a", "nats://b", json!({"triggerTopicBranch": "fx"})),
            "it belongs under `fanout` or `onDemandPublication`",
        ),
        (between("nats://a", "nats://b", on_demand("fx/#")), "looks like a selector"),
        (between("kafka://a", "nats://b", always("a")), "the scheme `kafka` is not known"),
        (between("nats://a", "nats://b", json!({"sourceQueue": "q"})), "`sourceQueue` is for RabbitMQ"),
        (
            between(
                "redis://localhost",
                "redis://127.0.0.1:6379/0",
                merged(always("?.*//"), json!({"topicMappingFunction": "copy/<path(0)>"})),
            ),
            "no headers for a loop mark",
        ),
        (between("nats://a", "nats://b", on_demand("")), "`/` for the whole tree"),
        (
            between(
                "nats://a",
                "nats://b",
                json!({"schema": {"instance": "a", "table": "t", "instances": {"a": {"url": "http://a.example", "user": "u", "password": "p"}}}}),
            ),
            "only for loopback",
        ),
        (properties(json!({"timeSeries": true})), "MQTT has no time series"),
        (properties(json!({"persistencePolicy": "FULL"})), "MQTT cannot keep copies"),
        (json!({"diffusion": {"url": "mqtt://a", "exchange": "x"}}), "`exchange` is for RabbitMQ"),
        (json!({"diffusion": {"listen": "0.0.0.0:1"}}), "add `users`"),
        (json!({"diffusion": {"url": "mqtt://a", "password": "${PATH:?required}"}}), "write `${NAME}` or"),
        (json!({"diffusion": {"url": "mqtt://${NONE:-${PATH}}"}}), "write `${NAME}` or"),
        (json!({"diffusion": {"url": "mqtt://$HOST:1883"}}), "write a variable as `${NAME}`"),
        (json!({"diffusion": {"heartbeatMs": "$PATH"}}), "not other text (this comes from `PATH` in the environment)"),
        (json!({"diffusion": {"url": "amqp://a/b?heartbeat=30"}}), "takes no options"),
        (json!({"diffusion": {"url": "nats://a:1,nats://b:1"}}), "lists several servers"),
        (
            json!({"diffusion": {"allowedOrigins": ["https://a.example", "*.example"]}}),
            "allowedOrigins[1]: write one origin",
        ),
        (json!({"global": {"application": {"admin": {"listen": "127.0.0.1:8080"}}}}), "listens on this address too"),
        (between("nats://a", "nats://b", always("fx/#")), "not a wildcard"),
        (json!({"global": {"application": {"admin": {"listen": "0.0.0.0:1"}}}}), "add `token`"),
        (json!({"global": {"application": {"cluster": {"url": "nats://a"}}}}), "by `id`"),
    ];
    for (config, cause) in cases {
        assert!(errors(&config).contains(cause), "{}", errors(&config));
    }
    let apart =
        between("redis://a", "redis://a", merged(always("?in//"), json!({"topicMappingFunction": "out/<path(1)>"})));
    assert_eq!(load(&[apart.to_string().as_bytes()]).unwrap().warnings, []);
}

#[test]
fn what_loads_but_may_surprise_is_warned_of() {
    let mut config = between(
        "nats://a",
        "nats://b",
        merged(on_demand("fx"), json!({"topicMappingFunction": "all/<path(1,1)>", "updateTimeoutMs": 1})),
    );
    config = merged(
        config,
        json!({"diffusion": {"inputBufferSize": 1, "outputBufferSize": 1, "properties": {}}, "global": {"framework": {"metrics": {"enabled": true}}}}),
    );
    let warnings: Vec<_> =
        load(&[config.to_string().as_bytes()]).unwrap().warnings.into_iter().map(|warning| warning.message).collect();
    assert_eq!(warnings.iter().filter(|warning| warning.contains("has no effect")).count(), 5);
    assert!(warnings.iter().any(|warning| warning.contains("may not see them")), "{warnings:?}");
}

#[test]
fn the_committed_json_schema_is_current() {
    let committed: Value = serde_json::from_str(include_str!("../../docs/config.schema.json")).unwrap();
    assert!(committed == json_schema(), "run `cargo run -- config-schema > docs/config.schema.json`");
}
