//! The roll: who is in the cluster and what each runs. It is one value, changed only by compare-and-set.
//!
//! Clocks are never compared. A relay is struck off when its beat has not moved for a whole lease on the observer's
//! own clock, by which time its own tenure has lapsed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::service::Standing;

type Names = BTreeSet<String>;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Roll {
    format: u32,
    relays: BTreeMap<String, Seat>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Seat {
    beat: u64,
    /// The services in its configuration.
    offers: Names,
    holds: Names,
    pinned: Names,
}

pub(super) struct Member {
    name: String,
    lease: Duration,
    /// Each other relay's beat, and when that was first seen.
    seen: BTreeMap<String, (u64, Instant)>,
    /// Held, but being stopped for another relay to take.
    yielding: Names,
}

impl Roll {
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let roll = if bytes.is_empty() {
            Ok(Self { format: FORMAT, ..Self::default() })
        } else {
            serde_json::from_slice(bytes)
        };
        roll.ok()
            .filter(|roll| roll.format == FORMAT)
            .ok_or("the cluster's bucket holds something that this version cannot read".into())
    }

    pub fn holders(&self) -> BTreeMap<String, String> {
        self.relays
            .iter()
            .flat_map(|(relay, seat)| seat.holds.iter().map(move |service| (service.clone(), relay.clone())))
            .collect()
    }
}

impl Member {
    pub fn new(name: String, lease: Duration) -> Self {
        Self { name, lease, seen: BTreeMap::new(), yielding: Names::new() }
    }

    /// Nobody could renew while the store was away, so that time is not held against them.
    pub fn forget_observations(&mut self) {
        self.seen.clear();
    }

    pub fn leave(&self, roll: &mut Roll) {
        roll.relays.remove(&self.name);
    }

    /// Renews this relay's seat, and returns what it may run once the roll is stored.
    pub fn revise(&mut self, roll: &mut Roll, standing: Standing, now: Instant) -> Names {
        let Standing { offers, running, pinned } = standing;
        let mut own = roll.relays.remove(&self.name).unwrap_or_default();
        let since = |name: &String, beat| {
            self.seen.get(name).filter(|(seen, _)| *seen == beat).map_or(now, |(_, since)| *since)
        };
        self.seen =
            roll.relays.iter().map(|(name, seat)| (name.clone(), (seat.beat, since(name, seat.beat)))).collect();
        roll.relays.retain(|name, _| now - self.seen[name].1 < self.lease);
        // A service is given up only once it has stopped here.
        own.holds.retain(|service| {
            running.contains(service) || (offers.contains(service) && !self.yielding.contains(service))
        });
        self.yielding.retain(|service| own.holds.contains(service));
        roll.relays.insert(self.name.clone(), Seat { beat: fastrand::u64(..), offers, holds: own.holds, pinned });

        // Every relay works out the same fair assignment, and carries out its own part of it.
        let mut loads: BTreeMap<&String, usize> =
            roll.relays.iter().map(|(name, seat)| (name, seat.holds.len())).collect();
        let lightest = |loads: &BTreeMap<&String, usize>, service: &String| {
            roll.relays
                .iter()
                .filter(|(_, seat)| seat.offers.contains(service))
                .map(|(name, _)| (loads[name], name))
                .min()
        };
        let (holders, mut claims) = (roll.holders(), Names::new());
        let free: BTreeSet<&String> = roll
            .relays
            .values()
            .flat_map(|seat| &seat.offers)
            .filter(|service| !holders.contains_key(*service))
            .collect();
        for service in free {
            let Some((load, relay)) = lightest(&loads, service) else { continue };
            loads.insert(relay, load + 1);
            claims.extend((*relay == self.name).then(|| service.clone()));
        }
        self.yielding.clear();
        while let Some((service, from, to)) = roll
            .relays
            .iter()
            .filter(|(name, _)| Some(&loads[name]) == loads.values().max())
            .find_map(|(from, seat)| {
                let movable = seat
                    .holds
                    .difference(&seat.pinned)
                    .filter(|service| *from != self.name || !self.yielding.contains(*service));
                movable
                    .filter_map(|service| {
                        Some((service, from, lightest(&loads, service).filter(|(load, _)| load + 2 <= loads[from])?.1))
                    })
                    .next()
            })
        {
            loads.entry(from).and_modify(|load| *load -= 1);
            loads.entry(to).and_modify(|load| *load += 1);
            self.yielding.extend((*from == self.name).then(|| service.clone()));
        }
        let own = roll.relays.entry(self.name.clone()).or_default();
        own.holds.extend(claims);
        own.holds.difference(&self.yielding).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEASE: Duration = Duration::from_secs(3);

    /// Lets the members take turns for a while, and checks after each that no service runs twice.
    fn settle(roll: &mut Roll, members: &mut [(Member, Names)], now: &mut Instant) -> Vec<usize> {
        for _ in 0..10 {
            *now += LEASE / 6;
            for i in 0..members.len() {
                let (member, running) = &mut members[i];
                *running = member.revise(
                    roll,
                    Standing {
                        offers: (0..30).map(|n| format!("s{n}")).collect(),
                        running: running.clone(),
                        ..Standing::default()
                    },
                    *now,
                );
                let all: Vec<_> = members.iter().flat_map(|(_, running)| running).collect();
                assert_eq!(all.len(), all.iter().collect::<BTreeSet<_>>().len());
            }
        }
        members.iter().map(|(_, running)| running.len()).collect()
    }

    #[test]
    fn services_spread_as_relays_join_and_move_when_one_dies() {
        let (mut roll, mut now, mut members) = (Roll::default(), Instant::now(), Vec::new());
        for (name, expected) in [("a", &[30][..]), ("b", &[15, 15]), ("c", &[10, 10, 10])] {
            members.push((Member::new(name.into(), LEASE), Names::new()));
            assert_eq!(settle(&mut roll, &mut members, &mut now), expected);
        }
        members.remove(1);
        assert_eq!(settle(&mut roll, &mut members, &mut now), [15, 15]);
    }
}
