//! The model cache: converted files, and notes that only save time. Any of it may be deleted.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// File times are coarse: a file this young could change again without its times changing.
const SETTLED_AFTER_SECONDS: i64 = 2;
/// Long enough for another server to download or convert a large model.
const LOCK_DEADLINE: Duration = Duration::from_secs(6 * 3600);

/// Changes whenever a file's contents may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Stat {
    device: u64,
    inode: u64,
    pub size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
}

impl Stat {
    pub fn of(path: &Path) -> Result<Self> {
        let found = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self::from(found))
    }

    fn is_settled(&self) -> bool {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        now.as_secs() as i64 - self.changed.0 > SETTLED_AFTER_SECONDS
    }
}

impl From<Metadata> for Stat {
    fn from(file: Metadata) -> Self {
        Self {
            device: file.dev(),
            inode: file.ino(),
            size: file.size(),
            modified: (file.mtime(), file.mtime_nsec()),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }
}

pub struct Cache {
    dir: PathBuf,
}

impl Cache {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.into() }
    }

    pub fn converted(&self, key: blake3::Hash) -> PathBuf {
        self.dir.join("converted").join(format!("{key}.gguf"))
    }

    /// What `compute` makes of these files, computed again only once one of them has changed.
    pub fn remembered<T: Serialize + DeserializeOwned>(
        &self,
        topic: &str,
        files: &[(PathBuf, Stat)],
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let stats: Vec<_> = files.iter().map(|(_, stat)| stat).collect();
        let key = format!("{topic} {}", serde_json::to_string(&stats)?);
        if let Some(known) = self.recall(&key) {
            return Ok(known);
        }
        let settled = stats.iter().all(|stat| stat.is_settled());
        let value = compute()?;
        ensure_unchanged(files)?;
        if settled {
            self.note(&key, &value);
        }
        Ok(value)
    }

    pub fn recall<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_slice(&fs::read(self.note_path(key)).ok()?).ok()
    }

    /// A note that cannot be written costs time at the next start, and nothing else.
    pub fn note(&self, key: &str, value: &impl Serialize) {
        let bytes = serde_json::to_vec(value).map_err(io::Error::from);
        if let Err(error) = bytes.and_then(|bytes| replace(&self.note_path(key), &bytes)) {
            tracing::warn!(dir = ?self.dir, %error, "cannot write to the model cache");
        }
    }

    fn note_path(&self, key: &str) -> PathBuf {
        self.dir.join("notes").join(format!("{}.json", blake3::hash(key.as_bytes())))
    }
}

pub fn ensure_unchanged(files: &[(PathBuf, Stat)]) -> Result<()> {
    for (path, stat) in files {
        ensure!(
            Stat::of(path)? == *stat,
            "{} changed while it was being read; start again once it is complete",
            path.display()
        );
    }
    Ok(())
}

/// Writes a small file so that readers see the old contents or the new.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let mut file = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o666))
        .tempfile_in(make_parent(path)?)?;
    file.write_all(bytes)?;
    file.persist(path)?;
    Ok(())
}

pub fn make_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent)?;
    Ok(parent)
}

/// Excludes other processes until the file is dropped, or this process dies.
pub fn lock(path: &Path) -> Result<File> {
    let file = make_parent(path)
        .and_then(|_| File::options().append(true).create(true).open(path))
        .with_context(|| format!("cannot write {}; the cache must be writable", path.display()))?;
    let mut waiting_since = None;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
        }
        let since = waiting_since.get_or_insert_with(|| {
            tracing::info!("waiting for another process that is preparing the same model");
            Instant::now()
        });
        ensure!(since.elapsed() < LOCK_DEADLINE, "another process still holds {}", path.display());
        std::thread::sleep(Duration::from_millis(100));
    }
}
