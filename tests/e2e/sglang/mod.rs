//! SGLang as the worker. A real one is slow to start, so most tests front a stand-in.

mod capture;
mod conversations;
mod launch;
mod lifecycle;
mod proxy;
mod real;
mod stand_in;

use std::fs;

use rustix::process::Pid;

use crate::support::{Launch, Model, dev_cache};

const ON_THE_CPU: &str = "--device cpu --attention-backend torch_native \
    --disable-overlap-schedule --max-total-tokens 4096 --sleep-on-idle";

fn python_command(words: &[&str]) -> String {
    let python = dev_cache().join("python/bin/python");
    shlex::try_join([python.to_str().unwrap()].iter().chain(words).copied()).unwrap()
}

/// A launch whose worker is the tests' Python with these words.
fn fronting(model: &str, words: &[&str]) -> Launch {
    Launch::model_path(model)
        .set("--worker", "sglang")
        .set("--worker-command", python_command(words))
}

/// A real SGLang on the CPU, with `more` arguments.
fn stock(model: Model, more: &str) -> Launch {
    fronting(&model.path(), &["-m", "sglang.launch_server"])
        .set("--worker-args", format!("{ON_THE_CPU} --model-impl transformers {more}"))
        // More threads would only contend with the other tests.
        .env("OMP_NUM_THREADS", "1")
}

/// A process's state and parent, unless it is gone.
fn state_and_parent(pid: Pid) -> Option<(String, Option<Pid>)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit(')').next()?.split_whitespace();
    Some((fields.next()?.into(), Pid::from_raw(fields.next()?.parse().ok()?)))
}

fn living(pids: &[Pid]) -> Vec<Pid> {
    let lives = |pid: &Pid| state_and_parent(*pid).is_some_and(|(state, _)| state != "Z");
    pids.iter().copied().filter(lives).collect()
}

fn descendants(ancestor: Pid) -> Vec<Pid> {
    let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
    let all = names.filter_map(|name| Pid::from_raw(name.to_str()?.parse().ok()?));
    let parent = |pid: &Pid| state_and_parent(*pid)?.1;
    all.filter(|pid| std::iter::successors(parent(pid), parent).any(|up| up == ancestor)).collect()
}

/// The local address and the state of each TCP socket that these processes hold, as /proc has them.
fn tcp_sockets(pids: &[Pid]) -> Vec<(String, String)> {
    let descriptors = pids.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd"))).flatten();
    let held: Vec<_> = descriptors.flatten().flat_map(|fd| fs::read_link(fd.path())).collect();
    let tables: String =
        ["/proc/net/tcp", "/proc/net/tcp6"].iter().flat_map(fs::read_to_string).collect();
    let rows = tables.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| held.contains(&format!("socket:[{}]", row[9]).into()))
        .map(|row| (row[1].split(':').next().unwrap().into(), row[3].into()))
        .collect()
}

const LOOPBACK: &str = "0100007F";
const LISTENING: &str = "0A";
