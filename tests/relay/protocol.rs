//! The embedded server's WebSocket protocol.

use futures::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio_tungstenite::connect_async;
use tokio_tungstenite::tungstenite::client::ClientRequestBuilder;
use tokio_tungstenite::tungstenite::{Error, Message};

use crate::support::*;

async fn connect(server: &Broker) -> Ws {
    Ws::connect(&server.url()).await.unwrap()
}

#[tokio::test]
async fn values_come_once_as_written_and_before_the_answer() {
    let server = Broker::start(Kind::Relay).await;
    let (mut publisher, mut client) = (connect(&server).await, connect(&server).await);
    publisher.send(r#"[{"op":"set","path":"fx/a","value":{"bid" : 1.10,"big":123456789012345678901234567890}},{"op":"set","path":"fx/n","value":null}]"#).await.unwrap();
    publisher.call(json!({"op": "set", "path": "fx/b", "type": "BINARY", "value": "AP8="})).await;
    client.send(json!({"op": "subscribe", "selector": "#fx/a////?fx/[ab]", "id": 1})).await.unwrap();
    for expected in [
        r#"{"op":"value","path":"fx/a","type":"JSON","value":{"bid" : 1.10,"big":123456789012345678901234567890}}"#,
        r#"{"op":"value","path":"fx/b","type":"BINARY","value":"AP8="}"#,
        r#"{"op":"ok","id":1}"#,
    ] {
        assert_eq!(client.next_text().await.unwrap(), expected);
    }
    assert_eq!(
        client.call(json!({"op": "subscribe", "selector": "?fx//"})).await[0],
        json!({"op": "value", "path": "fx/n", "type": "JSON", "value": null})
    );
    publisher.call(json!({"op": "remove", "path": "fx/a"})).await;
    assert_eq!(
        client.call(json!({"op": "ping"})).await,
        [json!({"op": "removed", "path": "fx/a"}), json!({"op": "ok", "id": "call"})]
    );
}

#[tokio::test]
async fn a_bad_request_is_answered_and_spoils_nothing() {
    let server = Broker::with(Kind::Relay, r#"{"maximumMessageSize": 100000}"#).await;
    let mut client = connect(&server).await;
    let deep = format!(r#"{{"op":"set","path":"a","value":{}{}}}"#, "[".repeat(20_000), "]".repeat(20_000));
    let cases = [
        ("{", "bad_request"),
        ("[7]", "bad_request"),
        (r#"{"op":"sing"}"#, "unknown_op"),
        (r#"{"op":"set","path":"a"}"#, "bad_request"),
        (r#"{"op":"set","path":"","value":1}"#, "bad_path"),
        (r#"{"op":"set","path":"a","type":"INT64","value":1.5}"#, "bad_value"),
        (r#"{"op":"subscribe","selector":"?(?=a)"}"#, "bad_selector"),
        (&deep, "bad_value"),
    ];
    for (request, code) in cases {
        client.send(request).await.unwrap();
        assert_eq!(client.next().await["code"], code, "{request:.60}");
    }
    client.socket.send(Message::binary(vec![1])).await.unwrap();
    assert_eq!(client.next().await["code"], "bad_request");
    assert_eq!(client.call(json!({"op": "fetch", "selector": 7})).await[0]["op"], "error");
    client.send("x".repeat(200_000)).await.unwrap();
    assert!(client.next_text().await.unwrap_err().to_string().contains("too large"));
}

#[tokio::test]
async fn users_keep_to_their_branches_and_a_refusal_makes_no_demand() {
    let users = json!([{"principal": "ann", "password": "a", "read": ["fx"], "write": ["fx/ann"]}, {"principal": "root", "password": "r", "read": ["/"]}]);
    let server = Broker::with(Kind::Relay, &json!({"users": users}).to_string()).await;
    let (mut ann, mut root) = (connect(&server).await, connect(&server).await);
    let cases = [
        (json!({"op": "subscribe", "selector": "fx/a"}), json!("unauthorized")),
        (json!({"op": "login", "principal": "ann", "password": "r"}), json!("unauthorized")),
        (json!({"op": "login", "principal": "ann", "password": "a"}), Value::Null),
        (json!({"op": "subscribe", "selector": "?.*//"}), json!("forbidden")),
        (json!({"op": "fetch", "selector": "fxx"}), json!("forbidden")),
        (json!({"op": "watch", "branch": ""}), json!("forbidden")),
        (json!({"op": "set", "path": "fx/a", "value": 1}), json!("forbidden")),
        (json!({"op": "set", "path": "fx/ann/a", "value": 1}), Value::Null),
        (json!({"op": "subscribe", "selector": "fx/b"}), Value::Null),
    ];
    for (request, code) in cases {
        assert_eq!(ann.call(request.clone()).await[0]["code"], code, "{request}");
    }
    root.call(json!({"op": "login", "principal": "root", "password": "r"})).await;
    let demand: Value = root
        .call(json!({"op": "watch", "branch": ""}))
        .await
        .iter()
        .filter_map(|event| event.get("selector").cloned())
        .collect();
    assert_eq!(demand, json!([">fx/b"]));
}

#[tokio::test]
async fn only_listed_origins_may_connect_and_only_on_purpose_off_loopback() {
    let server = Broker::with(Kind::Relay, r#"{"allowedOrigins": ["https://App.example:443/"]}"#).await;
    for (origin, status) in [("https://app.example", 101), ("https://other.example", 403), ("null", 403)] {
        let request = ClientRequestBuilder::new(server.url().parse().unwrap())
            .with_header("Origin", origin)
            .with_sub_protocol("topic-relay.v1");
        match connect_async(request).await {
            Ok((_, response)) => assert_eq!(response.status(), status),
            Err(Error::Http(response)) => assert_eq!(response.status(), status),
            Err(other) => panic!("{other}"),
        }
    }
    let refused = command(server.folder.path(), &["serve", "--listen", "0.0.0.0:0"]).await;
    assert!(refused.0 == 1 && refused.2.contains("--allow-anonymous"));
}

#[tokio::test]
async fn a_slow_client_is_closed_with_the_reason_and_holds_up_nobody() {
    let server = Broker::with(Kind::Relay, r#"{"maximumQueueSize": 50}"#).await;
    let (mut slow, mut quick, mut publisher) =
        (connect(&server).await, server.subscriber("a").await, server.client().await);
    slow.call(json!({"op": "subscribe", "selector": "a"})).await;
    for _ in 0..300 {
        publisher.publish("a", vec![b'x'; 100_000]).await;
        assert_eq!(quick.next().await.payload.len(), 100_000);
    }
    let reason = loop {
        if let Err(reason) = slow.next_text().await {
            break reason.to_string();
        }
    };
    assert!(reason.contains("too slow"), "{reason}");
}

#[tokio::test]
async fn a_stopping_server_first_sends_what_is_waiting_and_then_says_why_it_closes() {
    let mut server = Broker::start(Kind::Relay).await;
    let (mut behind, mut publisher) = (connect(&server).await, connect(&server).await);
    behind.call(json!({"op": "subscribe", "selector": "a"})).await;
    // More than the sockets between them can hold.
    for _ in 0..80 {
        publisher.call(json!({"op": "set", "path": "a", "value": "x".repeat(100_000)})).await;
    }
    let process = server.process.as_mut().unwrap();
    process.signal("TERM");
    let mut count = 0;
    let reason = loop {
        match behind.socket.next().await.unwrap().unwrap() {
            Message::Close(reason) => break reason.unwrap(),
            frame => count += memchr::memmem::find_iter(&frame.into_data(), br#""op":"value""#).count(),
        }
    };
    assert_eq!((count, u16::from(reason.code), &*reason.reason), (80, 1001, "the server is stopping"));
    assert!(process.exited().await.success(), "a client that never reads does not hold it up");
}
