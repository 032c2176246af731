//! The status page in headless Chromium, through the demo. Screenshots go to `target/tmp`.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::*;

/// A WebDriver session. The browser is driven over a pipe, so it ends when its driver does.
struct Browser {
    session: String,
    _driver: Process,
}

impl Browser {
    async fn start(folder: &std::path::Path) -> Self {
        let port = free_port();
        let mut driver = Process::start(
            Command::new("chromedriver").arg(format!("--port={port}")).env("TMPDIR", folder),
            &folder.join("driver"),
        );
        driver.listening(port).await;
        let mut flags = vec![
            "--headless",
            "--hide-scrollbars",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--remote-debugging-pipe",
        ];
        flags.extend((folder.metadata().unwrap().uid() == 0).then_some("--no-sandbox"));
        let mut browser = Self { session: format!("http://127.0.0.1:{port}/session"), _driver: driver };
        let opened =
            browser.send("", json!({"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": flags}}}})).await;
        browser.session += &format!("/{}", opened["sessionId"].as_str().unwrap());
        browser
    }

    async fn send(&self, path: &str, body: Value) -> Value {
        let (status, reply) = fetch(http().post(format!("{}{path}", self.session)).body(body.to_string())).await;
        assert_eq!(status, 200, "{path}: {reply}");
        serde_json::from_str::<Value>(&reply).unwrap()["value"].take()
    }

    async fn evaluate(&self, expression: &str) -> Value {
        self.send("/execute/sync", json!({"script": format!("return {expression}"), "args": []})).await
    }

    async fn shows(&self, selector: &str, text: &str) {
        let look = async || self.evaluate(&format!("document.querySelector({selector:?})?.innerText")).await;
        until(&format!("{selector} shows {text}"), look, |shown| {
            shown.as_str().is_some_and(|shown| shown.contains(text))
        })
        .await;
    }

    /// Focuses an element and types. U+E007 is the Enter key.
    async fn keys(&self, selector: &str, text: &str) {
        let element = self.send("/element", json!({"using": "css selector", "value": selector})).await;
        self.send(
            &format!("/element/{}/value", element.as_object().unwrap().values().next().unwrap().as_str().unwrap()),
            json!({"text": text}),
        )
        .await;
    }

    async fn photograph(&self, name: &str, (width, height): (u32, u32), scheme: &str) {
        let devtools = async |cmd: &str, params: Value| {
            self.send("/goog/cdp/execute", json!({"cmd": cmd, "params": params})).await
        };
        devtools(
            "Emulation.setDeviceMetricsOverride",
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false}),
        )
        .await;
        devtools(
            "Emulation.setEmulatedMedia",
            json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]}),
        )
        .await;
        assert_eq!(
            self.evaluate("(scrollTo(0, 0), document.documentElement.scrollWidth <= innerWidth)").await,
            true,
            "nothing overflows at {width}"
        );
        let picture = BASE64_STANDARD
            .decode(devtools("Page.captureScreenshot", json!({})).await["data"].as_str().unwrap())
            .unwrap();
        std::fs::write(format!("{}/{name}.png", env!("CARGO_TARGET_TMPDIR")), picture).unwrap();
    }
}

#[tokio::test]
async fn a_visitor_opens_and_releases_an_upstream_subscription_by_keyboard() {
    let folder = tempfile::tempdir().unwrap();
    let demo =
        Process::start(Command::new(BINARY).arg("demo").env("TMPDIR", folder.path()), &folder.path().join("demo"));
    let story = until("the story is over", async || demo.log(), |story| story.contains("or open")).await;
    let after = |words: &str| story.split_once(words).unwrap().1.split_whitespace().next().unwrap();
    let browser = Browser::start(folder.path()).await;
    browser.send("/url", json!({"url": after("or open ")})).await;
    browser.shows(".service .source", "Nothing subscribed upstream").await;
    browser.shows("#pairs button", "fx/EURUSD").await;
    browser.keys("#pairs button", "\u{E007}").await;
    browser.shows(".service .source", "fx/EURUSD").await;
    browser.shows("#pairs button", "1.0").await;
    browser.keys("#topic", "fx/EURUSD\u{E007}").await;
    browser.shows("#answer", "is taking messages").await;
    browser.shows(".service .wire.live", "msg/s").await;
    browser.photograph("status-page", (1100, 915), "light").await;

    let mut markup = Client::connect(Kind::Relay, after("topic-relay sub ")).await.unwrap();
    markup.subscribe("fx/<script>window.ran=1").await;
    markup.subscribe("fx/<img src=x onerror=window.ran=1>").await;
    browser.shows(".service .source", "fx/<script>").await;
    browser.photograph("status-page-narrow-dark", (380, 1300), "dark").await;
    assert_eq!(
        browser.evaluate("[window.ran ?? null, document.scripts.length, document.images.length]").await,
        json!([null, 1, 0])
    );
    drop(markup);
    browser.keys("#pairs button", "\u{E007}").await;
    browser.shows(".service .source", "Nothing subscribed upstream").await;
    fetch(http().delete(&browser.session)).await;
}
