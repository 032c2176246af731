//! The data directory: its lock, its formats, its size, damage, and a disk that is full.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::delivery::{behind_an_outage, drain, number, pour, target};
use crate::support::*;

/// Every file under the folder, in the order of their names.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> = entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect();
    found.sort();
    found
}

/// Changes the file that holds `text`, which is given with its place there.
pub fn damage(folder: &Path, text: &str, change: impl Fn(&mut Vec<u8>, usize)) {
    let (path, mut bytes, at) = files(folder)
        .into_iter()
        .find_map(|path| {
            let bytes = std::fs::read(&path).unwrap();
            let at = memchr::memmem::find(&bytes, text.as_bytes())?;
            Some((path, bytes, at))
        })
        .unwrap();
    change(&mut bytes, at);
    std::fs::write(path, bytes).unwrap();
}

/// As [`behind_an_outage`], but the relay is stopped, and its data directory is of format 1.
async fn stopped_on_format_1(source: &Broker) -> (Relay, Proxy, Client, Broker) {
    let (mut relay, proxy, client, server) = behind_an_outage(source, json!({}), "").await;
    relay.stop().await;
    let mut archive = zip::ZipArchive::new(std::io::Cursor::new(include_bytes!("../data/store-format-1.zip"))).unwrap();
    archive.extract(relay.path("topic-relay-data")).unwrap();
    (relay, proxy, client, server)
}

fn used(relay: &Relay) -> u64 {
    let blocks = |path: &PathBuf| Some(std::os::unix::fs::MetadataExt::blocks(&path.metadata().ok()?));
    512 * files(&relay.path("topic-relay-data")).iter().filter_map(blocks).sum::<u64>()
}

#[tokio::test]
async fn a_clean_stop_spools_the_rest_and_only_one_relay_opens_the_store() {
    let source = Broker::start(Kind::Nats).await;
    let (mut relay, proxy, mut client, _server) =
        behind_an_outage(&source, json!({"maxMemoryBytes": 500_000}), "").await;
    pour(&source, 1..=3000, 500).await;
    relay
        .reports("some are on disk", |service| target(service)["pending"] == 3000 && target(service)["diskBytes"] != 0)
        .await;
    std::fs::write(relay.path("second.json"), json!({"diffusion": {"listen": "127.0.0.1:0"}, "global": {"application": {"admin": {"listen": "127.0.0.1:0"}}}}).to_string()).unwrap();
    let second = command(relay.folder.path(), &["run", "second.json"]).await;
    assert!(second.0 == 1 && second.2.contains("another relay has it open"), "{second:?}");
    relay.stop().await;
    relay.launch().await;
    proxy.set(Fault::None);
    assert_eq!(drain(&mut client, 1..=3000).await, 0);
}

