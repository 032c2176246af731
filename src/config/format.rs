//! The files' format. These types give the JSON Schema, which both editors and `shape` check against.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::delivery::WhenFull;
use crate::demand::WhenUnknown;
use crate::server::Persistence;
use crate::topic::TopicType;

/// Declares objects whose keys are camelCase and closed.
macro_rules! objects {
    ($($(#[$meta:meta])* struct $name:ident { $($(#[$field_meta:meta])* $field:ident: $type:ty,)* })*) => {$(
        #[derive(Clone, Default, PartialEq, Deserialize, JsonSchema)]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        $(#[$meta])*
        pub(super) struct $name { $($(#[$field_meta])* pub $field: $type,)* }
    )*};
}

/// Declares enumerations that are written in capitals.
macro_rules! choices {
    ($(enum $name:ident { $first:ident $(, $others:ident)* })*) => {$(
        #[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
        #[serde(rename_all = "SCREAMING_SNAKE_CASE")]
        pub(super) enum $name { #[default] $first $(, $others)* }
    )*};
}

choices! {
    enum ServiceType { StreamFromRemote, StreamToRemote, LocalToLocal }
    enum SharedConfigType { DiffusionServer }
    enum State { Active, Paused }
    enum Mode { Dynamic, Static }
    enum UpdateMode { SimpleSync, Streaming, Simple }
    enum SchemaQuery { PspSchema, Schema }
}

/// The longest time that any key takes: about a year.
const MAX_MS: u64 = 32_000_000_000;

objects! {
    /// A whole configuration, or a part of one.
    struct Whole {
        /// Where editors find this schema.
        #[serde(rename = "$schema")]
        editor_schema: Option<String>,
        /// Names this relay in loop marks. Relays of one cluster share it.
        id: Option<String>,
        description: Option<String>,
        #[serde(rename = "framework-version")]
        framework_version: Option<Value>,
        #[serde(rename = "application-version")]
        application_version: Option<Value>,
        /// The local server.
        diffusion: Option<Server>,
        global: Option<Global>,
        shared_configs: Option<Vec<SharedConfig>>,
        services: Option<Vec<Service>>,
    }

    struct Global {
        framework: Option<GlobalFramework>,
        application: Option<GlobalApplication>,
    }

    struct GlobalFramework {
        /// Worker threads. By default one a service, up to the number of cores.
        #[schemars(range(min = 1, max = 1024))]
        thread_pool_size: Option<usize>,
        /// `STATIC` forbids reloading, pausing and resuming.
        mode: Option<Mode>,
        /// Has no effect.
        metrics: Option<Value>,
    }

    struct GlobalApplication {
        /// Holds the spool, set-aside messages and FULL topics. Made when first needed.
        data_directory: Option<String>,
        admin: Option<Admin>,
        cluster: Option<Cluster>,
    }

    struct Admin {
        /// HOST:PORT of the status page, the API and the metrics.
        listen: Option<String>,
        /// Required unless `listen` is on loopback.
        token: Option<String>,
        token_file: Option<String>,
    }

    /// Shares the services among the relays that have the same `id`.
    struct Cluster {
        /// A NATS server with JetStream, or a list of them.
        url: Urls,
        #[schemars(range(min = 500, max = 600_000))]
        lease_ms: Option<u64>,
        /// Acknowledge messages that are only in this relay's spool. They are lost if the relay never comes back.
        acknowledge_from_disk: Option<bool>,
        principal: Option<String>,
        password: Option<String>,
        password_file: Option<String>,
        token: Option<String>,
        credentials_file: Option<String>,
        inbox_prefix: Option<String>,
        tls: Option<Tls>,
    }

    struct Server {
        /// The scheme picks the kind of server. A list is tried in turn.
        url: Option<Urls>,
        /// HOST:PORT on which to host the embedded server, instead of `url`.
        listen: Option<String>,
        principal: Option<String>,
        password: Option<String>,
        password_file: Option<String>,
        /// NATS only.
        token: Option<String>,
        /// NATS only: a `.creds` file.
        credentials_file: Option<String>,
        /// NATS only: what the subjects of replies start with, in place of `_INBOX`.
        inbox_prefix: Option<String>,
        /// The longest pause between attempts to connect.
        #[schemars(range(min = 1, max = MAX_MS))]
        reconnect_interval_ms: Option<u64>,
        /// A silent link is found dead within two of these.
        #[schemars(range(min = 50, max = 3_600_000))]
        heartbeat_ms: Option<u64>,
        /// In bytes.
        #[schemars(range(min = 256, max = 2_147_483_647))]
        maximum_message_size: Option<usize>,
        /// How many messages may wait in memory for this server, or for a client of the embedded one.
        #[schemars(range(min = 1))]
        maximum_queue_size: Option<usize>,
        /// How long the server keeps a service's session, queue or consumer while the relay is away.
        #[schemars(range(min = 1000, max = MAX_MS))]
        session_expiry_ms: Option<u64>,
        tls: Option<Tls>,
        demand: Option<DemandSignal>,
        /// RabbitMQ only: the topic exchange.
        exchange: Option<String>,
        /// Redis only: the character between the levels of a channel's name.
        separator: Option<String>,
        /// With `listen`: who may log in.
        users: Option<Vec<User>>,
        /// With `listen`: clients that do not log in may read and write everything.
        allow_anonymous: Option<bool>,
        /// With `listen`: the origins of the pages that may connect.
        allowed_origins: Option<Vec<String>>,
        /// Has no effect.
        input_buffer_size: Option<Value>,
        /// Has no effect.
        output_buffer_size: Option<Value>,
        /// Has no effect.
        properties: Option<Value>,
    }

    /// PEM files, read again at each connect.
    struct Tls {
        ca_file: Option<String>,
        cert_file: Option<String>,
        key_file: Option<String>,
    }

    struct DemandSignal {
        /// NATS only: the server's leaf node port, which pushes demand.
        leaf_url: Option<Urls>,
        /// RabbitMQ only: the management API.
        management_url: Option<Urls>,
        #[schemars(range(min = 1, max = 3_600_000))]
        poll_interval_ms: Option<u64>,
        /// Take demand from leases alone, and do not watch the server.
        leases_only: Option<bool>,
    }

    struct User {
        principal: String,
        password: Option<String>,
        password_file: Option<String>,
        /// Branches. "/" is the whole tree.
        read: Option<Vec<String>>,
        write: Option<Vec<String>>,
    }

    /// A remote server.
    struct SharedConfig {
        #[serde(rename = "$schema")]
        editor_schema: Option<String>,
        shared_config_name: String,
        shared_config_type: Option<SharedConfigType>,
        description: Option<String>,
        config: SharedBody,
    }

    struct SharedBody {
        application: SharedApplication,
    }

    struct SharedApplication {
        diffusion: Server,
    }

    struct Service {
        #[serde(rename = "$schema")]
        editor_schema: Option<String>,
        service_name: String,
        service_type: ServiceType,
        description: Option<String>,
        config: ServiceBody,
    }

    struct ServiceBody {
        /// The remote server.
        shared_config_name: Option<String>,
        state: Option<State>,
        framework: Option<Framework>,
        application: Option<Application>,
    }

    struct Framework {
        /// For STREAM_TO_REMOTE.
        diffusion_topic_selector: Option<String>,
        payload_converters: Option<Vec<PayloadConverter>>,
        topic_properties: Option<TopicProperties>,
        publication_retries: Option<u32>,
        #[schemars(range(max = MAX_MS))]
        retry_interval_ms: Option<u64>,
        /// Has no effect.
        update_timeout_ms: Option<Value>,
        /// For LOCAL_TO_LOCAL: the reading side.
        sink: Option<FrameworkSink>,
        /// For LOCAL_TO_LOCAL: the publishing side.
        source: Option<FrameworkSource>,
    }

    struct FrameworkSink {
        diffusion_topic_selector: Option<String>,
        payload_converters: Option<Vec<PayloadConverter>>,
    }

    struct FrameworkSource {
        payload_converters: Option<Vec<PayloadConverter>>,
        topic_properties: Option<TopicProperties>,
        publication_retries: Option<u32>,
        #[schemars(range(max = MAX_MS))]
        retry_interval_ms: Option<u64>,
        /// Has no effect.
        update_timeout_ms: Option<Value>,
    }

    struct PayloadConverter {
        name: String,
        parameters: Option<ConverterParameters>,
    }

    struct ConverterParameters {
        /// For `$CSV_to_JSON`: one character.
        separator: Option<String>,
        /// For `$CSV_to_JSON`: the names of the columns, for messages that have no header row.
        columns: Option<Vec<String>>,
    }

    struct TopicProperties {
        topic_type: Option<TopicType>,
        persistence_policy: Option<Persistence>,
        dont_retain_value: Option<bool>,
        /// Another spelling of `dontRetainValue`.
        do_not_retain_value: Option<bool>,
        time_series: Option<bool>,
        /// `limit N`, `last N` with MS, S or H, or both.
        time_series_retained_range: Option<String>,
        /// Has no effect.
        publish_values_only: Option<Value>,
    }

    struct Application {
        /// For STREAM_FROM_REMOTE.
        diffusion_topic_selector: Option<String>,
        /// Text with `<path(start)>` or `<path(start,count)>`.
        topic_mapping_function: Option<String>,
        replicate_topic_type: Option<bool>,
        on_demand_publication: Option<OnDemandPublication>,
        update_mode: Option<UpdateMode>,
        publication_retries: Option<u32>,
        #[schemars(range(max = MAX_MS))]
        retry_interval_ms: Option<u64>,
        /// Has no effect.
        update_timeout_ms: Option<Value>,
        /// Many targets in place of the service's one.
        fanout: Option<Vec<Member>>,
        /// A RabbitMQ queue to read, in place of a selector.
        source_queue: Option<String>,
        /// A NATS JetStream stream to read.
        source_stream: Option<String>,
        max_memory_bytes: Option<usize>,
        max_disk_bytes: Option<u64>,
        when_full: Option<WhenFull>,
        schema: Option<TableSchemas>,
    }

    /// Subscribe at the source only while the target has subscribers.
    struct OnDemandPublication {
        /// Subscriptions at or under this path on the target are demand.
        trigger_topic_branch: String,
        /// Supplies leading levels that the mapping drops. Nothing outside it is opened.
        source_topic_branch: Option<String>,
        #[schemars(range(max = MAX_MS))]
        release_delay_ms: Option<u64>,
        when_unknown: Option<WhenUnknown>,
        #[schemars(range(min = 1))]
        max_subscriptions: Option<usize>,
    }

    /// One target of a fanout. What it leaves out, it takes from the service.
    struct Member {
        name: String,
        shared_config_name: Option<String>,
        /// A durable RabbitMQ queue to write to.
        queue: Option<String>,
        topic_mapping_function: Option<String>,
        trigger_topic_branch: Option<String>,
        update_mode: Option<UpdateMode>,
        publication_retries: Option<u32>,
        #[schemars(range(max = MAX_MS))]
        retry_interval_ms: Option<u64>,
        max_memory_bytes: Option<usize>,
        max_disk_bytes: Option<u64>,
        when_full: Option<WhenFull>,
    }

    /// Types ServiceNow records by their table's schema.
    struct TableSchemas {
        /// A mapping function over the source path.
        instance: String,
        /// A mapping function over the source path.
        table: String,
        directory: Option<String>,
        /// Use only the files in `directory`, and make no request.
        use_cache: Option<bool>,
        query: Option<SchemaQuery>,
        instances: Option<BTreeMap<String, Instance>>,
        /// Disk space for one table's records while they wait for its schema.
        #[schemars(range(min = 1))]
        max_held_bytes: Option<u64>,
    }

    struct Instance {
        url: String,
        user: String,
        password: Option<String>,
        password_file: Option<String>,
        query: Option<SchemaQuery>,
        tls: Option<Tls>,
    }
}

#[derive(Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(untagged)]
pub(super) enum Urls {
    One(String),
    Many(Vec<String>),
}

impl Default for Urls {
    fn default() -> Self {
        Self::Many(Vec::new())
    }
}

impl Urls {
    pub fn list(&self) -> &[String] {
        match self {
            Self::One(url) => std::slice::from_ref(url),
            Self::Many(urls) => urls,
        }
    }
}

/// The JSON Schema of a configuration file.
pub fn json_schema() -> Value {
    let mut generator = schemars::generate::SchemaSettings::draft2020_12().into_generator();
    let part = serde_json::json!({"anyOf": [
        generator.subschema_for::<Whole>(),
        generator.subschema_for::<Service>(),
        generator.subschema_for::<SharedConfig>(),
    ]});
    serde_json::json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "topic-relay configuration",
        "anyOf": [part, {"type": "array", "items": part}],
        "$defs": generator.take_definitions(true),
    })
}
