//! One file's download. It resumes where any earlier one stopped, and takes its final name only
//! once its checksum is right. The caller holds the file's lock.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use aws_lc_rs::digest;
use reqwest::StatusCode;
use reqwest::blocking::Response;

use super::client::{Client, RemoteFile};
use crate::model::{cache, progress};

/// Failures in a row that bring no new bytes.
const MAX_STALLS: u32 = 4;
const BUFFER_BYTES: usize = 256 << 10;

pub fn to(blob: &Path, client: &Client, remote: &RemoteFile) -> Result<()> {
    let partial = blob.with_extension("incomplete");
    let mut file = cache::make_parent(blob)
        .and_then(|_| File::options().read(true).append(true).create(true).open(&partial))
        .with_context(|| format!("cannot write {}", partial.display()))?;
    // Twice, because the damage may be in what an earlier run left behind.
    for _ in 0..2 {
        let resumed_at = file.metadata()?.len();
        tracing::info!(file = remote.name, bytes = remote.size, resumed_at, "downloading");
        complete(&mut file, client, remote)?;
        if checksum(&mut file, remote)? == remote.checksum {
            file.sync_all()?;
            return Ok(fs::rename(&partial, blob)?);
        }
        file.set_len(0)?;
    }
    fs::remove_file(&partial)?;
    bail!("it arrived damaged twice (its checksum is not the hub's); check any proxy or mirror")
}

fn complete(file: &mut File, client: &Client, remote: &RemoteFile) -> Result<()> {
    let (mut furthest, mut stalls) = (file.metadata()?.len(), 0);
    let stopped = |at| {
        format!("the download stopped at {at} of {} bytes; start again to resume it", remote.size)
    };
    while let have = file.metadata()?.len()
        && have < remote.size
    {
        let reply = client.open(remote, have).with_context(|| stopped(have))?;
        let Err(error) = transfer(file, reply, remote).context("cannot write to the hub cache")?
        else {
            break;
        };
        let reached = file.metadata()?.len();
        stalls = if reached > furthest { 0 } else { stalls + 1 };
        furthest = furthest.max(reached);
        if stalls == MAX_STALLS {
            return Err(error.context(stopped(reached)));
        }
        tracing::warn!(file = remote.name, reached, "resuming the download: {error:#}");
        std::thread::sleep(Duration::from_millis(100 << stalls));
    }
    Ok(())
}

/// The outer error is the disk's and final. The inner one is the network's and worth a retry.
fn transfer(file: &mut File, reply: Response, remote: &RemoteFile) -> io::Result<Result<()>> {
    let mut have = file.metadata()?.len();
    if reply.status() != StatusCode::PARTIAL_CONTENT {
        file.set_len(0)?;
        have = 0;
    }
    let bar = progress::bytes(&remote.name, remote.size).with_position(have);
    bar.reset_eta();
    let mut body = bar.wrap_read(reply.take(remote.size - have));
    let mut buffer = vec![0; BUFFER_BYTES];
    while have < remote.size {
        match body.read(&mut buffer) {
            Ok(0) => return Ok(Err(anyhow!("the connection closed early"))),
            Ok(count) => {
                file.write_all(&buffer[..count])?;
                have += count as u64;
            }
            Err(error) => return Ok(Err(error.into())),
        }
    }
    Ok(Ok(()))
}

fn checksum(file: &mut File, remote: &RemoteFile) -> io::Result<String> {
    let mut hasher = digest::Context::new(&digest::SHA256);
    if remote.checksum.len() == 40 {
        hasher = digest::Context::new(&digest::SHA1_FOR_LEGACY_USE_ONLY);
        hasher.update(format!("blob {}\0", remote.size).as_bytes());
    }
    file.rewind()?;
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hex::encode(hasher.finish())),
            count => hasher.update(&buffer[..count]),
        }
    }
}