#[tokio::test]
async fn a_store_of_format_1_opens() {
    let source = Broker::start(Kind::Nats).await;
    let (mut relay, proxy, mut client, _server) = stopped_on_format_1(&source).await;
    let mut config: Value = serde_json::from_slice(&std::fs::read(relay.path("services.json")).unwrap()).unwrap();
    config["services"][0]["config"]["state"] = "PAUSED".into();
    relay.configure(config);
    relay.launch().await;
    relay
        .reports("a paused service shows what it has stored", |service| {
            target(service)["pending"] == 1 && service["setAside"] == 1
        })
        .await;
    for list in [&["set-aside", "list"][..], &["set-aside", "list", "s"]] {
        assert!(relay.ask(list).await.contains("fx/large"));
    }
    relay.ask(&["resume", "s"]).await;
    proxy.set(Fault::None);
    let got = client.next().await;
    assert_eq!(
        (&*got.name, &*got.payload, got.headers),
        ("fx/a", &br#"{"bid":1}"#[..], vec![("k".into(), "v".into())])
    );
    assert!(relay.ask(&["set-aside", "list"]).await.contains("fx/large"));
    relay.stop().await;
    let mut server = Broker::stopped(Kind::Relay, "{}").await;
    std::fs::rename(relay.path("topic-relay-data"), server.folder.path().join("topic-relay-data")).unwrap();
    server.launch().await;
    server.subscriber("kept").await.gets(&["kept=7"]).await;
}

#[tokio::test]
async fn a_damaged_store_of_format_1_gives_up_what_is_whole() {
    let source = Broker::start(Kind::Nats).await;
    let (mut relay, proxy, mut client, _server) = stopped_on_format_1(&source).await;
    damage(&relay.path("topic-relay-data"), "redb", |bytes, _| bytes[..4096].fill(0xAA));
    relay.launch().await;
    relay.logs("is damaged").await;
    proxy.set(Fault::None);
    client.gets(&[r#"fx/a={"bid":1}"#]).await;
}

#[tokio::test]
async fn a_newer_format_is_refused_and_left_alone() {
    for (name, text) in [("store/format", "3\n"), ("identity", r#"{"format": 2}"#)] {
        let source = Broker::start(Kind::Nats).await;
        let (mut relay, _proxy, _client, _server) = behind_an_outage(&source, json!({}), "").await;
        pour(&source, 1..=1, 0).await;
        relay.reports("it is pending", |service| target(service)["pending"] == 1).await;
        relay.stop().await;
        let all = files(&relay.path("topic-relay-data"));
        let path = all.iter().find(|path| path.to_string_lossy().contains(name)).unwrap();
        std::fs::write(path, text).unwrap();
        let (status, _, log) = command(relay.folder.path(), &["run"]).await;
        assert!(status == 1 && log.contains("run a newer one"), "{log}");
        assert_eq!(std::fs::read_to_string(path).unwrap(), text);
    }
}

#[tokio::test]
async fn a_damaged_spool_keeps_what_is_whole_and_says_so_once() {
    for cut_short in [true, false] {
        let source = Broker::start(Kind::Nats).await;
        let (mut relay, proxy, mut client, _server) = behind_an_outage(&source, json!({}), "").await;
        pour(&source, 1..=5000, 1000).await;
        relay.reports("all are pending", |service| target(service)["pending"] == 5000).await;
        relay.stop().await;
        damage(&relay.path("topic-relay-data"), "2500    ", |bytes, at| {
            if cut_short { bytes.truncate(at) } else { bytes[at..at + 100].fill(0xAA) }
        });
        relay.launch().await;
        relay.stop().await;
        relay.launch().await;
        let service = relay.reports("it has opened", |service| service["sourceConnected"] == true).await;
        let kept = target(&service)["pending"].as_u64().unwrap();
        assert!((4700..5000).contains(&kept), "{kept}");
        assert_eq!(relay.log().matches("is damaged").count(), 1);
        proxy.set(Fault::None);
        let mut last = 0;
        for _ in 0..kept {
            let got = number(&client.next().await);
            assert!(std::mem::replace(&mut last, got) < got);
        }
        let is_kept = |path: &PathBuf| path.to_string_lossy().contains("store.damaged-");
        assert_eq!(files(&relay.path("topic-relay-data")).into_iter().filter(is_kept).count(), 1);
    }
}

/// Files grow with the spool, so a limit on their size fills the disk at about 16 MB. Each failed write is followed by a
/// second's pause, which would add up to more than the test's deadline if it held up the reads too.
#[tokio::test]
async fn a_full_disk_blocks_loses_nothing_and_does_not_slow_the_drain() {
    let source = Broker::start(Kind::Mqtt).await;
    let limits = json!({"maxMemoryBytes": 200_000});
    let (relay, proxy, mut client, _server) = behind_an_outage(&source, limits, "trap '' XFSZ; ulimit -f 1000").await;
    pour(&source, 1..=6000, 5000).await;
    let is_full =
        |service: &Value| target(service)["blocked"].as_str().is_some_and(|cause| cause.contains("too large"));
    let service = relay.reports("the disk is full", is_full).await;
    assert!(target(&service)["diskBytes"].as_u64() > Some(8 << 20), "{service}");
    proxy.set(Fault::None);
    drain(&mut client, 1..=6000).await;
}

#[tokio::test]
async fn the_directory_stays_within_a_fifth_of_the_limit_and_shrinks_as_it_drains() {
    for (limit, size, count) in [(16u64 << 20, 135_000, 150), (1 << 20, 20, 40_000)] {
        let source = Broker::start(Kind::Mqtt).await;
        let limits = json!({"maxMemoryBytes": 100_000, "maxDiskBytes": limit});
        let (relay, proxy, mut client, _server) = behind_an_outage(&source, limits, "").await;
        pour(&source, 1..=count, size).await;
        relay.reports("the spool is full", |service| target(service)["diskBytes"].as_u64() >= Some(limit)).await;
        proxy.set(Fault::None);
        let mut most = used(&relay);
        for part in 0..10 {
            drain(&mut client, part * count / 10 + 1..=(part + 1) * count / 10).await;
            most = most.max(used(&relay));
        }
        assert!((limit..limit * 6 / 5).contains(&most), "{most} for a limit of {limit}");
        until("the space is back", async || used(&relay), |used| *used < 100_000).await;
    }
}
