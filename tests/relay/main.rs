//! The real binary against real servers, judged by what the source and the subscribers see.

/// Makes one test of an async function for each kind of server, in a module of the function's name.
macro_rules! on_each {
    ($test:ident: $($name:ident),*) => {
        mod $test {$(
            #[tokio::test]
            async fn $name() {
                super::$test(kind!($name)).await;
            }
        )*}
    };
    ($test:ident) => { on_each!($test: ws, mqtt, nats, redis, rabbitmq); };
}

macro_rules! kind {
    (ws) => {
        $crate::support::Kind::Relay
    };
    (mqtt) => {
        $crate::support::Kind::Mqtt
    };
    (nats) => {
        $crate::support::Kind::Nats
    };
    (redis) => {
        $crate::support::Kind::Redis
    };
    (rabbitmq) => {
        $crate::support::Kind::RabbitMq
    };
}

mod brokers;
mod buckets;
mod chaos;
mod cluster;
mod commands;
mod config;
mod confirmations;
mod copies;
mod delivery;
mod demand;
mod harm;
mod identity;
mod links;
mod losses;
mod messages;
mod operating;
mod page;
mod pairs;
mod parsers;
mod properties;
mod protocol;
mod refusals;
mod replays;
mod schemas;
mod slow_links;
mod storage;
mod support;
mod values;
