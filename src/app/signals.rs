//! The first SIGTERM or SIGINT asks for an orderly stop. A second Ctrl-C does not wait for it.

use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

pub fn listen() -> io::Result<CancellationToken> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = CancellationToken::new();
    let request = stop.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        request.cancel();
        interrupt.recv().await;
        tracing::warn!("interrupted again; exiting without a flush");
        std::process::exit(130);
    });
    Ok(stop)
}
