//! One service definition as a plan: its source, its targets, and what each can honour.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::document::{Findings, Place};
use super::format::{
    Application, Framework, FrameworkSource, Member, PayloadConverter, Service, ServiceType, State, TopicProperties,
    UpdateMode,
};
use super::servers::{require_kind, short_name};
use super::{ServicePlan, TargetPlan, schema_settings, shape};
use crate::connector::{Endpoint, Reading};
use crate::delivery::Limits;
use crate::demand::{OnDemand, Opens};
use crate::payload::{Converter, Typing};
use crate::server::{Persistence, Properties};
use crate::topic::{Filter, Mapping, Selector, path};

/// A server that has errors of its own is `None`.
pub(super) struct Servers {
    pub local: Option<Arc<Endpoint>>,
    pub shared: BTreeMap<String, Option<Arc<Endpoint>>>,
}

struct Reader<'a> {
    servers: &'a Servers,
    findings: &'a mut Findings,
    config: Place,
    application: Application,
    /// The keys about publishing, wherever this type of service keeps them.
    publishing: FrameworkSource,
    publishing_place: Place,
    selector: Option<Selector>,
}

pub(super) fn branch(text: &str) -> Result<Filter, String> {
    let wildcard =
        text.starts_with(['?', '>']) || text.split('/').any(|level| matches!(level, "#" | "+" | "*" | ".*" | ">"));
    if wildcard {
        return Err(format!(
            "`{text:.60}` looks like a selector; write a plain path such as `fx/`, or `/` for the whole tree"
        ));
    }
    if text.trim() != text {
        return Err("this starts or ends with a space; remove it".into());
    }
    path::check(text)
        .map(|()| Filter::branch(text))
        .map_err(|cause| format!("{cause}; write a branch such as `fx/`, or `/` for the whole tree"))
}

fn check_name(name: &str) -> Result<(), &'static str> {
    let valid = (1..=200).contains(&name.len()) && !name.contains(|c: char| c == '/' || c.is_control());
    valid.then_some(()).ok_or("write a name of 1 to 200 bytes without `/` or control characters")
}

pub(super) fn read(
    service: &Service,
    place: &Place,
    servers: &Servers,
    findings: &mut Findings,
) -> Option<ServicePlan> {
    findings.accept(&place.at("serviceName"), check_name(&service.service_name));
    let config = place.at("config");
    let (framework, application) =
        (service.config.framework.clone().unwrap_or_default(), service.config.application.clone().unwrap_or_default());
    let (publishing, publishing_place) = publishing_keys(service.service_type, &framework, &config, findings);
    let mut reader = Reader { servers, findings, config, application, publishing, publishing_place, selector: None };
    let (source, usual_target) = reader.ends(service);
    let selector_given = reader.read_selector(service.service_type, &framework);
    let typing = reader.typing(&framework);
    let reading = source.as_deref().map(|source| reader.reading(source, selector_given));
    let members = reader
        .application
        .fanout
        .clone()
        .unwrap_or_else(|| vec![Member { name: "default".into(), ..Member::default() }]);
    if members.is_empty() {
        reader.error("application.fanout", "a fanout needs at least one member; add one, or remove `fanout`");
    }
    let targets: Vec<_> =
        (0..members.len()).map(|index| reader.target(&members, index, usual_target.as_ref())).collect();
    let mut plan = ServicePlan {
        name: service.service_name.clone(),
        description: service.description.clone().unwrap_or_default(),
        paused: service.config.state == Some(State::Paused),
        source: source?,
        reading: reading?,
        selector: reader.selector.take(),
        schema: None,
        typing,
        targets: targets.into_iter().collect::<Option<_>>()?,
    };
    if let Some(schema) = &reader.application.schema {
        let scope: Vec<Filter> = plan.targets.iter().flat_map(|target| plan.scope(target)).collect();
        plan.schema = Some(Arc::new(schema_settings::read(
            schema,
            &scope,
            &reader.config.at("application.schema"),
            reader.findings,
        )?));
    }
    plan.targets.iter().for_each(|target| reader.check_landing(&plan, target));
    (selector_given == plan.selector.is_some()).then_some(plan)
}

