//! A TCP proxy on loopback that counts bytes and injects faults.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep, sleep_until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// Connections are closed, and new ones too.
    Down,
    /// Bytes vanish both ways, and nothing closes. A connection that has lost any stays silent for good.
    Silent,
    /// Nothing is read, and nothing is lost.
    Frozen,
    /// The server's replies wait.
    RepliesHeld,
    Delay(Duration),
    /// Bytes a second, each way, behind a large buffer.
    Slow(usize),
    /// The server's next MQTT PUBACK vanishes.
    LoseOneAck,
    /// The server's next MQTT PUBACK says that a quota is exceeded.
    RefuseOneAck,
}

pub struct Proxy {
    pub port: u16,
    fault: watch::Sender<Fault>,
    cuts: watch::Sender<()>,
    bytes: Arc<AtomicU64>,
    task: JoinHandle<()>,
}

impl Proxy {
    pub async fn start(server: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let (fault, cuts, bytes) =
            (watch::Sender::new(Fault::None), watch::Sender::new(()), Arc::<AtomicU64>::default());
        let state = (fault.clone(), cuts.clone(), bytes.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((mut client, _)) = listener.accept().await {
                let (fault, mut cut, bytes) = (state.0.clone(), state.1.subscribe(), state.2.clone());
                connections.spawn(async move {
                    let mut server = TcpStream::connect(("127.0.0.1", server))
                        .await
                        .ok()
                        .filter(|_| *fault.borrow() != Fault::Down)?;
                    let _ = (client.set_nodelay(true), server.set_nodelay(true));
                    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
                    tokio::select! {
                        _ = carry(from_client, to_server, false, &fault, &bytes) => {}
                        _ = carry(from_server, to_client, true, &fault, &bytes) => {}
                        _ = cut.changed() => {}
                    }
                    Some(())
                });
            }
        });
        Self { port, fault, cuts, bytes, task }
    }

    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
        if fault == Fault::Down {
            self.cut();
        }
    }

    pub fn fault(&self) -> Fault {
        *self.fault.borrow()
    }

    /// Closes every connection once.
    pub fn cut(&self) {
        self.cuts.send_replace(());
    }

    /// What the server has sent so far.
    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn carry(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    is_reply: bool,
    fault: &watch::Sender<Fault>,
    bytes: &AtomicU64,
) {
    let (queue, mut due) = mpsc::channel::<(Instant, Vec<u8>)>(256);
    let reading = async move {
        let (mut buffer, mut state, mut broken) = (vec![0; 64 << 10], fault.subscribe(), false);
        while let Ok(count @ 1..) = from.read(&mut buffer).await {
            let now = *state
                .wait_for(|fault| *fault != Fault::Frozen && !(is_reply && *fault == Fault::RepliesHeld))
                .await
                .unwrap();
            let mut data = buffer[..count].to_vec();
            if is_reply && matches!(now, Fault::LoseOneAck | Fault::RefuseOneAck) && data[0] == 0x40 {
                let refusal = [0x40, 3, data[2], data[3], 0x97].into_iter().filter(|_| now == Fault::RefuseOneAck);
                data.splice(..2 + usize::from(data[1]), refusal);
                fault.send_replace(Fault::None);
            }
            broken |= now == Fault::Silent;
            bytes.fetch_add(if is_reply { count as u64 } else { 0 }, Ordering::Relaxed);
            let delay = if let Fault::Delay(delay) = now { delay } else { Duration::ZERO };
            if !broken && queue.send((Instant::now() + delay, data)).await.is_err() {
                break;
            }
        }
    };
    let writing = async move {
        while let Some((at, data)) = due.recv().await {
            if at > Instant::now() {
                sleep_until(at).await;
            }
            let rate = if let Fault::Slow(rate) = *fault.borrow() { Some(rate) } else { None };
            for piece in data.chunks(rate.map_or(usize::MAX, |rate| rate / 20)) {
                if let Some(rate) = rate {
                    sleep(Duration::from_secs_f64(piece.len() as f64 / rate as f64)).await;
                }
                if to.write_all(piece).await.is_err() {
                    return;
                }
            }
        }
    };
    tokio::join!(reading, writing);
}
