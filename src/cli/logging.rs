//! Logs on stderr, for people or as JSON, with repeats held back.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tracing::callsite::Identifier;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::debug_fn;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::printable;
use crate::service::RECOVERIES;

const WINDOW: Duration = Duration::from_secs(10);
/// How many different lines one place in the code may log in a window.
const LINES: usize = 30;

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub(super) struct Options {
    /// error, warn, info, debug or trace [default: info for run and serve, else warn]
    #[arg(long, global = true, env = "TOPIC_RELAY_LOG", value_name = "LEVEL")]
    log_level: Option<LevelFilter>,
    /// Log a JSON object a line
    #[arg(long, global = true, env = "TOPIC_RELAY_LOG_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    log_json: bool,
}

struct Window {
    began: Instant,
    lines: HashMap<Identifier, HashSet<String>>,
    held_back: usize,
}

static CURRENT: Mutex<Option<Window>> = Mutex::new(None);

static IS_JSON: AtomicBool = AtomicBool::new(false);

struct Repeats;

impl<S: Subscriber> Layer<S> for Repeats {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        if *event.metadata().level() > Level::WARN && event.metadata().target() != RECOVERIES {
            return true;
        }
        let mut current = CURRENT.lock();
        let window =
            current.get_or_insert_with(|| Window { began: Instant::now(), lines: HashMap::default(), held_back: 0 });
        let lines = window.lines.entry(event.metadata().callsite()).or_default();
        let is_new = lines.len() < LINES && {
            let mut line = String::new();
            event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| line += &format!("{value:?}"));
            lines.insert(line)
        };
        window.held_back += usize::from(!is_new);
        is_new
    }
}

pub(super) fn start(options: &Options, is_daemon: bool) {
    // Libraries are left out altogether: at their lower levels they print requests, logins included.
    let level = options.log_level.unwrap_or(if is_daemon { LevelFilter::INFO } else { LevelFilter::WARN });
    let own = Targets::new().with_target("topic_relay", level);
    let output = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    IS_JSON.store(options.log_json, Ordering::Relaxed);
    let output = match options.log_json {
        true => output.json().flatten_event(true).boxed(),
        false => {
            let one_line = debug_fn(|writer, _, value| writer.write_str(&printable(&format!("{value:?}"))));
            output.with_ansi(std::io::stderr().is_terminal()).fmt_fields(one_line).boxed()
        }
    };
    let _ =
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(output).with(Repeats).with(own));
}

/// Says why the program cannot go on: as `lead` and the text, or as a line of the JSON log. None is held back.
pub(super) fn fatal(lead: &str, text: &str) {
    if IS_JSON.load(Ordering::Relaxed) {
        eprintln!(
            "{}",
            serde_json::json!({"timestamp": jiff::Timestamp::now().to_string(), "level": "ERROR", "message": text})
        );
    } else {
        eprintln!("{lead}{text}");
    }
}

/// Ends the window if it is over, and says how much was held back in it. Call this regularly.
pub(super) fn turn_window() {
    let ended = CURRENT.lock().take_if(|window| window.began.elapsed() >= WINDOW);
    if let Some(Window { held_back: count @ 1.., .. }) = ended {
        warn!("{count} more lines like those of the last {WINDOW:?} were left out");
    }
}
