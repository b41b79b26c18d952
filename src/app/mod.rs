//! Builds everything from the resolved configuration, and takes it down in the reverse order.

mod capture;
mod signals;
mod store;
mod summary;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::config::{Config, Resolved, Site};
use crate::http::ModelRoutes;
use crate::pod::ControlDir;
use crate::service::sglang::Relay;
use crate::service::{Service, new_instance_id};
use crate::telemetry::{ForwardPasses, announce};
use crate::{http, model};

/// A client whose reply ended during the drain gets this long to save it.
const LAST_SAVES: Duration = Duration::from_secs(1);
/// For replies that slow clients are still reading.
const LAST_BYTES: Duration = Duration::from_secs(5);

pub fn serve(resolved: Resolved) -> anyhow::Result<()> {
    crate::sys::map_large_buffers();
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let stop = signals::listen()?;
        let control_dir =
            resolved.config().control_dir.as_deref().map(ControlDir::prepare).transpose()?;
        let outcome = run(resolved, control_dir.as_ref(), &stop).await;
        control_dir.inspect(ControlDir::withdraw);
        outcome
    });
    // A conversion that a signal interrupted is not worth waiting for.
    runtime.shutdown_background();
    outcome
}

async fn run(
    resolved: Resolved,
    control_dir: Option<&ControlDir>,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    warn(&resolved);
    let config = resolved.config().clone();
    if control_dir.is_none() {
        // A busy port should not take a model's loading to find.
        drop(bind(resolved.site()).await?);
    }
    let instance_id = new_instance_id();
    let passes = match &config.forward_pass_metrics {
        // SGLang has a publisher of its own.
        Some(passes) if config.sglang.is_none() => {
            Some(Arc::new(ForwardPasses::open(passes, instance_id.clone()).await?))
        }
        _ => None,
    };
    let start = start_worker(&config, instance_id, passes.clone());
    let Some(worker) = stop.run_until_cancelled(start).await.transpose()? else { return Ok(()) };

    let outcome = async {
        store::check_worker(worker.control(), &config)?;
        let resolved = match control_dir {
            None => Some(resolved),
            Some(dir) => stop
                .run_until_cancelled(capture::until_restored(worker.control(), dir, &resolved))
                .await
                .transpose()?
                .flatten(),
        };
        match resolved {
            Some(resolved) => serve_site(&worker, &resolved, control_dir, stop).await,
            None => Ok(()),
        }
    }
    .await;
    let flushed = worker.control().stop().await.context("not every conversation could be written");
    if let Some(passes) = passes {
        passes.close().await;
    }
    outcome.and(flushed)
}

async fn start_worker(
    config: &Config,
    instance_id: String,
    passes: Option<Arc<ForwardPasses>>,
) -> anyhow::Result<Arc<dyn ModelRoutes>> {
    Ok(match &config.sglang {
        Some(sglang) => Arc::new(Relay::start(config, sglang, instance_id).await?),
        None => {
            let file = model::prepare(&config.model).await?;
            Arc::new(Service::start(config, file, instance_id, passes).await?)
        }
    })
}

/// Binds what may differ between pods (keys, store, address) and serves until told to stop.
async fn serve_site(
    worker: &Arc<dyn ModelRoutes>,
    resolved: &Resolved,
    control_dir: Option<&ControlDir>,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    let site = resolved.site();
    let keys = site.keys.read()?;
    let usage = store::open(worker.control(), resolved, &keys).await?;
    let listener = bind(site).await?;
    let address = listener.local_addr()?;
    let api = http::Api {
        worker: worker.clone(),
        keys,
        address: address.ip(),
        config: resolved.config().http.clone(),
        settings: resolved.flat(),
    };
    let close = CancellationToken::new();
    let mut server = tokio::spawn(http::serve(listener, api, close.clone()));
    announce(&summary::rows(resolved, &worker.control().backend.facts(), usage, address));
    tracing::info!("listening on http://{address}");
    control_dir.map(ControlDir::announce_restored).transpose()?;

    tokio::select! {
        () = stop.cancelled() => {}
        ended = &mut server => return Ok(ended?),
    }
    let busy = worker.control().in_flight() > 0;
    tracing::info!("shutting down");
    if let Err(error) = worker.control().wind_down().await {
        tracing::warn!(%error, "the drain did not end cleanly");
    }
    if busy {
        tokio::time::sleep(LAST_SAVES).await;
    }
    close.cancel();
    Ok(tokio::time::timeout(LAST_BYTES, server).await.unwrap_or(Ok(()))?)
}

async fn bind(site: &Site) -> anyhow::Result<TcpListener> {
    let Site { host, port, .. } = site;
    let listener = TcpListener::bind((host.as_str(), *port)).await;
    listener
        .with_context(|| format!("cannot listen on {host}:{port}; choose another --host or --port"))
}

fn warn(resolved: &Resolved) {
    for warning in resolved.warnings() {
        tracing::warn!("{warning}");
    }
}
