//! Decides once, at the start, what runs on a GPU. Every later worker gets the same answer.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::spawn::start_again_as;
use crate::config::settings::SIMULATED_GPU_VARIABLE;
use crate::config::{Config, Offload};
use crate::protocol::{self, Fit, Fitted, Launch};

/// The longest that a driver may take to answer.
const PATIENCE: Duration = Duration::from_secs(120);

/// Absent if the model is to run on the CPU.
pub async fn choose_offload(launch: &Launch, config: &Config) -> Option<Offload> {
    if std::env::var_os(SIMULATED_GPU_VARIABLE).is_some() {
        return Some(Offload { longest_context: u32::MAX, ..Offload::default() });
    }
    if config.gpu_layers == Some(0) {
        return None;
    }
    let offload = fit(launch, config).await;
    match (&offload, config.gpu_layers) {
        (Ok(_), _) => {}
        (Err(cause), None) => tracing::info!("the model runs on the CPU: {cause:#}"),
        (Err(cause), Some(_)) => {
            tracing::warn!("the model runs on the CPU, despite --gpu-layers: {cause:#}")
        }
    }
    offload.ok()
}

async fn fit(launch: &Launch, config: &Config) -> anyhow::Result<Offload> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let theirs = theirs.into_std()?;
    theirs.set_nonblocking(false)?;
    let mut child = start_again_as("fit", theirs).await?;
    let layers = config.gpu_layers;
    ours.write_all(&protocol::encode(&Fit { launch: launch.clone(), layers })).await?;
    let answer = timeout(PATIENCE, protocol::read_frame_async::<Fitted>(&mut ours)).await;
    child.start_kill()?;
    let answer = answer.context("the GPU's driver does not answer")?;
    let fate = child.wait().await?;
    let fitted = answer.map_err(|_| anyhow!("the search for a GPU ended with {fate}"))?;
    let offload = fitted.map_err(|cause| anyhow!(cause))?;
    let uses_vulkan = offload.gpus.iter().any(|gpu| gpu.name.starts_with("Vulkan"));
    ensure!(
        !(uses_vulkan && config.control_dir.is_some() && layers.is_none()),
        "a pod snapshot cannot capture a Vulkan device"
    );
    Ok(offload)
}
