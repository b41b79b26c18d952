//! The short-lived process that looks for a GPU. A driver leaves threads, mappings and open devices
//! behind, which a worker on the CPU must not have, and a broken one crashes only this process.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use rustix::process::{Signal, set_parent_process_death_signal};

use super::sizing::USUAL_CONTEXT;
use crate::engine;
use crate::protocol::{self, Fit};

pub fn run() -> anyhow::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Fit { launch, layers } = protocol::read_frame(&mut socket)?;
    let projector_bytes = launch.projector_bytes()?;
    let gpus = engine::find_gpus(layers.is_some());
    let is_gpu_expected = layers.is_some() || gpus.is_ok();
    let offload = gpus.and_then(|gpus| {
        engine::fit(gpus, &launch.model, &launch.engine, layers, USUAL_CONTEXT, projector_bytes)
    });
    match &offload {
        Ok(_) => {}
        Err(cause) if is_gpu_expected => tracing::warn!("the model runs on the CPU: {cause:#}"),
        Err(cause) => tracing::info!("the model runs on the CPU: {cause:#}"),
    }
    Ok(socket.write_all(&protocol::encode(&offload.ok()))?)
}
