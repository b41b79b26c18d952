//! The few file operations that durability rests on, behind a seam that tests can fail.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// A read starts on one. Some AMD CPUs copy five times slower to 16 bytes past the start of a page,
/// which is where a large allocation begins.
const CACHE_LINE: usize = 64;
/// One write of many megabytes gets huge pages for its cache. A virtual machine gives those back to
/// its host while they are free, and takes several times as long to fill them.
const WRITE_BYTES: usize = 256 << 10;

pub trait Files: Send + Sync {
    /// Makes a private file, or replaces one's contents. Nothing is durable before `sync`.
    fn write(&self, path: &Path, parts: &[&[u8]]) -> io::Result<()>;
    /// Makes a file's contents, or a folder's entries, durable.
    fn sync(&self, path: &Path) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Succeeds if the file is absent.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Gives the file's bytes within `buffer`, which only ever grows.
    fn read<'a>(&self, path: &Path, buffer: &'a mut Vec<u8>) -> io::Result<&'a mut [u8]>;
}

pub struct RealFiles;

pub fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).create(true).mode(0o600);
    options
}

impl Files for RealFiles {
    fn write(&self, path: &Path, parts: &[&[u8]]) -> io::Result<()> {
        let mut file = private().truncate(true).open(path)?;
        parts.iter().flat_map(|part| part.chunks(WRITE_BYTES)).try_for_each(|it| file.write_all(it))
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        match fs::remove_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other,
        }
    }

    fn read<'a>(&self, path: &Path, buffer: &'a mut Vec<u8>) -> io::Result<&'a mut [u8]> {
        let mut file = File::open(path)?;
        let length = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        let room = length.saturating_add(CACHE_LINE);
        if buffer.len() < room {
            buffer.try_reserve_exact(room - buffer.len())?;
            buffer.resize(room, 0);
        }
        let start = buffer.as_ptr().align_offset(CACHE_LINE);
        let bytes = &mut buffer[start..][..length];
        file.read_exact(bytes).map(|()| bytes)
    }
}
