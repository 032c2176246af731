//! The command line: arguments, exit statuses, and a module for each command.

/// Prints a line of results. A reader that has gone away, as `head` does, ends the program quietly.
macro_rules! say {
    ($($text:tt)*) => { $crate::cli::print(format_args!($($text)*)) };
}

mod ask;
mod check;
mod client;
mod demo;
mod explain;
mod forget;
mod host;
mod logging;
mod run;
mod schemas;
mod signals;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::config::{self, Diagnostic, Plan};

/// Why a command failed, in words for its user.
type Outcome<T = ()> = Result<T, String>;

/// On-demand topic replication between WebSocket, MQTT, NATS, Redis and RabbitMQ servers
#[derive(Parser)]
#[command(name = "topic-relay", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    logging: logging::Options,
}

#[derive(Subcommand)]
enum Command {
    /// Run the services. Stops cleanly on SIGINT and SIGTERM, and reloads on SIGHUP
    Run {
        /// Files, or folders of *.json
        #[arg(default_value = "services.json", value_name = "PATH")]
        paths: Vec<PathBuf>,
    },
    /// Check a configuration offline, and print what each service will do
    Check(check::Options),
    /// Show where a source topic would land, and what a subscription to it would open
    Explain(explain::Options),
    /// Run the example configuration against a built-in source with made-up prices
    Demo {
        /// Exit when the story is over
        #[arg(long)]
        once: bool,
    },
    /// Run the embedded topic server alone
    Serve(run::ServeOptions),
    /// Publish one value to any kind of server
    Pub(client::PubOptions),
    /// Print what a selector gets from any kind of server
    Sub(client::SubOptions),
    /// Show the services of a running relay
    Status(ask::Options),
    /// Ask a running relay why a topic is or is not flowing
    Why {
        topic: String,
        #[command(flatten)]
        relay: ask::Options,
    },
    /// Pause a service of a running relay
    Pause(ask::ServiceOptions),
    /// Resume a paused service
    Resume(ask::ServiceOptions),
    /// List, resend or discard the messages that a running relay has set aside
    SetAside(ask::AsideOptions),
    /// List what a stopped relay keeps on the servers and, with --yes, remove it
    Forget(forget::Options),
    /// Manage the cache of ServiceNow table schemas
    Schemas(schemas::Options),
    /// Print the JSON Schema of the configuration, for editors
    ConfigSchema,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let Arguments { command, logging } = Arguments::parse();
    logging::start(&logging, matches!(command, Command::Run { .. } | Command::Serve(_)));
    let outcome = match command {
        Command::Run { paths } => run::run(&paths),
        Command::Check(options) => check::run(&options),
        Command::Explain(options) => explain::run(&options),
        Command::Demo { once } => block_on(1, demo::run(once)),
        Command::Serve(options) => block_on(1, run::serve(options)),
        Command::Pub(options) => block_on(1, client::publish(options)),
        Command::Sub(options) => block_on(1, client::subscribe(options)),
        Command::Status(relay) => block_on(1, ask::status(relay)),
        Command::Why { topic, relay } => block_on(1, ask::why(relay, topic)),
        Command::Pause(options) => block_on(1, ask::control(options, "pause")),
        Command::Resume(options) => block_on(1, ask::control(options, "resume")),
        Command::SetAside(options) => block_on(1, ask::set_aside(options)),
        Command::Forget(options) => block_on(1, forget::run(options)),
        Command::Schemas(options) => block_on(1, schemas::run(options)),
        Command::ConfigSchema => {
            say!("{:#}", config::json_schema());
            Ok(())
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "topic-relay", &mut script);
            say!("{}", String::from_utf8_lossy(&script).trim_end());
            Ok(())
        }
    };
    outcome.map_or_else(
        |failure| {
            logging::fatal("error: ", &failure);
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn print(line: std::fmt::Arguments) {
    if let Err(error) = writeln!(std::io::stdout(), "{line}") {
        std::process::exit((error.kind() != std::io::ErrorKind::BrokenPipe).into());
    }
}

/// Text from elsewhere, made safe for one line of a terminal or a log.
fn printable(text: &str) -> String {
    text.chars().fold(String::new(), |mut out, c| {
        if c.is_control() {
            out.extend(c.escape_default())
        } else {
            out.push(c)
        }
        out
    })
}

/// Columns lined up under their headings.
fn print_table(rows: &[Vec<String>]) {
    let width = |column: usize| rows.iter().map(|row| printable(&row[column]).chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    for row in rows {
        let cells: Vec<_> =
            row.iter().zip(&widths).map(|(cell, width)| format!("{:width$}", printable(cell))).collect();
        say!("{}", cells.join("  ").trim_end());
    }
}

fn block_on(threads: usize, work: impl Future<Output = Outcome>) -> Outcome {
    let mut builder = if threads == 1 {
        tokio::runtime::Builder::new_current_thread()
    } else {
        tokio::runtime::Builder::new_multi_thread()
    };
    let runtime = builder.worker_threads(threads).enable_all().on_thread_park(crate::net::pace::before_idle).build();
    let runtime = runtime.map_err(|error| format!("cannot start: {error}"))?;
    let outcome = runtime.block_on(work);
    // A name look-up that hangs must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// Prints the errors, and returns the line that sums them up.
fn rejected(errors: &[Diagnostic]) -> String {
    for error in errors.iter() {
        logging::fatal("", &printable(&error.to_string()));
    }
    format!("the configuration has {} error{}", errors.len(), if errors.len() == 1 { "" } else { "s" })
}

fn load(paths: &[PathBuf]) -> Outcome<Plan> {
    config::load(paths).map_err(|errors| rejected(&errors))
}
