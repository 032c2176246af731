//! One service definition as a plan: its ends, what it reads, and how values are typed.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::document::{Findings, Place};
use super::format::{Application, Framework, FrameworkSource, Member, PayloadConverter, Service, ServiceType, State};
use super::names::{check_name, short_name};
use super::servers::require_kind;
use super::{ServicePlan, schema_settings, shape};
use crate::connector::{Endpoint, Reading};
use crate::payload::{Converter, Typing};
use crate::topic::{Filter, Selector};

/// A server that has errors of its own is `None`.
pub(super) struct Servers {
    pub local: Option<Arc<Endpoint>>,
    pub shared: BTreeMap<String, Option<Arc<Endpoint>>>,
}

pub(super) struct Reader<'a> {
    servers: &'a Servers,
    pub findings: &'a mut Findings,
    pub config: Place,
    pub application: Application,
    /// The keys about publishing, wherever this type of service keeps them.
    pub publishing: FrameworkSource,
    pub publishing_place: Place,
    pub selector: Option<Selector>,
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
    for target in &plan.targets {
        reader.check_landing(&plan, target);
    }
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

    pub fn shared(&mut self, name: &str, place: &Place) -> Option<Arc<Endpoint>> {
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
                Selector::from_typed(&text)
            } else {
                Err(format!("this type of service keeps its selector at `config.{home}`; move it there"))
            };
            self.selector = self.findings.accept(&place, parsed).or(self.selector.take());
            if text.trim() != text {
                self.findings.warn(
                    &place,
                    "this starts or ends with a space, which is part of the path; remove it unless that is meant",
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
                let reading = match application.on_demand_publication {
                    Some(_) => Reading::StreamValues(stream),
                    None => Reading::Stream(stream, self.selector.clone()),
                };
                ("sourceStream", Ok(reading))
            }
            (None, Some(_)) => ("sourceStream", Err("write a stream's name, which has no spaces, dots or wildcards")),
            (Some(_), Some(_)) => ("sourceStream", Err("give either `sourceQueue` or `sourceStream`, not both")),
        };
        let place = self.config.at("application").at(key);
        require_kind(source.kind(), key, &place, self.findings);
        if key == "sourceQueue" && (has_selector || application.on_demand_publication.is_some()) {
            let other = if has_selector { "a selector" } else { "`onDemandPublication`" };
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
}

fn converter(written: &PayloadConverter) -> Result<Converter, String> {
    let (_, converter) = Converter::NAMES.into_iter().find(|(name, _)| *name == written.name).ok_or_else(|| {
        let nearest = shape::nearest(&written.name, Converter::NAMES.map(|(name, _)| name)).unwrap_or_default();
        format!("`{:.60}` is not a converter; the nearest is `{nearest}`", written.name)
    })?;
    let (separator, columns) =
        written.parameters.clone().map_or((None, None), |given| (given.separator, given.columns));
    match converter {
        Converter::CsvToJson { separator: usual, .. } => Ok(Converter::CsvToJson {
            separator: separator.map_or(Ok(usual), |text| csv_separator(&text))?,
            columns: columns.map(|names| csv_columns(&names)).transpose()?,
        }),
        _ if separator.is_some() => Err("only `$CSV_to_JSON` takes a `separator`; remove it".into()),
        _ if columns.is_some() => Err("only `$CSV_to_JSON` takes `columns`; remove them".into()),
        converter => Ok(converter),
    }
}

fn csv_separator(text: &str) -> Result<u8, String> {
    match text.as_bytes() {
        &[separator] if !b"\"\r\n".contains(&separator) => Ok(separator),
        _ => Err("write one ASCII character as `separator`, such as \";\" or \"\\t\"".into()),
    }
}

fn csv_columns(names: &[String]) -> Result<Vec<String>, String> {
    let names: Vec<String> = names.iter().map(|name| name.trim().into()).collect();
    let distinct: foldhash::HashSet<_> = names.iter().filter(|name| !name.is_empty()).collect();
    if names.is_empty() || distinct.len() < names.len() {
        return Err(r#"give each column a name of its own in `columns`, as in ["id", "city"]"#.into());
    }
    Ok(names)
}
