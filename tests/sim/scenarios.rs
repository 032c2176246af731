//! Single stories that a random storm would take long to tell.

use topic_relay::delivery::WhenFull;
use topic_relay::engine::Keeping;
use topic_relay::topic::{Action, Filter, Meta};

use crate::history::Flaw;
use crate::setup::{Setup, SourceKind};
use crate::world::World;

/// The first `count` worlds whose setup passes `test`, each at rest with a subscriber to everything.
fn worlds(count: usize, test: fn(&Setup) -> bool) -> impl Iterator<Item = World> {
    let fitting = (0..).map(|seed| World::new(seed, false)).filter(move |world| test(&world.setup));
    fitting.take(count).map(|mut world| {
        world.subscribe(0, Filter::branch("copy"));
        world.calm().unwrap();
        world
    })
}

#[test]
fn a_crash_loses_no_message_on_its_way_from_the_spool_to_the_set_aside() {
    let is_durable =
        |setup: &Setup| setup.source.kind == SourceKind::Mqtt && !setup.source.is_qos_0 && !setup.targets[0].sheds();
    for (mut world, moment) in worlds(200, is_durable).zip(1..) {
        world.cut_target(0);
        world.targets[0].down_until = world.now() + 10_000;
        for _ in 0..20 {
            let payload = Flaw::Forbidden.payload(world.history.next_id());
            world.send_to_source("from/0/0", Action::Event, payload, Meta::default());
        }
        world.run_for(9999);
        assert!(world.history.published.iter().all(|published| published.is_acknowledged));
        world.run_for(moment % 5 * world.setup.disk_latency + moment % 7);
        world.relay.as_mut().unwrap().fuse = Some(1);
        world.run_for(3000);
        world.calm().unwrap();
    }
}

#[test]
fn events_cost_nothing_past_the_route_cache() {
    let is_plain = |setup: &Setup| {
        let target = &setup.targets[0];
        let keeps_nothing = target.keeping == Keeping::Retained && !target.keeps_last_event;
        setup.source.kind == SourceKind::Bus && target.is_on_demand && keeps_nothing
    };
    for mut world in worlds(3, is_plain) {
        for n in 0..1000 {
            world.send_to_source(&format!("from/0/order{n}"), Action::Event, "1".into(), Meta::default());
            world.run_for(20);
        }
        world.calm().unwrap();
        let engine = &world.relay.as_ref().unwrap().engine;
        assert_eq!((engine.messages_in, engine.value_bytes(), engine.targets()[0].mirror_bytes()), (1000, 0, 0));
        assert!(engine.routes().count() <= world.setup.bounds.routes);
    }
}

#[test]
fn a_small_backlog_that_skips_remembers_few_names() {
    let is_small = |setup: &Setup| {
        let limits = &setup.targets[0].limits;
        let drops = limits.when_full == WhenFull::DropOldest && limits.disk_bytes == 0 && limits.memory_messages < 10;
        setup.source.kind == SourceKind::Bus && limits.skip_to_newest && drops
    };
    for mut world in worlds(1, is_small) {
        world.cut_target(0);
        world.targets[0].down_until = u64::MAX;
        for n in 0..5000 {
            world.send_to_source(&format!("from/0/order{n}"), Action::Event, "1".into(), Meta::default());
            world.run_for(1);
        }
        let backlog = world.relay.as_ref().unwrap().engine.targets()[0].backlog();
        assert!(backlog.counters.received > 4000 && backlog.skippable_topics() < 1100);
    }
}

fn is_plain_mqtt(setup: &Setup) -> bool {
    setup.source.kind == SourceKind::Mqtt
        && !setup.source.is_qos_0
        && setup.targets.iter().all(|target| !target.sheds())
}

#[test]
fn what_a_full_socket_has_dropped_comes_in_order_with_nothing_behind_it() {
    for mut world in worlds(40, |setup| is_plain_mqtt(setup) && setup.source.window > 200) {
        world.source.stall(world.now() + 500);
        for _ in 0..200 {
            world.send_to_source("from/0/0", Action::Event, "1".into(), Meta::default());
        }
        world.calm().unwrap();
        let expected: Vec<_> = (1..=200).collect();
        assert_eq!((world.source.in_flight(), world.targets[0].ledger.delivered("copy/0/0")), (0, &expected[..]));
        assert_eq!(world.relay.as_ref().unwrap().engine.losses.messages, 0);
    }
}

#[test]
fn a_full_target_takes_the_waiting_messages_in_order_and_none_is_set_aside() {
    for mut world in worlds(20, is_plain_mqtt) {
        for round in 0..40 {
            world.targets[0].busy_until = world.now() + if round % 2 == 0 { 3000 } else { 40 };
            world.send_to_source("from/0/0", Action::Event, "1".into(), Meta::default());
            world.run_for(if round % 4 == 0 { 1500 } else { 30 });
        }
        world.calm().unwrap();
        assert_eq!(world.targets[0].ledger.delivered("copy/0/0"), Vec::from_iter(1..=40));
    }
}

#[test]
fn a_new_life_releases_silent_topics_and_notices_a_lost_session() {
    let is_on_demand = |setup: &Setup| is_plain_mqtt(setup) && setup.targets.iter().all(|target| target.is_on_demand);
    for (mut world, loses_session) in worlds(40, is_on_demand).zip([false, true].into_iter().cycle()) {
        world.demand[0] = ["copy/0/stays", "copy/0/leaves"].map(Filter::exact).into();
        world.wake_watcher(0);
        world.calm().unwrap();
        world.relay.as_mut().unwrap().fuse = Some(1);
        world.demand[0].pop();
        world.run_for(0);
        if loses_session {
            world.source.forget_session();
        }
        world.calm().unwrap();
        assert_eq!(world.source.subscriptions(), [&Filter::exact("from/0/stays")]);
        assert_eq!(world.relay.as_ref().unwrap().engine.losses.gaps, u64::from(loses_session));
    }
}
