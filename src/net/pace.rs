//! Lets reads batch under sustained load.
//!
//! A server that writes a packet at a time wakes the relay for every few messages, and the wake-ups and system calls
//! then cost more than the messages. So a worker thread that has run out of work naps briefly before it waits on its
//! sockets, but only while messages come fast and in small batches. Light traffic is never delayed.

use std::cell::Cell;
use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_millis(10);
/// Messages in a window that count as sustained load: 20,000 a second.
const SUSTAINED: usize = 200;
/// A batch this large needs no help.
const FULL_BATCH_BYTES: usize = 128 << 10;
const NAP: Duration = Duration::from_micros(250);

thread_local! {
    /// Messages and bytes since the thread last went idle, if it has done any such work.
static BATCH: Cell<Option<(usize, usize)>> = const { Cell::new(None) };
    /// When the window began, its messages so far, and whether the last one was loaded.
    static LOAD: Cell<Option<(Instant, usize, bool)>> = const { Cell::new(None) };
}

/// A message counts once for each target. Confirmations trickle in like messages but add no load of their own, so they
/// are recorded as none.
pub fn record(messages: usize, bytes: usize) {
    let (before, bytes_before) = BATCH.get().unwrap_or_default();
    BATCH.set(Some((before + messages, bytes_before + bytes)));
}

/// For the runtime to call when a worker has nothing left to run.
pub fn before_idle() {
    let Some((messages, bytes)) = BATCH.take() else { return };
    let now = Instant::now();
    let (began, count, loaded) = LOAD.get().unwrap_or((now, 0, false));
    let windows = (now - began).div_duration_f32(WINDOW);
    let load = if windows < 1.0 {
        (began, count + messages, loaded)
    } else {
        (now, 0, (count + messages) as f32 >= SUSTAINED as f32 * windows)
    };
    LOAD.set(Some(load));
    if load.2 && bytes < FULL_BATCH_BYTES {
        std::thread::sleep(NAP);
    }
}