fn publishing_keys(
    kind: ServiceType,
    framework: &Framework,
    config: &Place,
    findings: &mut Findings,
) -> (FrameworkSource, Place) {
    let Framework {
        payload_converters,
        topic_properties,
        publication_retries,
        retry_interval_ms,
        update_timeout_ms,
        sink,
        source,
        ..
    } = framework.clone();
    let direct = FrameworkSource {
        payload_converters,
        topic_properties,
        publication_retries,
        retry_interval_ms,
        update_timeout_ms,
    };
    if kind == ServiceType::LocalToLocal {
        if direct != FrameworkSource::default() {
            findings.error(
                &config.at("framework"),
                "LOCAL_TO_LOCAL keeps its publishing keys under `framework.source`; move them there",
            );
        }
        return (source.unwrap_or_default(), config.at("framework.source"));
    }
    if source.is_some() || sink.is_some_and(|sink| sink.payload_converters.is_some()) {
        findings.error(
            &config.at("framework"),
            "`sink` and `source` are for LOCAL_TO_LOCAL; move their keys up into `framework`",
        );
    }
    (direct, config.at("framework"))
}

impl Reader<'_> {
    fn error(&mut self, keys: &str, message: impl Into<String>) {
        self.findings.error(&self.config.at(keys), message);
    }

    fn shared(&mut self, name: &str, place: &Place) -> Option<Arc<Endpoint>> {
        let found = self.servers.shared.get(name).ok_or_else(|| {
            let hint = shape::nearest(name, self.servers.shared.keys().map(String::as_str));
            let remedy = hint.map_or("add it, or pass the file that defines it too".into(), |hint| {
                format!("the nearest is `{hint}`")
            });
            format!("no shared config is named `{name}`; {remedy}")
        });
        self.findings.accept(&place.at("sharedConfigName"), found)?.clone()
    }

    /// The source, and the target of members that name none.
    fn ends(&mut self, service: &Service) -> (Option<Arc<Endpoint>>, Option<Arc<Endpoint>>) {
        let local = self.servers.local.clone();
        let all_named = self
            .application
            .fanout
            .as_ref()
            .is_some_and(|members| members.iter().all(|member| member.shared_config_name.is_some()));
        let remote = match (service.service_type, &service.config.shared_config_name) {
            (ServiceType::LocalToLocal, Some(_)) => {
                self.error(
                    "sharedConfigName",
                    "LOCAL_TO_LOCAL has no remote server; remove this, or change `serviceType`",
                );
                None
            }
            (_, Some(name)) => self.shared(name, &self.config.clone()),
            (ServiceType::LocalToLocal, None) => None,
            (ServiceType::StreamToRemote, None) if all_named => None,
            (_, None) => {
                self.error("sharedConfigName", "`sharedConfigName` is missing; name the remote server here");
                None
            }
        };
        match service.service_type {
            ServiceType::StreamFromRemote => (remote, local),
            ServiceType::StreamToRemote => (local, remote),
            ServiceType::LocalToLocal => (local.clone(), local),
        }
    }

    /// Returns whether a selector was given, good or bad.
    fn read_selector(&mut self, kind: ServiceType, framework: &Framework) -> bool {
        let homes = [
            (
                ServiceType::StreamFromRemote,
                "application.diffusionTopicSelector",
                self.application.diffusion_topic_selector.clone(),
            ),
            (
                ServiceType::StreamToRemote,
                "framework.diffusionTopicSelector",
                framework.diffusion_topic_selector.clone(),
            ),
            (
                ServiceType::LocalToLocal,
                "framework.sink.diffusionTopicSelector",
                framework.sink.clone().and_then(|sink| sink.diffusion_topic_selector),
            ),
        ];
        let home = homes[kind as usize].1;
        let given = homes.iter().any(|(.., text)| text.is_some());
        for (keys, text) in homes.into_iter().filter_map(|(_, keys, text)| Some((keys, text?))) {
            let place = self.config.at(keys);
            let parsed = if keys == home {
                text.parse()
            } else {
                Err(format!("this type of service keeps its selector at `config.{home}`; move it there"))
            };
            self.selector = self.findings.accept(&place, parsed).or(self.selector.take());
            if text.trim() != text {
                self.findings.warn(
                    &place,
                    "this starts or ends with a space, which is part of the path; remove it unless that is meant",
                );
            } else if !text.starts_with(['>', '?', '*', '#'])
                && text.split(['/', '.']).any(|level| matches!(level, "#" | "+" | "*" | ">"))
            {
                self.findings.error(
                    &place,
                    "this selects one literal path, not a wildcard; write a selector such as `?fx//`, or put `>` first",
                );
            }
        }
        let Application { on_demand_publication, source_queue, source_stream, .. } = &self.application;
        if !given && on_demand_publication.is_none() && source_queue.is_none() && source_stream.is_none() {
            self.error(home, "a selector is missing; add it here, or add `application.onDemandPublication`");
        }
        given
    }

    fn reading(&mut self, source: &Endpoint, has_selector: bool) -> Reading {
        let application = self.application.clone();
        let (key, reading) = match (application.source_queue, application.source_stream) {
            (None, None) => return Reading::Durable,
            (Some(queue), None) => ("sourceQueue", short_name(&queue).map(Reading::Queue)),
            (None, Some(stream))
                if !stream.is_empty()
                    && !stream.contains(|c: char| ".*>/\\".contains(c) || c.is_whitespace() || c.is_control()) =>
            {
                ("sourceStream", Ok(Reading::Stream(stream)))
            }
            (None, Some(_)) => ("sourceStream", Err("write a stream's name, which has no spaces, dots or wildcards")),
            (Some(_), Some(_)) => ("sourceStream", Err("give either `sourceQueue` or `sourceStream`, not both")),
        };
        let place = self.config.at("application").at(key);
        require_kind(source.kind, key, &place, self.findings);
        if application.on_demand_publication.is_some() || (key == "sourceQueue" && has_selector) {
            let other = if has_selector && key == "sourceQueue" { "a selector" } else { "`onDemandPublication`" };
            self.findings.error(
                &place,
                format!("with {other}, unwanted messages would be consumed and lost; remove one of the two"),
            );
        }
        self.findings.accept(&place, reading).unwrap_or_default()
    }

    fn typing(&mut self, framework: &Framework) -> Typing {
        let reading_side = framework.sink.clone().and_then(|sink| sink.payload_converters);
        let mut converters = Vec::new();
        for (list, place) in [
            (reading_side, self.config.at("framework.sink")),
            (self.publishing.payload_converters.clone(), self.publishing_place.clone()),
        ] {
            for (i, written) in list.iter().flatten().enumerate() {
                converters.extend(self.findings.accept(&place.at("payloadConverters").index(i), converter(written)));
            }
        }
        let properties = self.publishing.topic_properties.clone().unwrap_or_default();
        self.findings.without_effect(
            &self.publishing_place,
            &[("updateTimeoutMs", self.publishing.update_timeout_ms.is_some())],
        );
        self.findings.without_effect(
            &self.publishing_place.at("topicProperties"),
            &[("publishValuesOnly", properties.publish_values_only.is_some())],
        );
        self.findings.without_effect(
            &self.config.at("application"),
            &[("updateTimeoutMs", self.application.update_timeout_ms.is_some())],
        );
        let differ = |a: Option<u64>, b: Option<u64>| a.zip(b).is_some_and(|(a, b)| a != b);
        if differ(
            self.application.publication_retries.map(u64::from),
            self.publishing.publication_retries.map(u64::from),
        ) || differ(self.application.retry_interval_ms, self.publishing.retry_interval_ms)
        {
            self.error("application", "the retry settings here differ from those under `framework`; keep one of each");
        }
        Typing {
            converters,
            stated: properties.topic_type,
            force: self.application.replicate_topic_type == Some(false),
        }
    }

    fn target(&mut self, members: &[Member], index: usize, usual: Option<&Arc<Endpoint>>) -> Option<TargetPlan> {
        let (member, application) = (&members[index], self.application.clone());
        let (service_place, place) = (self.config.at("application"), self.config.at("application.fanout").index(index));
        self.findings.accept(&place.at("name"), check_name(&member.name));
        if members[..index].iter().any(|earlier| earlier.name == member.name) {
            self.findings.error(&place.at("name"), "another member has this name; rename one");
        }
        let mapping = match (&member.topic_mapping_function, &application.topic_mapping_function) {
            (Some(text), _) => self.findings.accept(&place.at("topicMappingFunction"), text.parse()),
            (None, Some(text)) => self.findings.accept(&service_place.at("topicMappingFunction"), text.parse()),
            (None, None) => Some(Mapping::default()),
        };
        let endpoint =
            member.shared_config_name.as_ref().map_or_else(|| usual.cloned(), |name| self.shared(name, &place))?;
        if let Some(queue) = &member.queue {
            require_kind(endpoint.kind, "queue", &place.at("queue"), self.findings);
            self.findings.accept(&place.at("queue"), short_name(queue));
        }
        let (properties, retains) = self.properties(&endpoint);
        let mapping = mapping?;
        Some(TargetPlan {
            name: member.name.clone(),
            queue: member.queue.clone(),
            on_demand: self.on_demand(member, &mapping, &place)?,
            limits: Limits {
                memory_bytes: member.max_memory_bytes.or(application.max_memory_bytes).unwrap_or(32 << 20),
                memory_messages: endpoint.max_queue,
                disk_bytes: member.max_disk_bytes.or(application.max_disk_bytes).unwrap_or(1 << 30),
                when_full: member.when_full.or(application.when_full).unwrap_or_default(),
                skip_to_newest: member.update_mode.or(application.update_mode).unwrap_or_default()
                    != UpdateMode::SimpleSync,
            },
            retries: member
                .publication_retries
                .or(application.publication_retries)
                .or(self.publishing.publication_retries)
                .unwrap_or(5),
            retry_interval: Duration::from_millis(
                member
                    .retry_interval_ms
                    .or(application.retry_interval_ms)
                    .or(self.publishing.retry_interval_ms)
                    .unwrap_or(5000),
            ),
            endpoint,
            mapping,
            properties,
            retains,
        })
    }

    /// The outer `None` is an error, and the inner a service that streams from the start.
    fn on_demand(&mut self, member: &Member, mapping: &Mapping, member_place: &Place) -> Option<Option<OnDemand>> {
        let Some(written) = &self.application.on_demand_publication else {
            let stray = member
                .trigger_topic_branch
                .as_ref()
                .map_or(Ok(None), |_| Err("this needs `onDemandPublication` on the service; add that, or remove this"));
            return self.findings.accept(&member_place.at("triggerTopicBranch"), stray);
        };
        let place = self.config.at("application.onDemandPublication");
        let (text, at) = member
            .trigger_topic_branch
            .as_ref()
            .map_or((&written.trigger_topic_branch, &place), |text| (text, member_place));
        let trigger = self.findings.accept(&at.at("triggerTopicBranch"), branch(text));
        let source_branch = self
            .findings
            .accept(&place.at("sourceTopicBranch"), branch(written.source_topic_branch.as_deref().unwrap_or("/")))?;
        let trigger = trigger?;
        let opens = match self.selector.clone() {
            Some(selector) => {
                if !selector.patterns().iter().all(|pattern| source_branch.covers(pattern.cover())) {
                    self.findings.error(
                        &place.at("sourceTopicBranch"),
                        "the selector reaches outside this branch; narrow the selector, or remove this",
                    );
                }
                Opens::Selector {
                    selector,
                    only_asked: self.application.fanout.is_some(),
                    inverse: mapping.inverse(&source_branch),
                }
            }
            None => Opens::without_selector(mapping, &trigger, source_branch),
        };
        let rules = OnDemand {
            trigger,
            opens,
            release_delay: Duration::from_millis(written.release_delay_ms.unwrap_or(5000)),
            when_unknown: written.when_unknown.unwrap_or_default(),
            max_subscriptions: written.max_subscriptions.unwrap_or(100_000),
        };
        if rules.whole_branch().is_empty() {
            self.findings.error(
                &place.at("sourceTopicBranch"),
                "nothing in this branch can land in the trigger branch; check both, and the mapping",
            );
        }
        Some(Some(rules))
    }

    /// The properties of the copies, and whether the target is to keep their values.
    fn properties(&mut self, target: &Endpoint) -> (Properties, bool) {
        let (place, can) = (self.publishing_place.at("topicProperties"), target.kind.capabilities());
        let TopicProperties {
            persistence_policy,
            dont_retain_value,
            do_not_retain_value,
            time_series,
            time_series_retained_range: range,
            ..
        } = self.publishing.topic_properties.clone().unwrap_or_default();
        let mut refuse = |key: &str, message: String| self.findings.error(&place.at(key), message);
        let (dont_retain, is_series) =
            (dont_retain_value.or(do_not_retain_value) == Some(true), time_series == Some(true));
        if dont_retain_value.zip(do_not_retain_value).is_some_and(|(one, other)| one != other) {
            refuse("doNotRetainValue", "this contradicts `dontRetainValue`; remove one".into());
        }
        if is_series && (dont_retain || !can.topic_properties) {
            let why = if dont_retain {
                "a time series retains its events".into()
            } else {
                format!("{} has no time series", can.name)
            };
            refuse("timeSeries", format!("{why}; remove this, or use a topic-relay server that retains values"));
        }
        let honoured = match persistence_policy {
            None | Some(Persistence::Service) => true,
            Some(Persistence::Session) => can.topic_properties || !can.retains,
            Some(Persistence::Server) => can.retains,
            Some(Persistence::Full) => can.topic_properties,
        };
        if !honoured {
            refuse(
                "persistencePolicy",
                format!("{} cannot keep copies in this way; remove this, or use a topic-relay server", can.name),
            );
        }
        let parsed = range.as_deref().map(str::parse).transpose();
        let parsed = self.findings.accept(&place.at("timeSeriesRetainedRange"), parsed).flatten();
        if range.is_some() && !is_series {
            self.findings.warn(&place.at("timeSeriesRetainedRange"), "this has no effect unless `timeSeries` is true");
        }
        let on_demand = self.application.on_demand_publication.is_some();
        let persistence =
            persistence_policy.unwrap_or(if on_demand { Persistence::Service } else { Persistence::Server });
        (
            Properties { persistence, time_series: is_series.then(|| parsed.unwrap_or_default()), yields: on_demand },
            can.retains && !dont_retain,
        )
    }

    /// Warns where values would never arrive, or would land where the subscriber who asked for them cannot see them.
    fn check_landing(&mut self, plan: &ServicePlan, target: &TargetPlan) {
        let (place, mapping, image) =
            (self.config.at("application.topicMappingFunction"), &target.mapping, plan.image(target));
        let unseen = target.on_demand.as_ref().is_some_and(|rules| match rules.opens {
            Opens::Backwards(_) => false,
            Opens::SamePath { .. } => {
                plan.scope(target).iter().any(|source| mapping.image(source).as_ref() != Some(source))
            }
            Opens::Selector { .. } => image.iter().all(|landing| landing.intersect(&rules.trigger).is_none()),
        });
        if image.is_empty() {
            self.findings.warn(
                &place,
                format!(
                    "`{mapping}` starts past the end of every path that this service reads, so all would be dropped"
                ),
            );
        } else if unseen {
            let remedy = "If that is not meant, change the mapping or `triggerTopicBranch`, or add `sourceTopicBranch`";
            self.findings.warn(&place, format!("with `{mapping}`, values land at `{}`, where the subscriber who caused them may not see them. {remedy}", image[0]));
        }
    }
}

fn converter(written: &PayloadConverter) -> Result<Converter, String> {
    let (_, converter) = Converter::NAMES.into_iter().find(|(name, _)| *name == written.name).ok_or_else(|| {
        let nearest = shape::nearest(&written.name, Converter::NAMES.map(|(name, _)| name)).unwrap_or_default();
        format!("`{:.60}` is not a converter; the nearest is `{nearest}`", written.name)
    })?;
    match (
        converter,
        written.parameters.as_ref().and_then(|parameters| parameters.separator.as_ref()).map(String::as_bytes),
    ) {
        (converter, None) => Ok(converter),
        (Converter::CsvToJson { .. }, Some(&[separator])) if !b"\"\r\n".contains(&separator) => {
            Ok(Converter::CsvToJson { separator })
        }
        (Converter::CsvToJson { .. }, _) => {
            Err("write one ASCII character as `separator`, such as \";\" or \"\\t\"".into())
        }
        _ => Err("only `$CSV_to_JSON` takes a `separator`; remove it".into()),
    }
}
