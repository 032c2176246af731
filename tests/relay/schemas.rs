//! Table schemas: typing records, the cache, fetching, and the `schemas` commands.

use std::io::Write;
use std::sync::Arc;

use axum::http::{HeaderMap, StatusCode, Uri};
use parking_lot::Mutex;
use serde_json::{Value, json};
use topic_relay::net::TlsFiles;
use topic_relay::payload::schema::{Table, type_records};

use crate::support::*;

const FOLDER: &str = "schemas/acme.service-now.com.schemas_directory";

fn schema(table: &str, columns: &str) -> String {
    let column = |column: &str| {
        column
            .split_once(':')
            .map(|(name, kind)| format!("<element name=\"{name}\" internal_type=\"{kind}\" max_length=\"1\"/>\n"))
            .unwrap()
    };
    format!("<{table}>\n{}</{table}>", columns.split(' ').map(column).collect::<String>())
}

fn typed(payload: &[u8]) -> Result<Vec<String>, String> {
    let columns = "b:boolean i:integer d:decimal t:glide_date_time day:glide_date span:glide_duration r:reference l:glide_list s:string result:string";
    let typed = type_records(&Table::parse(schema("widget", columns).as_bytes()).unwrap(), payload)?;
    typed
        .records
        .into_iter()
        .map(|record| record.map(|json| String::from_utf8(json).unwrap()).map_err(|misfit| misfit.reason))
        .collect()
}

