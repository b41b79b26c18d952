//! The few file operations that durability rests on, behind a seam that tests can fail.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

pub trait Files: Send + Sync {
    /// Makes a private file, or replaces one's contents. Nothing is durable before `sync`.
    fn write(&self, path: &Path, parts: &[&[u8]]) -> io::Result<()>;
    /// Makes a file's contents, or a folder's entries, durable.
    fn sync(&self, path: &Path) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Succeeds if the file is absent.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Fills the start of `buffer`, which only ever grows, and gives the file's length.
    fn read(&self, path: &Path, buffer: &mut Vec<u8>) -> io::Result<usize>;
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
        parts.iter().try_for_each(|part| file.write_all(part))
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

    fn read(&self, path: &Path, buffer: &mut Vec<u8>) -> io::Result<usize> {
        let mut file = File::open(path)?;
        let length = usize::try_from(file.metadata()?.len()).map_err(io::Error::other)?;
        if buffer.len() < length {
            buffer.try_reserve_exact(length - buffer.len())?;
            buffer.resize(length, 0);
        }
        file.read_exact(&mut buffer[..length])?;
        Ok(length)
    }
}
