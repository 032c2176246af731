//! One relay's rules for the roll and the reserve, free of I/O.
//!
//! Clocks are never compared. A beat gives its writer a tenure a little shorter than a lease, and is stale once another
//! relay has seen it stand for a whole lease. Two rules keep a service from running twice:
//!
//! - A relay is struck off the roll only after its beat there has gone stale and a reserve without it has been stored.
//! - A relay joins the reserve only within the tenure of its last beat in the roll. So it cannot come back between
//!   those two steps without a new beat, which calls the second one off.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::roll::{Names, Roll, Seat};
use crate::service::Standing;

type Beats = BTreeMap<String, u64>;

/// The share of a lease for which a beat lets its writer publish. The rest is margin.
const TENURE: f64 = 0.9;

/// Each other relay's beat in one bucket, and when that was first seen.
#[derive(Default)]
struct Sightings(BTreeMap<String, (u64, Instant)>);

impl Sightings {
    fn observe(&mut self, roll: &Roll, now: Instant) {
        let sighting = |name: &String, beat| self.0.get(name).copied().filter(|(seen, _)| *seen == beat);
        let seats = roll.relays.iter();
        self.0 =
            seats.map(|(name, seat)| (name.clone(), sighting(name, seat.beat).unwrap_or((seat.beat, now)))).collect();
    }

    fn stale(&self, lease: Duration, now: Instant) -> Beats {
        let stale = self.0.iter().filter(|(_, (_, since))| now - *since >= lease);
        stale.map(|(name, (beat, _))| (name.clone(), *beat)).collect()
    }
}

/// What a change to the reserve brings about, once it is stored.
pub(super) struct ReserveEntry {
    /// When this relay's beat was made, if it has a seat there.
    began: Option<Instant>,
    /// Beats in the roll whose writers have no tenure left from either bucket.
    pub expired: Beats,
}

pub(super) struct Member {
    name: String,
    lease: Duration,
    in_roll: Sightings,
    in_reserve: Sightings,
    expired: Beats,
    roll_renewed: Option<Instant>,
    /// The last beat stored in either bucket.
    renewed: Option<Instant>,
    /// Held, but being stopped for another relay to take.
    yielding: Names,
}

impl Member {
    pub fn new(name: String, lease: Duration) -> Self {
        let (in_roll, in_reserve, expired, yielding) = Default::default();
        Self { name, lease, in_roll, in_reserve, expired, roll_renewed: None, renewed: None, yielding }
    }

    /// Whether it comes first by name, which picks one relay for chores.
    pub fn is_first(&self) -> bool {
        self.in_roll.0.keys().next().is_none_or(|other| self.name < *other)
    }

    /// Whether its own lease has run out. Perhaps nobody could renew, so that time is not held against the others.
    pub fn forget_if_cut_off(&mut self, now: Instant) -> bool {
        let cut_off = self.renewed.take_if(|renewed| now - *renewed > self.lease).is_some();
        if cut_off {
            (self.in_roll, self.in_reserve) = Default::default();
        }
        cut_off
    }

    pub fn leave(&self, roll: &mut Roll) {
        roll.relays.remove(&self.name);
    }

    /// Renews this relay's seat, and returns what it may run once the roll is stored.
    pub fn revise(&mut self, roll: &mut Roll, standing: Standing, now: Instant) -> Names {
        let Standing { offers, running, pinned } = standing;
        let mut holds = roll.relays.remove(&self.name).unwrap_or_default().holds;
        roll.relays.retain(|name, seat| self.expired.get(name) != Some(&seat.beat));
        self.in_roll.observe(roll, now);
        // A service is given up only once it has stopped here.
        holds.retain(|service| {
            running.contains(service) || (offers.contains(service) && !self.yielding.contains(service))
        });
        roll.relays.insert(self.name.clone(), Seat { beat: fastrand::u64(..), offers, holds, pinned });
        let (claims, yielding) = roll.fair_moves(&self.name);
        self.yielding = yielding;
        let own = roll.relays.entry(self.name.clone()).or_default();
        own.holds.extend(claims);
        own.holds.intersection(&own.offers).filter(|service| !self.yielding.contains(*service)).cloned().collect()
    }

    /// The roll that was revised at `began` has been stored. Returns until when that lets this relay publish.
    pub fn roll_stored(&mut self, began: Instant) -> Instant {
        self.roll_renewed = Some(began);
        self.renew(began)
    }

    pub fn revise_reserve(&mut self, reserve: &mut Roll, now: Instant) -> ReserveEntry {
        let may_join = self.roll_renewed.is_some_and(|renewed| now < renewed + self.lease.mul_f64(TENURE));
        let is_seated = reserve.relays.remove(&self.name).is_some() || may_join;
        self.in_reserve.observe(reserve, now);
        let stale = self.in_reserve.stale(self.lease, now);
        reserve.relays.retain(|name, _| !stale.contains_key(name));
        let mut expired = self.in_roll.stale(self.lease, now);
        expired.retain(|name, _| !reserve.relays.contains_key(name));
        if is_seated {
            reserve.relays.insert(self.name.clone(), Seat { beat: fastrand::u64(..), ..Seat::default() });
        }
        ReserveEntry { began: is_seated.then_some(now), expired }
    }

    /// Returns until when the stored entry lets this relay publish, if it does.
    pub fn reserve_stored(&mut self, entry: ReserveEntry) -> Option<Instant> {
        self.expired = entry.expired;
        entry.began.map(|began| self.renew(began))
    }

    fn renew(&mut self, began: Instant) -> Instant {
        self.renewed = self.renewed.max(Some(began));
        began + self.lease.mul_f64(TENURE)
    }
}

#[cfg(test)]
mod tests;
