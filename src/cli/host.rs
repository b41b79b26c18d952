//! The facts about this machine that resolution is given, so that it need not look for them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use crate::config::Host;

pub fn facts() -> Host {
    let home = env::home_dir().filter(|home| home.is_absolute());
    let folder = |variable, usual| {
        let chosen = env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
        chosen.or_else(|| Some(home.as_ref()?.join(usual)))
    };
    Host {
        cores: cores(),
        memory_bytes: [installed_memory(), cgroup_limit()].into_iter().flatten().min(),
        data_home: folder("XDG_DATA_HOME", ".local/share"),
        cache_home: folder("XDG_CACHE_HOME", ".cache"),
        home,
    }
}

/// Two threads on one core only contend for its vector units.
fn cores() -> u32 {
    // This already honours the affinity mask and the cgroup's CPU quota.
    let allowed = thread::available_parallelism().map_or(1, usize::from);
    physical_cores().map_or(allowed, |physical| physical.min(allowed)) as u32
}

fn physical_cores() -> Option<usize> {
    let mut cores = HashSet::new();
    for range in field("/proc/self/status", "Cpus_allowed_list:")?.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        for cpu in first.parse::<u32>().ok()?..=last.parse().ok()? {
            // An allowed CPU may be offline, and then has no topology.
            let siblings =
                format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            cores.extend(fs::read_to_string(siblings));
        }
    }
    (!cores.is_empty()).then_some(cores.len())
}

fn installed_memory() -> Option<u64> {
    let kibibytes: u64 = field("/proc/meminfo", "MemTotal:")?.strip_suffix(" kB")?.parse().ok()?;
    Some(kibibytes << 10)
}

fn cgroup_limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    tightest_limit(Path::new("/sys/fs/cgroup"), &groups)
}

/// Of the cgroups listed and those above them. Past `memory.high` a process lives, but crawls.
fn tightest_limit(root: &Path, groups: &str) -> Option<u64> {
    let limits = [
        ("::/", "", "memory.max"),
        ("::/", "", "memory.high"),
        (":memory:/", "memory", "memory.limit_in_bytes"),
    ];
    let files = limits.into_iter().flat_map(|(mark, folder, file)| {
        let group = groups.lines().find_map(|line| Some(line.split_once(mark)?.1));
        let above = Path::new(group.unwrap_or_default()).ancestors();
        above.map(move |group| root.join(folder).join(group).join(file))
    });
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

fn field(file: &str, prefix: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(prefix)?.trim().to_owned()))
}

#[test]
fn the_memory_limit_is_the_tightest_of_any_kind_above_this_process() {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir_all(root.path().join("pod/app")).unwrap();
    for (file, text, tightest) in [
        ("pod/app/memory.max", "max\n", None),
        ("pod/memory.max", "900\n", Some(900)),
        ("pod/app/memory.high", "700\n", Some(700)),
    ] {
        fs::write(root.path().join(file), text).unwrap();
        assert_eq!(tightest_limit(root.path(), "0::/pod/app\n"), tightest);
    }
}
