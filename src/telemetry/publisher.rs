//! Publishes forward passes over ZeroMQ. Recording never waits: a full queue drops the record.

use std::time::Duration;

use anyhow::Context;
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use zeromq::{PubSocket, Socket, SocketSend, ZmqMessage};

use super::forward_pass::{Pass, Record};
use super::trace::Trace;
use crate::config::ForwardPassConfig;

const HEARTBEAT: Duration = Duration::from_secs(1);
const CLOSE_DEADLINE: Duration = Duration::from_secs(5);
const QUEUE: usize = 4096;

pub struct ForwardPasses {
    /// `None` asks the task to stop after what is queued.
    queue: mpsc::Sender<Option<Pass>>,
    task: Mutex<Option<JoinHandle<()>>>,
}

impl ForwardPasses {
    pub async fn open(config: &ForwardPassConfig, worker_id: String) -> anyhow::Result<Self> {
        let ForwardPassConfig { host, port, trace_path } = config;
        let listener = TcpListener::bind((host.as_str(), *port)).await.with_context(|| {
            format!(
                "cannot publish forward-pass metrics on {host}:{port} \
                 (DYN_FORWARDPASS_METRIC_PORT chooses another port)"
            )
        })?;
        let address = listener.local_addr()?;
        let mut socket = PubSocket::new();
        socket.bind_listener(listener.into_std()?).await?;
        let trace = match trace_path {
            Some(folder) => Some(Trace::create(folder, &worker_id).await?),
            None => None,
        };
        tracing::info!("publishing forward-pass metrics on tcp://{address}");
        let (queue, passes) = mpsc::channel(QUEUE);
        let task = tokio::spawn(publish(passes, socket, trace, worker_id));
        Ok(Self { queue, task: Mutex::new(Some(task)) })
    }

    pub fn record(&self, pass: Pass) {
        let _ = self.queue.try_send(Some(pass));
    }

    /// Writes out what is queued and frees the port. Later records are dropped.
    pub async fn close(&self) {
        let Some(mut task) = self.task.lock().take() else { return };
        let finish = async {
            let _ = self.queue.send(None).await;
            (&mut task).await
        };
        if timeout(CLOSE_DEADLINE, finish).await.is_err() {
            tracing::warn!("the forward-pass trace is stuck; its last records are lost");
            task.abort();
        }
    }
}

async fn publish(
    mut passes: mpsc::Receiver<Option<Pass>>,
    mut socket: PubSocket,
    mut trace: Option<Trace>,
    worker_id: String,
) {
    for sequence in 0u64.. {
        let pass = match timeout(HEARTBEAT, passes.recv()).await {
            Ok(Some(Some(pass))) => pass,
            Ok(_) => break,
            Err(_silence) => Pass::default(),
        };
        let record = Record::new(&worker_id, sequence, &pass);
        let mut message = ZmqMessage::from("");
        message.push_back(sequence.to_be_bytes().to_vec().into());
        message.push_back(rmp_serde::to_vec_named(&record).expect("a record is plain data").into());
        if let Err(error) = socket.send(message).await {
            tracing::debug!(%error, "a forward-pass record was not sent");
        }
        if let Some(file) = &mut trace
            && let Err(error) = file.append(&record).await
        {
            tracing::warn!(%error, "the forward-pass trace stops here; publishing goes on");
            trace = None;
        }
    }
    socket.close().await;
}
