//! What a service says about itself. These types are the admin API's JSON.

use serde::{Deserialize, Serialize};

use crate::config::{ServicePlan, Shortfalls};
use crate::delivery::{AsideEntry, Counters};
use crate::engine::FIRST_VALUE_BUCKETS;
use crate::topic::Pattern;

/// How many patterns a report lists.
pub(super) const SAMPLE: usize = 100;

pub(super) fn sample<'a>(patterns: impl Iterator<Item = &'a Pattern>) -> Vec<String> {
    let mut texts: Vec<_> = patterns.take(SAMPLE).map(ToString::to_string).collect();
    texts.sort();
    texts
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Ready, and nothing is wanted.
    Idle,
    Streaming,
    /// Delivering, but not everything.
    Degraded,
    /// It cannot deliver to some target.
    #[default]
    Down,
    Paused,
    /// Another relay of the cluster runs it.
    Standby,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceReport {
    pub name: String,
    pub description: String,
    pub state: State,
    /// Why it is down or degraded.
    pub reasons: Vec<String>,
    pub last_error: Option<String>,
    pub source: String,
    pub source_connected: bool,
    pub source_reconnects: u64,
    /// Messages that the source is known to have dropped.
    pub source_lost: u64,
    /// The times that it dropped messages or lost the session, whether or not they could be counted or had again.
    pub source_gaps: u64,
    pub messages_in: u64,
    pub bytes_in: u64,
    pub subscription_count: usize,
    /// Some of the source subscriptions.
    pub subscriptions: Vec<String>,
    /// Records that wait for a schema.
    pub held: usize,
    /// `INSTANCE/TABLE.FIELD` for each field that its schema lacks.
    pub drift: Vec<String>,
    pub set_aside: usize,
    pub targets: Vec<TargetReport>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TargetReport {
    pub name: String,
    /// It is one of a fanout.
    pub is_member: bool,
    pub server: String,
    /// What delivery promises on the present connections.
    pub guarantee: String,
    /// Those grant less than their kinds of server can.
    pub is_weakened: bool,
    pub connected: bool,
    pub reconnects: u64,
    /// Why it takes nothing at the moment, though connected, or why the source waits for it.
    pub blocked: Option<String>,
    #[serde(flatten)]
    pub counters: Counters,
    pub pending: usize,
    pub memory_bytes: usize,
    pub disk_bytes: u64,
    pub oldest_pending_ms: u64,
    /// The branch in which subscriptions are demand. `None` if the service streams from the start.
    pub trigger: Option<String>,
    pub wanted_count: usize,
    /// Some of the patterns that subscribers hold.
    pub wanted: Vec<String>,
    /// Why there may be subscribers that the relay cannot name.
    pub demand_unknown: Option<String>,
    /// Counts for each of [`FIRST_VALUE_BUCKETS`] and beyond.
    pub first_value_counts: [u64; FIRST_VALUE_BUCKETS.len() + 1],
    pub first_value_seconds: f64,
}

impl ServiceReport {
    /// All that can be said of a service that is not running.
    pub(super) fn outline(plan: &ServicePlan) -> Self {
        let targets = plan.targets.iter().map(|target| TargetReport {
            name: target.name.clone(),
            is_member: target.is_member,
            server: target.label(),
            guarantee: plan.guarantee(target, Shortfalls::default()),
            trigger: target.on_demand.as_ref().map(|rules| format!("{}/", rules.trigger.prefix())),
            ..TargetReport::default()
        });
        Self {
            name: plan.name.clone(),
            description: plan.description.clone(),
            source: plan.source_label(),
            targets: targets.collect(),
            ..Self::default()
        }
    }
}

/// The chain from a topic's source to one target, as far as its first broken link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub service: String,
    pub target: String,
    pub steps: Vec<Finding>,
    /// The same for chains that end at one topic of one server.
    #[serde(skip)]
    pub destination: String,
}

impl Explanation {
    /// The first broken link on the way to some destination. Of the chains to one, only that which gets furthest counts.
    pub fn first_broken(chains: &[Self]) -> Option<&str> {
        let reach = |chain: &Self| chain.steps.iter().position(|step| !step.ok).unwrap_or(usize::MAX);
        let mut furthest = foldhash::HashMap::<&str, usize>::default();
        for chain in chains {
            furthest
                .entry(&chain.destination)
                .and_modify(|most| *most = reach(chain).max(*most))
                .or_insert(reach(chain));
        }
        let broken = chains.iter().filter(|chain| reach(chain) == furthest[&*chain.destination]);
        broken.flat_map(|chain| chain.steps.get(reach(chain))).map(|step| step.text.as_str()).next()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub ok: bool,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AsideAction {
    List,
    Resend,
    Discard,
}

/// The messages that an action applied to. `target` is `None` for those that failed before the fanout.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AsideOutcome {
    pub service: String,
    pub target: Option<String>,
    #[serde(flatten)]
    pub entry: AsideEntry,
}

impl AsideOutcome {
    /// Naming neither chooses all. An `id` counts only with the `target` that it was listed under.
    pub(super) fn is_chosen(&self, target: Option<&str>, id: Option<u64>) -> bool {
        (target, id) == (None, None) || (self.target.as_deref() == target && id.is_none_or(|id| id == self.entry.id))
    }
}
