//! Calls to one worker process. Every call ends: with its last reply, or with the worker's death,
//! which the watchdog brings about if it hangs.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::Child;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::domain::{Error, ErrorKind, Result};
use crate::protocol::{self, AnyReply, Call, CallId, Command, Event, ForwardPass, Signal};

/// The watchdog's timeout is this many waits for an answer.
const PINGS: u32 = 10;
/// A process that is stuck inside a driver outlasts even SIGKILL.
const EXIT_DEADLINE: Duration = Duration::from_secs(10);

pub type PassObserver = Arc<dyn Fn(ForwardPass) + Send + Sync>;

/// The channels are unbounded so that no slow client holds up the others. What they can hold is
/// bounded all the same: a command for each open request, and a reply for each token of a context.
#[derive(Clone)]
pub struct Link {
    pub pid: Option<u32>,
    commands: mpsc::UnboundedSender<Command>,
    calls: Arc<Mutex<Calls>>,
    kill: CancellationToken,
    gone: CancellationToken,
}

#[derive(Default)]
struct Calls {
    next: u64,
    open: HashMap<CallId, mpsc::UnboundedSender<Result<AnyReply>>>,
    unanswered_pings: u32,
    /// How the process ended.
    fate: Option<String>,
}

impl Link {
    pub(super) fn open(
        child: Child,
        socket: UnixStream,
        watchdog: Duration,
        on_pass: PassObserver,
    ) -> Self {
        let (commands, outgoing) = mpsc::unbounded_channel();
        let (kill, gone) = (CancellationToken::new(), CancellationToken::new());
        let link = Self { pid: child.id(), commands, calls: Arc::default(), kill, gone };
        tokio::spawn(link.clone().pump(child, socket, outgoing, watchdog, on_pass));
        link
    }

    async fn pump(
        self,
        mut child: Child,
        mut socket: UnixStream,
        mut outgoing: mpsc::UnboundedReceiver<Command>,
        watchdog: Duration,
        on_pass: PassObserver,
    ) {
        let (reader, mut writer) = socket.split();
        let write = async {
            while let Some(command) = outgoing.recv().await
                && writer.write_all(&protocol::encode(&command)).await.is_ok()
            {}
        };
        let read = async {
            let mut reader = BufReader::new(reader);
            while let Ok(event) = protocol::read_frame_async(&mut reader).await {
                match event {
                    Event::Reply(id, reply) => self.deliver(id, reply),
                    Event::ForwardPass(pass) => on_pass(pass),
                    Event::Alive => self.calls.lock().unanswered_pings = 0,
                }
            }
        };
        let hung = tokio::select! {
            () = write => false,
            () = read => false,
            () = self.kill.cancelled() => false,
            () = self.until_hung(watchdog) => true,
        };
        child.start_kill().ok();
        let fate = match timeout(EXIT_DEADLINE, child.wait()).await {
            _ if hung => {
                format!("made no progress for {watchdog:?} (--watchdog-timeout) and was killed")
            }
            Ok(Ok(status)) => format!("died ({status})"),
            Ok(Err(_)) | Err(_) => "stopped answering".to_owned(),
        };
        let mut calls = self.calls.lock();
        for (_, caller) in calls.open.drain() {
            caller.send(Err(death(&fate))).ok();
        }
        calls.fate = Some(fate);
        self.gone.cancel();
    }

    /// Counts pings and reads no clock, so however long a whole pod is frozen, that costs one ping.
    async fn until_hung(&self, watchdog: Duration) {
        loop {
            {
                let mut calls = self.calls.lock();
                if calls.open.is_empty() {
                    calls.unanswered_pings = 0;
                } else if calls.unanswered_pings == PINGS {
                    return;
                } else {
                    calls.unanswered_pings += 1;
                    self.send(Command::Ping);
                }
            }
            sleep(watchdog / PINGS).await;
        }
    }

    fn deliver(&self, id: CallId, reply: Result<AnyReply>) {
        let mut calls = self.calls.lock();
        let last = reply.as_ref().map_or(true, AnyReply::is_last);
        if let Some(caller) = calls.open.get(&id) {
            caller.send(reply).ok();
        }
        if last {
            calls.open.remove(&id);
        }
    }

    pub fn signal(&self, signal: Signal) {
        self.send(Command::Signal(signal));
    }

    fn send(&self, command: Command) {
        // After the worker's death there is nobody to tell.
        self.commands.send(command).ok();
    }

    pub fn call<C: Call>(&self, call: C) -> Replies<C> {
        let (caller, replies) = mpsc::unbounded_channel();
        let mut calls = self.calls.lock();
        let id = CallId(calls.next);
        calls.next += 1;
        match &calls.fate {
            Some(fate) => drop(caller.send(Err(death(fate)))),
            None => {
                calls.open.insert(id, caller);
                self.send(Command::Call(id, call.into()));
            }
        }
        Replies { id, replies, unpack: C::unpack }
    }

    /// Waits until the process is gone, and says how it ended.
    pub async fn died(&self) -> Error {
        self.gone.cancelled().await;
        death(&self.fate().expect("set before `gone` is"))
    }

    pub(super) fn fate(&self) -> Option<String> {
        self.calls.lock().fate.clone()
    }

    pub(super) fn kill_on_drop(&self) -> DropGuard {
        self.kill.clone().drop_guard()
    }

    pub async fn stop(&self) {
        self.kill.cancel();
        self.gone.cancelled().await;
    }
}

fn death(fate: &str) -> Error {
    ErrorKind::Unavailable.because(format!(
        "the worker process {fate}; nothing saved is lost, so send the request again"
    ))
}

pub struct Replies<C: Call> {
    pub id: CallId,
    replies: mpsc::UnboundedReceiver<Result<AnyReply>>,
    unpack: fn(AnyReply) -> Option<C::Reply>,
}

impl<C: Call> Replies<C> {
    pub async fn next(&mut self) -> Result<C::Reply> {
        self.replies.recv().await.transpose()?.and_then(self.unpack).ok_or_else(Error::internal)
    }
}
