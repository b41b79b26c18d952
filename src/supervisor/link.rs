//! Calls to one worker process. Every call ends: with its last reply, or with the worker's death.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::Child;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::domain::{Error, ErrorKind, Result};
use crate::protocol::{self, Call, CallId, Command, Event, Pass, Reply};

pub type PassObserver = Arc<dyn Fn(Pass) + Send + Sync>;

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
    open: HashMap<CallId, mpsc::UnboundedSender<Result<Reply>>>,
    death: Option<Error>,
}

impl Link {
    pub(super) fn open(child: Child, socket: UnixStream, on_pass: PassObserver) -> Self {
        let (commands, outgoing) = mpsc::unbounded_channel();
        let (kill, gone) = (CancellationToken::new(), CancellationToken::new());
        let link = Self { pid: child.id(), commands, calls: Arc::default(), kill, gone };
        tokio::spawn(link.clone().pump(child, socket, outgoing, on_pass));
        link
    }

    async fn pump(
        self,
        mut child: Child,
        mut socket: UnixStream,
        mut outgoing: mpsc::UnboundedReceiver<Command>,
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
                    Event::Pass(pass) => on_pass(pass),
                }
            }
        };
        tokio::select! {
            () = write => {}
            () = read => {}
            () = self.kill.cancelled() => {}
        }
        child.start_kill().ok();
        let status =
            child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        let death = ErrorKind::Unavailable.because(format!(
            "the worker process died ({status}); nothing saved is lost, so send the request again"
        ));
        let mut calls = self.calls.lock();
        for (_, caller) in calls.open.drain() {
            caller.send(Err(death.clone())).ok();
        }
        calls.death = Some(death);
        self.gone.cancel();
    }

    fn deliver(&self, id: CallId, reply: Result<Reply>) {
        let mut calls = self.calls.lock();
        let last = reply.as_ref().map_or(true, Reply::is_last);
        if let Some(caller) = calls.open.get(&id) {
            caller.send(reply).ok();
        }
        if last {
            calls.open.remove(&id);
        }
    }

    pub fn send(&self, command: Command) {
        // After the worker's death there is nobody to tell.
        self.commands.send(command).ok();
    }

    pub fn call(&self, call: Call) -> Replies {
        let (caller, replies) = mpsc::unbounded_channel();
        let mut calls = self.calls.lock();
        let id = CallId(calls.next);
        calls.next += 1;
        match calls.death.clone() {
            Some(death) => drop(caller.send(Err(death))),
            None => {
                calls.open.insert(id, caller);
                self.send(Command::Call(id, call));
            }
        }
        Replies { id, replies }
    }

    /// Waits until the process is gone, and says how it ended.
    pub async fn died(&self) -> Error {
        self.gone.cancelled().await;
        self.calls.lock().death.clone().expect("set before `gone` is")
    }

    pub async fn stop(&self) {
        self.kill.cancel();
        self.gone.cancelled().await;
    }
}

pub struct Replies {
    pub id: CallId,
    replies: mpsc::UnboundedReceiver<Result<Reply>>,
}

impl Replies {
    pub async fn next(&mut self) -> Result<Reply> {
        self.replies.recv().await.expect("nobody reads past a call's last reply")
    }
}
