//! `forget`: removes what a relay that is being retired has left on the servers.

use std::path::PathBuf;

use futures::future::OptionFuture;

use super::{Outcome, load, printable};
use crate::cluster;
use crate::config::{Plan, ServicePlan};
use crate::server::Server;
use crate::service::{Claim, Trace, Traces};
use crate::store::Store;

#[derive(clap::Args)]
pub(super) struct Options {
    /// Only this service [default: all]
    service: Option<String>,
    /// The relay's configuration
    #[arg(long, short, default_value = "services.json", value_name = "PATH")]
    config: Vec<PathBuf>,
    /// Remove them. Without this they are only listed
    #[arg(long)]
    yes: bool,
}

pub(super) async fn run(options: Options) -> Outcome {
    let plan = load(&options.config)?;
    let services = chosen(&plan, options.service.as_deref())?;
    let (claims, store) = (Claim::all(&plan)?, Store::open(&plan.data_directory)?);
    let embedded = OptionFuture::from(plan.embedded.clone().map(|settings| Server::new(settings, store.clone()))).await;
    let relays: Vec<_> =
        claims.into_iter().map(|claim| Traces::new(&plan, claim, embedded.clone(), store.clone())).collect();
    if let Some((cluster, id)) = plan.cluster.as_ref().zip(plan.id.as_ref()) {
        let offered = cluster::offered(&relays[0].dial(&cluster.endpoint, "cluster"), id).await;
        let offered = offered.map_err(|error| format!("cannot tell whether the cluster is running: {error}"))?;
        if let Some(service) = services.iter().find(|service| offered.contains(&service.name)) {
            return Err(format!(
                "running relays of the cluster share what `{}` keeps; stop them, or remove it from them, first",
                service.name
            ));
        }
    }
    let (mut found, mut failed) = visit(&relays, &services, false).await;
    for service in &services {
        let count = relays[0].undelivered(service).await;
        if count > 0 {
            say!("{}: {count} undelivered message(s) stay in {}", service.name, plan.data_directory.display());
        }
    }
    if options.yes {
        failed = visit(&relays, &services, true).await.1;
        OptionFuture::from(embedded.as_ref().map(Server::maintain)).await;
    } else if found > 0 {
        say!("Nothing has been removed. To remove these, with the messages that they hold, add --yes.");
    }
    if options.service.is_none() {
        found += name_unplanned(&relays, &plan).await;
    }
    for relay in &relays {
        relay.close().await;
    }
    store.close().await;
    if failed > 0 {
        return Err(format!("{failed} server(s) could not be asked; run this again when they can"));
    }
    if found == 0 {
        say!(
            "The servers keep nothing for {}.",
            options.service.map_or("this relay".into(), |name| format!("`{name}`"))
        );
    }
    Ok(())
}

fn chosen<'a>(plan: &'a Plan, name: Option<&str>) -> Outcome<Vec<&'a ServicePlan>> {
    let all = plan.services.iter().map(|service| &**service);
    let services: Vec<_> = all.filter(|service| name.is_none_or(|name| name == service.name)).collect();
    match name {
        Some(name) if services.is_empty() => Err(format!(
            "there is no service named `{}`; give --config a configuration that still has it",
            printable(name)
        )),
        _ => Ok(services),
    }
}

/// Prints the services and members that have left the configuration. Returns how many there are.
async fn name_unplanned(relays: &[Traces], plan: &Plan) -> usize {
    let mut count = 0;
    for relay in relays {
        for name in relay.unplanned(plan).await {
            say!("{}: may have left a session or copies; forget it with a configuration that has it", printable(&name));
            count += 1;
        }
    }
    count
}

/// Prints each trace. Returns how many were found, and how many servers could not be asked.
async fn visit(relays: &[Traces], services: &[&ServicePlan], removes: bool) -> (usize, usize) {
    let (mut found, mut failed) = (0, 0);
    for (relay, service) in relays.iter().flat_map(|relay| services.iter().map(move |service| (relay, service))) {
        for Trace { server, what } in relay.of(service, removes).await {
            *if what.is_ok() { &mut found } else { &mut failed } += 1;
            let line = match what {
                Ok(what) if removes => format!("removed {what} from {server}"),
                Ok(what) => format!("{server} keeps {what}"),
                Err(error) if removes => format!("cannot remove what {server} keeps: {error}"),
                Err(error) => format!("cannot ask {server}: {error}"),
            };
            say!("{}: {}", service.name, printable(&line));
        }
    }
    (found, failed)
}
