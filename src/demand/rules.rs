//! What one subscription on the target opens at the source.

use std::time::Duration;

use serde::Deserialize;

use crate::topic::{Filter, Inverse, Mapping, Pattern, Selector, path};

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum WhenUnknown {
    #[default]
    Stream,
    Wait,
}

#[derive(Clone, Debug, PartialEq)]
pub struct OnDemand {
    pub trigger: Filter,
    pub opens: Opens,
    pub release_delay: Duration,
    pub when_unknown: WhenUnknown,
    pub max_subscriptions: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Opens {
    /// Any demand opens the whole selector. With `only_asked`, as in a fanout, what lands in the trigger branch is
    /// still delivered only where it was asked for.
    Selector { selector: Selector, only_asked: bool, inverse: Option<Inverse> },
    /// Demand goes backwards through the mapping.
    Backwards(Inverse),
    /// The demanded path itself, if it lies in the source branch.
    SamePath { source_branch: Filter },
}

/// A pattern to open at the source.
#[derive(Clone, Debug, PartialEq)]
pub struct Want {
    pub source: Pattern,
    /// The subscriber's own expression, where `source` had to be wider than it.
    pub check: Option<Pattern>,
}

impl Opens {
    pub fn without_selector(mapping: &Mapping, trigger: &Filter, source_branch: Filter) -> Self {
        let inverse = mapping.inverse(&source_branch).filter(|_| !mapping.is_identity());
        // A mapping that lands outside the trigger branch would run backwards to nothing at all.
        inverse
            .filter(|inverse| !inverse.apply(trigger).is_empty())
            .map_or(Self::SamePath { source_branch }, Self::Backwards)
    }
}

impl OnDemand {
    /// The part of a subscription that lies in the trigger branch, if that makes it demand.
    pub fn cut(&self, asked: &Pattern) -> Option<Filter> {
        let names_system = path::is_system(asked.cover().prefix());
        asked.cut_to(&self.trigger).filter(|_| !names_system || path::is_system(self.trigger.prefix()))
    }

    pub fn wants(&self, asked: &Pattern) -> Vec<Want> {
        let Some(cut) = self.cut(asked) else { return Vec::new() };
        let sources = match &self.opens {
            Opens::Selector { selector, .. } => {
                return selector.patterns().iter().map(|source| Want { source: source.clone(), check: None }).collect();
            }
            Opens::Backwards(inverse) => inverse.apply(&cut),
            Opens::SamePath { source_branch } => match cut.intersect(source_branch) {
                Some(whole) if whole == *asked.cover() && asked.redis_start().is_none() => {
                    return vec![Want { source: asked.clone(), check: None }];
                }
                part => part.into_iter().collect(),
            },
        };
        // A subscriber cannot reach a server's own topics unless the configuration spells them out.
        let spelled =
            |source: &Filter| self.whole_branch().iter().any(|all| path::is_system(all.prefix()) && all.covers(source));
        let allowed = sources.into_iter().filter(|source| !path::is_system(source.prefix()) || spelled(source));
        allowed.map(|source| Want { source: source.into(), check: asked.has_regex().then(|| asked.clone()) }).collect()
    }

    /// Everything that demand could ever open.
    pub fn whole_branch(&self) -> Vec<Filter> {
        match &self.opens {
            Opens::Selector { selector, .. } => selector.patterns().iter().map(|p| p.cover().clone()).collect(),
            Opens::Backwards(inverse) => inverse.apply(&self.trigger),
            Opens::SamePath { source_branch } => self.trigger.intersect(source_branch).into_iter().collect(),
        }
    }
}
