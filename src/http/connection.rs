//! Connections: bounded in number, and never held for long by a client that has gone quiet.

use std::pin::pin;
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::limits;

/// Marks the one request of a connection that came when this many were open.
#[derive(Clone, Copy)]
pub struct Crowded(pub usize);

pub async fn accept(listener: TcpListener, router: Router, shutdown: CancellationToken) {
    let capacity = capacity();
    let crowded = router.clone().layer(Extension(Crowded(capacity)));
    let (mut served, mut refused) = (JoinSet::new(), JoinSet::new());
    while let Some(accepted) = shutdown.run_until_cancelled(listener.accept()).await {
        while served.try_join_next().is_some() || refused.try_join_next().is_some() {}
        match accepted {
            Ok((stream, _)) if served.len() < capacity => {
                served.spawn(converse(stream, router.clone(), true, shutdown.clone()));
            }
            Ok((stream, _)) if refused.len() < capacity / 4 => {
                refused.spawn(timeout(
                    limits::LINGER_TIME,
                    converse(stream, crowded.clone(), false, shutdown.clone()),
                ));
            }
            Ok(_) => debug!("dropped a connection: too many are open even to refuse it"),
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    while served.join_next().await.is_some() {}
}

/// Takes at most half of the descriptors, so that clients cannot starve the store of them.
fn capacity() -> usize {
    let mut limit = getrlimit(Resource::Nofile);
    let wanted = Some(2 * limits::CONNECTIONS as u64);
    if limit.current.is_some() && limit.current < wanted {
        limit.current = limit.maximum.min(wanted).or(wanted);
        if let Err(error) = setrlimit(Resource::Nofile, limit) {
            debug!(%error, "cannot raise the limit on open files");
        }
    }
    getrlimit(Resource::Nofile)
        .current
        .map_or(limits::CONNECTIONS, |files| limits::CONNECTIONS.min(files as usize / 2))
}

async fn converse(
    mut stream: TcpStream,
    router: Router,
    keep_alive: bool,
    shutdown: CancellationToken,
) {
    if let Err(error) = tune(&stream) {
        debug!(%error, "cannot set socket options");
    }
    let served = {
        let mut builder = http1::Builder::new();
        builder
            .keep_alive(keep_alive)
            .timer(TokioTimer::new())
            .header_read_timeout(limits::HEADER_TIME)
            .max_header_size(limits::HEADER_BYTES)
            .max_buf_size(limits::HEADER_BYTES);
        // When the client hangs up this ends, and drops the handler or stream with its generation.
        let mut connection = pin!(
            builder.serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(router))
        );
        match shutdown.run_until_cancelled(connection.as_mut()).await {
            Some(served) => served,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    };
    if let Err(error) = served {
        debug!(%error, "a connection ended early");
    }
    shutdown.run_until_cancelled(timeout(limits::LINGER_TIME, linger(&mut stream))).await;
}

fn tune(stream: &TcpStream) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    Ok(rustix::net::sockopt::set_tcp_user_timeout(stream, limits::STALL_TIME.as_millis() as u32)?)
}

/// Closing with unread bytes resets the connection, which can destroy a reply still on its way.
async fn linger(stream: &mut TcpStream) -> std::io::Result<u64> {
    stream.shutdown().await?;
    tokio::io::copy(stream, &mut tokio::io::sink()).await
}
