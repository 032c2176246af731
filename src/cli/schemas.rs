//! `schemas`: the cache of ServiceNow table schemas.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde_json::json;

use super::{Outcome, load, print_table};
use crate::payload::schema::{Cache, Instance, TableId, archive};

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(subcommand)]
    action: Action,
    /// The configuration that names the folder and the instances
    #[arg(long, short, global = true, default_value = "services.json", value_name = "PATH")]
    config: Vec<PathBuf>,
    /// The service whose `schema` to use, if they differ in their folder
    #[arg(long, global = true, value_name = "NAME")]
    service: Option<String>,
    /// The schema folder. With it, list, export and import need no configuration
    #[arg(long, global = true, value_name = "DIR")]
    directory: Option<PathBuf>,
    /// Only this instance
    #[arg(long, global = true, value_name = "NAME")]
    instance: Option<String>,
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Fetch tables' schemas into the folder [default: every table that is there]
    Fetch { tables: Vec<String> },
    /// List the folder's schemas
    List,
    /// Compare the folder with the instance. Exits 1 if they differ
    Diff { tables: Vec<String> },
    /// Pack the folder's schemas into a ZIP
    Export { file: PathBuf },
    /// Unpack a ZIP of schemas into the folder
    Import { file: PathBuf },
}

struct Scope {
    cache: Cache,
    instances: BTreeMap<String, Instance>,
    /// The instance that is meant where none is named, if only one can be.
    usual: Option<String>,
    only: Option<String>,
}

pub(super) async fn run(options: Options) -> Outcome {
    let scope = Scope::read(&options)?;
    let (mut rows, mut failure) = (Vec::new(), None);
    match &options.action {
        Action::List => {
            for id in scope.tables(&[])? {
                let loaded = scope.cache.load(&id).map(|table| format!("{} columns", table.column_count()));
                rows.push((
                    id,
                    loaded
                        .inspect_err(|_| failure = Some("some files cannot be used".into()))
                        .unwrap_or_else(|error| error.to_string()),
                ));
            }
        }
        Action::Export { file } => {
            let tables = scope.tables(&[])?;
            archive::export(&scope.cache, &tables, file)?;
            rows.extend(tables.into_iter().map(|id| (id, "exported".into())));
        }
        Action::Import { file } => {
            let tables = archive::import(&scope.cache, file, scope.only.as_deref(), scope.usual.as_deref())?;
            rows.extend(tables.into_iter().map(|id| (id, "imported".into())));
        }
        Action::Fetch { tables } | Action::Diff { tables } => {
            // An instance that refuses the login, or limits requests, is asked only once.
            let mut refusals = BTreeMap::<String, String>::new();
            for id in scope.tables(tables)? {
                let fetched = match (refusals.get(id.instance()), Instance::named(&scope.instances, id.instance())) {
                    (Some(cause), _) => Err(cause.clone()),
                    (None, Err(cause)) => Err(cause),
                    (None, Ok(instance)) => instance.fetch(&id).await.map_err(|error| {
                        refusals.extend(error.pause.map(|_| (id.instance().into(), error.to_string())));
                        error.to_string()
                    }),
                };
                let outcome = match fetched {
                    Err(cause) => Err((cause, "some tables could not be fetched")),
                    Ok((table, bytes)) if matches!(options.action, Action::Fetch { .. }) => {
                        scope.cache.save(&id, &bytes).map_err(|error| error.to_string())?;
                        Ok(format!("fetched {} columns", table.column_count()))
                    }
                    Ok((table, _)) => match scope.cache.load(&id).map(|cached| cached.differences(&table).join(", ")) {
                        Ok(changes) if changes.is_empty() => Ok("the same".into()),
                        changes => Err((
                            changes.unwrap_or_else(|error| error.to_string()),
                            "the folder differs from the instance",
                        )),
                    },
                };
                rows.push((
                    id,
                    outcome
                        .inspect_err(|(_, summary)| failure = Some(summary.to_string()))
                        .unwrap_or_else(|(text, _)| text),
                ));
            }
        }
    }
    if options.json {
        say!(
            "{:#}",
            rows.iter()
                .map(|(id, result)| json!({"instance": id.instance(), "table": id.table(), "result": result}))
                .collect::<serde_json::Value>()
        );
    } else if !rows.is_empty() {
        print_table(&rows.into_iter().map(|(id, result)| vec![id.to_string(), result]).collect::<Vec<_>>());
    }
    failure.map_or(Ok(()), Err)
}

impl Scope {
    fn read(options: &Options) -> Outcome<Self> {
        let (only, offline) =
            (options.instance.clone(), !matches!(options.action, Action::Fetch { .. } | Action::Diff { .. }));
        if let Some(directory) = options.directory.clone().filter(|_| offline) {
            return Ok(Self { cache: Cache { directory }, instances: BTreeMap::new(), usual: None, only });
        }
        let plan = load(&options.config)?;
        let services =
            plan.services.iter().filter(|service| options.service.as_ref().is_none_or(|name| *name == service.name));
        let settings: Vec<_> = services.filter_map(|service| service.schema.as_deref()).collect();
        let first = settings.first().ok_or("no such service has `application.schema`; name the configuration with --config, or the folder with --directory")?;
        if options.directory.is_none() && settings.iter().any(|other| other.cache != first.cache) {
            return Err("the services use different schema folders; pick one with --service".into());
        }
        let instances: BTreeMap<_, _> = settings.iter().flat_map(|settings| settings.instances.clone()).collect();
        let constant = settings
            .iter()
            .map(|settings| settings.instance.to_string())
            .filter(|name| TableId::check_name(name).is_ok());
        let mut names = constant.chain(instances.keys().cloned()).collect::<std::collections::BTreeSet<_>>();
        let cache = options.directory.clone().map_or(first.cache.clone(), |directory| Cache { directory });
        Ok(Self { cache, instances, usual: names.pop_first().filter(|_| names.is_empty()), only })
    }

    /// The named tables, or else all in the folder.
    fn tables(&self, named: &[String]) -> Outcome<Vec<TableId>> {
        if !named.is_empty() {
            let instance = self.only.as_ref().or(self.usual.as_ref()).ok_or("name the instance with --instance")?;
            return named.iter().map(|table| TableId::new(instance, table)).collect();
        }
        let mut tables =
            self.cache.tables().map_err(|error| format!("{error}; fetch a table by name, or import a ZIP"))?;
        tables.retain(|id| self.only.as_ref().is_none_or(|only| only == id.instance()));
        if tables.is_empty() {
            Err(format!("{} holds no schemas; fetch a table by name, or import a ZIP", self.cache.directory.display()))
        } else {
            Ok(tables)
        }
    }
}