#[test]
fn json_and_xml_records_bare_or_wrapped_become_the_same_typed_json() {
    let expected = r#"{"b":true,"i":3,"d":12.50,"t":"2016-12-14T02:46:44Z","day":null,"span":102197,"r":"global","l":["x","y"],"s":"a <&> é","extra":"007"}"#;
    let json = r#"{"b":"TRUE","i":"3.0","d":"12.50","t":"2016-12-14 02:46:44","day":"","span":"1970-01-02 04:23:17",
        "r":{"link":"https://x/global","value":"global"},"l":"x, y","s":{"display_value":"A","value":"a <&> \u00e9"},"extra":"007"}"#;
    let xml = "<b>true</b><i> 3 </i><d>12.50</d><t>2016-12-14 02:46:44</t><day/><span>1970-01-02 04:23:17</span>\r\n\
        <r><link>x</link><value>global</value></r><l>x,y</l><s><![CDATA[a <]]>&amp;&gt; &#233;</s><extra>007</extra>";
    let forms = [
        (json.to_owned(), 1),
        (format!(r#"{{"result": {json}, "count": 1}}"#), 1),
        (format!("\u{feff}{{\"result\": [{json},{json}]}}"), 2),
        (format!("<widget>{xml}</widget>"), 1),
        (format!("<?xml version='1.0'?>\n<xml><widget>{xml}</widget><!-- two --><widget>{xml}</widget></xml>"), 2),
        (format!("<record_update table='widget'><widget action='x'>{xml}</widget></record_update>"), 1),
        (format!("<response><result>{xml}</result></response>"), 1),
    ];
    for (form, count) in forms {
        assert_eq!(typed(form.as_bytes()).unwrap(), vec![expected; count], "{form}");
        let utf16: Vec<u8> = format!("\u{feff}{}", form.trim_start_matches('\u{feff}'))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        assert_eq!(typed(&utf16).unwrap(), vec![expected; count]);
    }
}

#[test]
fn what_does_not_fit_is_refused_by_name() {
    let cases = [
        (
            r#"{"day":"06/02/2020"}"#.into(),
            "table `widget`, field `day` (glide_date): `06/02/2020` is an ambiguous date",
        ),
        (r#"{"t":"2020-02-30 00:00:00"}"#.into(), "is not a UTC time"),
        (r#"{"d":"1,5"}"#.into(), "field `d`"),
        (r#"{"i":"1.234"}"#.into(), "is not a whole number"),
        (r#"<!DOCTYPE w [<!ENTITY a "b">]><widget><s>&a;</s></widget>"#.into(), "DTD"),
        ("<a>".repeat(100_000), "nested deeper"),
        ("[".repeat(100_000), "nested deeper"),
        (String::from("<widget><s>cut"), "never closed"),
        ("<xml><widget s='a'/></xml>".into(), "holds no fields"),
        (
            "<unload><widget><s/></widget><sys_attachment><s/></sys_attachment></unload>".into(),
            "belongs to another table",
        ),
        (r#"{"result":[{"s":"a"}],"error":{"message":"Transaction cancelled"}}"#.into(), "Transaction cancelled"),
        (r#"{"records":[{"s":"a","__status":"failure","__error":{"message":"No"}}]}"#.into(), "an error reply"),
        ("<response><result><s>a</s></result><error><m>No</m></error></response>".into(), "an error reply"),
        (r#"{"error":{"message":"No Record found"},"status":"failure"}"#.into(), "an error reply"),
        (r#"{"result":[{"s":"a"},""],"error":{"message":"Transaction cancelled"}}"#.into(), "Transaction cancelled"),
        (r#"{"result":null,"error":{"message":"No"},"status":"failure"}"#.into(), "an error reply"),
        (r#"{"error":{"message":"No"},"status":"failure","session":{"notifications":[]}}"#.into(), "an error reply"),
        (r#"{"reason":null,"error":"Invalid table"}"#.into(), "an error reply"),
        (r#"[{"s":"a"},7]"#.into(), "is not one"),
        (r#"<xml error="Invalid table"/>"#.into(), "Invalid table"),
        ("<widget><l>a</l><l>b</l></widget>".into(), "given twice"),
    ];
    for (payload, cause) in cases {
        let reason = typed(payload.as_bytes()).unwrap_err();
        assert!(reason.contains(cause), "{reason}");
    }
}

#[test]
fn a_wrapped_field_is_typed_from_its_value_whatever_stands_beside_that() {
    let forms = [
        r#"{"i":{"display_value_internal":"x","value":"3","new":[1]}}"#,
        r#"{"result":{"i":{"name":"n","value":3.0}},"error":null}"#,
        "<widget><i><name>n</name><value>3</value></i></widget>",
    ];
    for form in forms {
        assert_eq!(typed(form.as_bytes()).unwrap(), [r#"{"i":3}"#]);
    }
    assert_eq!(typed(br#"{"result":{"i":"3","value":"v"}}"#).unwrap(), [r#"{"i":3,"value":"v"}"#]);
}

#[tokio::test]
async fn a_deletion_is_delivered_as_one_and_an_error_beside_records_is_set_aside_alone() {
    let (source, target) = (Broker::start(Kind::Nats).await, Broker::start(Kind::Redis).await);
    let rules = merged(always("fx/a"), json!({"schema": {"instance": "acme", "table": "widget", "useCache": true}}));
    let mut relay = Relay::new(bridge(source.config(), target.config(), rules));
    std::fs::create_dir_all(relay.path(FOLDER)).unwrap();
    std::fs::write(relay.path(FOLDER).join("widget.xml"), schema("widget", "i:integer")).unwrap();
    relay.launch().await;
    relay.is_ready().await;
    let (mut client, mut publisher) = (target.subscriber("fx/a").await, source.client().await);
    publisher.publish("fx/a", "<unload><widget action='DELETE'><i>1</i></widget></unload>").await;
    publisher.publish("fx/a", r#"{"result":[{"i":"2"}],"error":{"message":"Transaction cancelled"}}"#).await;
    client.gets(&[r#"fx/a={"__action":"DELETE","i":1}"#, r#"fx/a={"i":2}"#]).await;
    let service = relay.reports("the error is set aside", |service| service["setAside"] == 1).await;
    assert_eq!(service["drift"], json!([]));
}

/// A stand-in for an instance. It gives every request the same reply, and lists them.
struct Instance {
    url: String,
    reply: Arc<Mutex<(u16, String)>>,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Instance {
    async fn start(reply: String) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let instance = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            reply: Arc::new(Mutex::new((200, reply))),
            requests: Arc::default(),
        };
        let (reply, requests) = (instance.reply.clone(), instance.requests.clone());
        let answer = async move |uri: Uri, headers: HeaderMap| {
            requests.lock().push(format!("{uri} {:?}", headers["authorization"]));
            let (status, body) = reply.lock().clone();
            (StatusCode::from_u16(status).unwrap(), [("retry-after", "600"), ("location", "/login")], body)
        };
        tokio::spawn(async { axum::serve(listener, axum::Router::new().fallback(answer)).await });
        instance
    }

    fn relay(&self, source: &Broker, target: &Broker, extra: Value) -> Relay {
        let schema = json!({"instance": "acme", "table": "<path(1,1)>", "instances": {"acme": {"url": self.url, "user": "u", "password": "p"}}});
        Relay::new(bridge(
            source.config(),
            target.config(),
            merged(always("?records//"), json!({"schema": merged(schema, extra)})),
        ))
    }
}

fn put(relay: &Relay, table: &str, text: &str) {
    std::fs::create_dir_all(relay.path(FOLDER)).unwrap();
    std::fs::write(relay.path(&format!("{FOLDER}/{table}.xml")), text).unwrap();
}

#[tokio::test]
async fn the_first_record_fetches_once_and_a_new_column_once_more() {
    let (source, target, instance) = (
        Broker::start(Kind::Nats).await,
        Broker::start(Kind::Nats).await,
        Instance::start(schema("w", "a:integer")).await,
    );
    let mut relay = instance.relay(&source, &target, json!({}));
    relay.launch().await;
    relay.is_ready().await;
    let (mut client, mut publisher) = (target.subscriber("records/w").await, source.client().await);
    for _ in 0..2 {
        publisher.publish("records/w", r#"{"a":"1","hidden":"1"}"#).await;
        client.gets(&[r#"records/w={"a":1,"hidden":"1"}"#]).await;
    }
    assert_eq!(*instance.requests.lock(), [r#"/w.do?PSP_SCHEMA "Basic dTpw""#]);
    instance.reply.lock().1 = schema("w", "a:integer b:boolean");
    publisher.publish("records/w", r#"{"result":[{"b":"true"},{"a":"x"},{"a":"2"}]}"#).await;
    client.gets(&[r#"records/w={"b":true}"#, r#"records/w={"a":2}"#]).await;
    assert_eq!(instance.requests.lock().len(), 2);
    assert_eq!(relay.services().await[0]["drift"], json!(["acme/w.hidden"]));
    assert!(relay.ask(&["set-aside", "list"]).await.contains("table `w`, field `a` (integer)"));
    assert_eq!(std::fs::read_to_string(relay.path(&format!("{FOLDER}/w.xml"))).unwrap(), instance.reply.lock().1);
}

#[tokio::test]
async fn no_failure_replaces_a_good_file_and_the_saved_copy_serves_meanwhile() {
    let (source, target, good) =
        (Broker::start(Kind::Nats).await, Broker::start(Kind::Nats).await, schema("w", "a:integer"));
    let replies = [
        (200, "<error>no such table</error>".into(), "error reply"),
        (200, "<tables><table name='w'/></tables>".into(), "list of tables"),
        (200, "<!DOCTYPE html><html><body>Asleep".into(), "HTML page"),
        (200, schema("other", "a:string"), "not `<w>`"),
        (200, " ".repeat(9 << 20), "larger than the limit"),
        (302, String::new(), "redirects"),
        (401, String::new(), "login was refused"),
        (429, String::new(), "limiting requests"),
    ];
    for (status, body, cause) in replies {
        let instance = Instance::start(String::new()).await;
        *instance.reply.lock() = (status, body);
        let mut relay = instance.relay(&source, &target, json!({}));
        put(&relay, "w", &good);
        relay.launch().await;
        relay.is_ready().await;
        let (mut client, mut publisher) = (target.subscriber("records/w").await, source.client().await);
        publisher.publish("records/w", r#"{"a":"1"}"#).await;
        client.gets(&[r#"records/w={"a":1}"#]).await;
        relay.logs(cause).await;
        if status > 400 {
            publisher.publish("records/x", "{}").await;
            relay.reports("it is held", |service| service["state"] == "degraded").await;
            assert_eq!(instance.requests.lock().len(), 1, "the instance is left alone");
        }
        let fetched = command(relay.folder.path(), &["schemas", "fetch", "w"]).await;
        assert!(fetched.0 == 1 && (fetched.1 + &fetched.2).contains(cause));
        assert_eq!(std::fs::read_to_string(relay.path(&format!("{FOLDER}/w.xml"))).unwrap(), good);
        assert_eq!(std::fs::read_dir(relay.path(FOLDER)).unwrap().count(), 1);
    }
}

#[tokio::test]
async fn with_use_cache_nothing_is_requested_and_only_the_table_without_a_schema_waits() {
    let (source, target, instance) = (
        Broker::start(Kind::Mqtt).await,
        Broker::start(Kind::Nats).await,
        Instance::start(schema("w", "a:integer")).await,
    );
    let mut relay = instance.relay(&source, &target, json!({"useCache": true, "maxHeldBytes": 5_000_000}));
    assert!(command(relay.folder.path(), &["check"]).await.2.contains("no schema folder for instance `acme`"));
    relay.launch().await;
    relay.is_ready().await;
    let (mut client, mut publisher) = (target.subscriber("records/#").await, source.client().await);
    let is_held = async |relay: &Relay, cause: &str, file: &str| {
        let path = relay.path(&format!("{FOLDER}{file}")).display().to_string();
        relay
            .reports(cause, |service| {
                service["reasons"][0].as_str().is_some_and(|reason| reason.contains(cause) && reason.contains(&path))
            })
            .await;
    };
    publisher.publish("records/w", r#"{"a":"1"}"#).await;
    is_held(&relay, "no schema folder", "").await;
    put(&relay, "other", &schema("other", "a:boolean"));
    is_held(&relay, "no schema file", "/w.xml").await;
    publisher.publish("records/w", r#"{"a":"2"}"#).await;
    publisher.publish("records/other", r#"{"a":"1"}"#).await;
    client.gets(&[r#"records/other={"a":true}"#]).await;
    put(&relay, "w", "<w><column/></w>");
    is_held(&relay, "wrong structure", "/w.xml").await;
    assert!(command(relay.folder.path(), &["check"]).await.2.contains("wrong structure"));

    // They wait on disk, and past their bound the source waits too.
    relay.stop().await;
    relay.launch().await;
    for n in 3..=30 {
        publisher.publish("records/w", format!(r#"{{"a":"{n}"}}{}"#, " ".repeat(500_000))).await;
    }
    relay.is_unready("no room for more held").await;
    put(&relay, "w", &schema("w", "a:integer"));
    for n in 1..=30 {
        client.gets(&[&format!(r#"records/w={{"a":{n}}}"#)]).await;
    }
    assert_eq!(*instance.requests.lock(), [""; 0]);
}

#[tokio::test]
async fn a_schema_is_fetched_over_tls_only_from_a_trusted_instance() {
    let (server, instance) = (Broker::stopped(Kind::Nats, "").await, Instance::start(schema("w", "a:integer")).await);
    let tls = CERTIFICATES.write(server.folder.path());
    let identity = Some((server.folder.path().join("cert.pem"), server.folder.path().join("key.pem")));
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(TlsFiles { ca: None, identity }.server().unwrap()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (port, plain) = (listener.local_addr().unwrap().port(), instance.url.replace("http://", ""));
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let Ok(mut client) = acceptor.accept(client).await else { continue };
            let mut instance = tokio::net::TcpStream::connect(&plain).await.unwrap();
            let _ = tokio::io::copy_bidirectional(&mut client, &mut instance).await;
        }
    });
    let trusted = json!({"caFile": tls["caFile"]});
    for (host, tls, requests) in
        [("localhost", &Value::Null, 0), ("127.0.0.1", &trusted, 0), ("localhost", &trusted, 1)]
    {
        let acme = json!({"url": format!("https://{host}:{port}"), "tls": tls});
        let relay = instance.relay(&server, &server, json!({"instances": {"acme": acme}}));
        let (status, output, log) = command(relay.folder.path(), &["schemas", "fetch", "w"]).await;
        assert_eq!((status == 0, instance.requests.lock().len()), (requests == 1, requests), "{output}{log}");
        assert!(status == 0 || [output, log].concat().contains("certificate"));
    }
}

#[tokio::test]
async fn schemas_are_fetched_compared_and_carried_in_a_zip() {
    let (server, instance) =
        (Broker::stopped(Kind::Nats, "").await, Instance::start(schema("w", "a:integer b:string")).await);
    let relay = instance.relay(&server, &server, json!({"query": "SCHEMA"}));
    let run = async |line: &str| command(relay.folder.path(), &line.split(' ').collect::<Vec<_>>()).await;
    assert_eq!(run("schemas fetch w").await.1, "acme/w  fetched 2 columns\n");
    assert!(instance.requests.lock()[0].starts_with("/w.do?SCHEMA "));
    assert_eq!(run("schemas diff").await.0, 0);
    instance.reply.lock().1 = schema("w", "a:decimal c:string");
    let (status, differences, _) = run("schemas diff").await;
    assert_eq!((status, &*differences), (1, "acme/w  ~ a (integer -> decimal), - b (string), + c (string)\n"));
    run("schemas export all.zip").await;
    run("schemas import all.zip --directory site").await;
    assert_eq!(run("schemas list --directory site").await.1, "acme/w  2 columns\n");

    let other = run("schemas import all.zip --directory site --instance other").await;
    assert!(other.0 == 1 && other.2.contains("no `.xml` file for `other`"), "{other:?}");

    let pack = |name: &str, content: &str| {
        let mut zip = zip::ZipWriter::new(std::fs::File::create(relay.path("in.zip")).unwrap());
        zip.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(content.as_bytes()).unwrap();
        zip.finish().unwrap();
    };
    pack("../../escape.xml", &schema("named", "a:integer"));
    assert_eq!(run("schemas import in.zip").await.1, "acme/named  imported\n");
    assert!(relay.path(&format!("{FOLDER}/named.xml")).exists() && !relay.path("escape.xml").exists());
    pack("bomb.xml", &" ".repeat(20 << 20));
    assert!(run("schemas import in.zip").await.2.contains("larger than the limit of 8 MiB; nothing was imported"));

    let mut one = zip::ZipArchive::new(std::fs::File::open(relay.path("in.zip")).unwrap()).unwrap();
    let mut many = zip::ZipWriter::new(std::fs::File::create(relay.path("many.zip")).unwrap());
    (0..20).for_each(|n| many.raw_copy_file_rename(one.by_index(0).unwrap(), format!("{n}.xml")).unwrap());
    many.finish().unwrap();
    assert!(run("schemas import many.zip").await.2.contains("more than the limit of 256 MiB"));
}

#[tokio::test]
async fn a_stream_two_relays_on_keeps_equal_records_of_one_message_and_discards_a_repeat_of_it() {
    let (source, target) =
        (Broker::start(Kind::Nats).await, Broker::with_stream(json!({"subjects": ["records.>"]})).await);
    let between = Broker::start(Kind::Nats).await;
    let mut typing = Instance::start(schema("w", "a:integer")).await.relay(&source, &between, json!({}));
    typing.launch().await;
    typing.is_ready().await;
    let relay = Relay::ready(bridge(between.config(), target.config(), always("?records//"))).await;
    let (publisher, mut headers) = (async_nats::connect(source.url()).await.unwrap(), async_nats::HeaderMap::new());
    headers.insert("Nats-Msg-Id", "7");
    for _ in 0..2 {
        publisher.publish_with_headers("records.w", headers.clone(), r#"[{"a":"1"},{"a":"1"}]"#.into()).await.unwrap();
    }
    relay.reports("all are confirmed", |service| service["targets"][0]["delivered"] == 4).await;
    let jetstream = async_nats::jetstream::new(async_nats::connect(target.url()).await.unwrap());
    let stream = jetstream.get_stream("FX").await.unwrap();
    assert_eq!(stream.cached_info().state.messages, 2);
    let second = stream.get_raw_message(2).await.unwrap();
    assert_eq!(second.headers.get("Topic-Relay-Record").unwrap().as_str(), "2");
}

#[tokio::test]
async fn only_the_latest_record_of_a_topic_becomes_its_value_when_resent() {
    let (source, target) = (Broker::start(Kind::Nats).await, Broker::start(Kind::Relay).await);
    let mut relay =
        Instance::start(String::new()).await.relay(&source, &target, json!({"useCache": true, "instances": null}));
    put(&relay, "w", &schema("w", "n:integer"));
    relay.launch().await;
    relay.is_ready().await;
    let mut publisher = source.client().await;
    publisher.publish("records/w/overtaken", r#"[{"n":"1.5"},{"n":"2"}]"#).await;
    publisher.publish("records/w/latest", r#"[{"n":"1"},{"n":"2.5"},{"n":"3.5"}]"#).await;
    relay.reports("three are set aside", |service| service["setAside"] == 3).await;
    let resend = async || {
        relay.ask(&["set-aside", "resend", "s"]).await;
        relay.services().await.remove(0)
    };
    assert_eq!(relay.ask(&["set-aside", "resend", "s"]).await, "sending 3 message(s) again\n");
    relay.reports("they have failed again", |service| service["setAside"] == 3).await;
    put(&relay, "w", &schema("w", "n:decimal"));
    let is_done = |service: &Value| service["targets"][0]["delivered"] == 5;
    until("the new schema has taken them", resend, is_done).await;
    for (name, value) in [("overtaken", r#"{"n":2}"#), ("latest", r#"{"n":3.5}"#)] {
        assert_eq!(crate::values::current(&target, &format!("records/w/{name}")).await.as_deref(), Some(value));
    }
}

#[tokio::test]
async fn a_resent_record_that_waits_for_its_schema_leaves_a_newer_value() {
    let (source, target) = (Broker::start(Kind::Nats).await, Broker::start(Kind::Relay).await);
    let instance = Instance::start(schema("w", "n:integer")).await;
    let mut relay = instance.relay(&source, &target, json!({}));
    relay.launch().await;
    relay.is_ready().await;
    let mut client = target.subscriber("records/w").await;
    source.client().await.publish("records/w", r#"[{"n":"1.5"},{"n":"2"}]"#).await;
    client.gets(&[r#"records/w={"n":2}"#]).await;
    relay.stop().await;
    instance.reply.lock().1 = schema("w", "n:decimal");
    relay.launch().await;
    relay.is_ready().await;
    relay.ask(&["set-aside", "resend", "s"]).await;
    client.gets(&[r#"records/w={"n":1.5}"#]).await;
    assert_eq!(crate::values::current(&target, "records/w").await.as_deref(), Some(r#"{"n":2}"#));
}
