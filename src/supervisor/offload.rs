//! Decides once, at the start, what runs on a GPU. Every later worker gets the same answer.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::spawn::start_again_as;
use crate::config::settings::SIMULATED_GPU_VARIABLE;
use crate::config::{Config, Offload};
use crate::protocol::{self, Fit, Launch};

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
    fit(launch, config).await.unwrap_or_else(|cause| {
        tracing::warn!("the model runs on the CPU: {cause:#}");
        None
    })
}

async fn fit(launch: &Launch, config: &Config) -> anyhow::Result<Option<Offload>> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let theirs = theirs.into_std()?;
    theirs.set_nonblocking(false)?;
    let mut child = start_again_as("fit", theirs, true).await?;
    let layers = config.gpu_layers;
    ours.write_all(&protocol::encode(&Fit { launch: launch.clone(), layers })).await?;
    let answer = timeout(PATIENCE, protocol::read_frame_async::<Option<Offload>>(&mut ours)).await;
    child.start_kill()?;
    let answer = answer.context("the GPU's driver does not answer")?;
    let fate = child.wait().await?;
    let offload = answer.map_err(|_| anyhow!("the search for a GPU ended with {fate}"))?;
    let mut gpus = offload.iter().flat_map(|offload| &offload.gpus);
    let uses_vulkan = gpus.any(|gpu| gpu.name.starts_with("Vulkan"));
    ensure!(
        !(uses_vulkan && config.control_dir.is_some() && layers.is_none()),
        "a pod snapshot cannot capture a Vulkan device"
    );
    Ok(offload)
}
