//! A small process between the server and SGLang, so that no part of SGLang outlives either.
//!
//! Its stdin is a socket to the server. It reads an `Invocation`, answers with the child's pid, and at
//! last says how the child ended. One more byte asks for an orderly stop. The socket's end, which
//! even a server killed with SIGKILL brings about, kills the child.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{fs, thread};

use anyhow::Context;
use rustix::io::Errno;
use rustix::process::{
    Pid, Signal, WaitOptions, getpid, kill_process, kill_process_group, set_child_subreaper, wait,
};
use serde::{Deserialize, Serialize};

use crate::protocol;
use crate::sys::hide_io_uring;

const SWEEP: Duration = Duration::from_millis(10);

#[derive(Serialize, Deserialize)]
pub(super) struct Invocation {
    pub words: Vec<OsString>,
    /// To be removed at the end.
    pub folder: PathBuf,
    pub for_capture: bool,
}

/// The hidden subcommand.
pub fn keep() -> anyhow::Result<()> {
    let mut server = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let invocation: Invocation =
        protocol::read_frame(&mut server).context("only `snapserve serve` starts a keeper")?;
    let started = start(&invocation);
    let answer = started.as_ref().map(|child| child.as_raw_pid()).map_err(io::Error::to_string);
    // A server that is gone already shows below, as the socket's end.
    server.write_all(&protocol::encode(&answer)).ok();
    let Ok(child) = started else { return Ok(()) };

    let mut listening = server.try_clone()?;
    thread::spawn(move || {
        while listening.read_exact(&mut [0]).is_ok() {
            kill_process(child, Signal::TERM).ok();
        }
        kill_process(child, Signal::KILL).ok();
    });
    let status = reap_until(child);
    kill_process_group(child, Signal::KILL).ok();
    sweep();
    fs::remove_dir_all(invocation.folder).ok();
    server.write_all(&protocol::encode(&status?.to_string())).ok();
    Ok(())
}

fn start(invocation: &Invocation) -> io::Result<Pid> {
    // Orphans become this process's children, whatever group or session they have moved to.
    set_child_subreaper(Some(getpid()))?;
    // SGLang's event loop opens a ring wherever it can, even under UV_USE_IO_URING=0.
    if invocation.for_capture
        && let Err(error) = hide_io_uring()
    {
        eprintln!("cannot keep io_uring from SGLang, so CRIU may refuse it: {error}");
    }
    let (program, arguments) = invocation.words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    Ok(Pid::from_child(&command.args(arguments).stdin(Stdio::null()).process_group(0).spawn()?))
}

fn reap_until(child: Pid) -> io::Result<ExitStatus> {
    loop {
        match wait(WaitOptions::empty()) {
            Ok(Some((pid, status))) if pid == child => {
                return Ok(ExitStatus::from_raw(status.as_raw()));
            }
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

/// Kills children until none is left. Each death hands this process the next generation.
fn sweep() {
    while let Ok(reaped) = wait(WaitOptions::NOHANG) {
        if reaped.is_none() {
            let Some(children) = children() else { return };
            for child in children {
                kill_process(child, Signal::KILL).ok();
            }
            thread::sleep(SWEEP);
        }
    }
}

/// Nothing where /proc is another namespace's, whose numbers would name other processes.
fn children() -> Option<Vec<Pid>> {
    let me = getpid().as_raw_pid().to_string();
    fs::read_link("/proc/self").ok().filter(|seen| seen.as_os_str() == me.as_str())?;
    let child = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // The name before these fields may hold anything, brackets too.
        let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        (fields.split_whitespace().nth(1)? == me).then_some(pid)
    };
    Some(fs::read_dir("/proc").ok()?.flatten().filter_map(child).collect())
}
