//! `explain`: one topic through every service, offline.

use std::path::PathBuf;

use serde::Serialize;

use super::{Outcome, load, printable};
use crate::config::{ServicePlan, TargetPlan};
use crate::connector::Endpoint;
use crate::topic::{Filter, Pattern, Selector, path};

#[derive(clap::Args)]
pub(super) struct Options {
    /// Files, or folders of *.json
    #[arg(default_value = "services.json", value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// A path. As a subscription on the target it may also be a selector
    #[arg(long)]
    topic: String,
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Answer<'a> {
    service: &'a str,
    target: &'a str,
    /// The target path, if the topic is replicated.
    lands: Option<String>,
    /// The source subscriptions that a subscription to it would open.
    opens: Vec<String>,
    as_source_topic: String,
    as_subscription: String,
}

pub(super) fn run(options: &Options) -> Outcome {
    let (plan, topic) = (load(&options.paths)?, options.topic.as_str());
    path::check(topic)?;
    let asked = topic
        .parse::<Selector>()
        .map_or_else(|_| vec![Filter::exact(topic).into()], |selector| selector.patterns().to_vec());
    let pairs = plan.services.iter().flat_map(|service| service.targets.iter().map(move |target| (service, target)));
    let answers: Vec<Answer> = pairs.map(|(service, target)| answer(service, target, topic, &asked)).collect();
    if options.json {
        say!("{:#}", serde_json::json!({"topic": topic, "services": answers}));
        return Ok(());
    }
    for Answer { service, target, as_source_topic, as_subscription, .. } in answers {
        say!("{service}{}", if target == "default" { String::new() } else { format!(" -> {target}") });
        say!("  from the source  {}\n  a subscription   {}", printable(&as_source_topic), printable(&as_subscription));
    }
    Ok(())
}

/// A path, with the server's own name for it where that differs.
fn named(path: &str, server: &Endpoint) -> Result<String, String> {
    match server.naming().to_name(path) {
        None => Err(format!("`{path}` is not a name that {server} can take")),
        Some(name) if name == path => Ok(format!("`{path}` on {server}")),
        Some(name) => Ok(format!("`{path}`, which is `{name}` on {server}")),
    }
}

fn answer<'a>(service: &'a ServicePlan, target: &'a TargetPlan, topic: &str, asked: &[Pattern]) -> Answer<'a> {
    let in_scope = service.reads_everything()
        || service.scope(target).iter().any(|all| all.matches(topic) && Pattern::from(all.clone()).may_cross(topic));
    let landing = || {
        if !in_scope || service.selector.as_ref().is_some_and(|selector| !selector.matches(topic)) {
            return Err(format!("`{topic}` is not read by this service"));
        }
        let landing = target
            .mapping
            .apply(topic)
            .ok_or_else(|| format!("is dropped: `{}` starts past its end", target.mapping))?;
        named(&landing, &target.endpoint)
            .map(|text| (landing, format!("lands at {text}")))
            .map_err(|cause| format!("is dropped: {cause}"))
    };
    let (lands, as_source_topic) = landing().map_or_else(|text| (None, text), |(path, text)| (Some(path), text));
    let wants: Vec<_> = target
        .on_demand
        .iter()
        .flat_map(|rules| asked.iter().flat_map(|pattern| rules.wants(pattern)))
        .map(|want| want.source)
        .collect();
    let describe = |pattern: &Pattern| {
        pattern.as_path().map_or(Ok(format!("`{pattern}` on {}", service.source)), |path| named(path, &service.source))
    };
    let as_subscription = match &target.on_demand {
        None => "opens nothing, since the service streams from the start".into(),
        Some(rules) if wants.is_empty() => {
            format!("opens nothing: it asks for nothing in `{}/` that the source can give", rules.trigger.prefix())
        }
        Some(_) => wants
            .iter()
            .map(|want| describe(want).map_or_else(|cause| cause, |text| format!("opens {text}")))
            .collect::<Vec<_>>()
            .join(", and "),
    };
    Answer {
        service: &service.name,
        target: &target.name,
        lands,
        opens: wants.iter().map(ToString::to_string).collect(),
        as_source_topic,
        as_subscription,
    }
}
