//! The few file operations that durability rests on, behind a seam that tests can fail.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, OFlags, fallocate};

/// A read starts on one. Some AMD CPUs copy five times slower to 16 bytes past the start of a page,
/// which is where a large allocation begins.
const CACHE_LINE: usize = 64;
/// One write of many megabytes gets huge pages for its cache. A virtual machine gives those back to
/// its host while they are free, and takes several times as long to fill them.
const WRITE_BYTES: usize = 256 << 10;
/// A write past the page cache starts and ends on multiples of this, in its file and in memory.
const BLOCK: usize = 4 << 10;
pub const DIRECT_WRITE_BYTES: usize = 2 << 20;

pub trait Files: Send + Sync {
    /// Makes a private file, or replaces one's contents. Nothing is durable before `sync`.
    fn write(&self, path: &Path, parts: &[&[u8]]) -> io::Result<()>;
    /// The same past the page cache, whose fresh pages can cost more than the disk does. `buffer`
    /// only ever grows.
    fn write_directly(
        &self,
        path: &Path,
        parts: &[&[u8]],
        _buffer: &mut Vec<u8>,
    ) -> io::Result<()> {
        self.write(path, parts)
    }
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

    fn write_directly(&self, path: &Path, parts: &[&[u8]], buffer: &mut Vec<u8>) -> io::Result<()> {
        match write_blocks(path, parts, aligned(buffer, DIRECT_WRITE_BYTES, BLOCK)?) {
            // The file system does not offer it.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => self.write(path, parts),
            outcome => outcome,
        }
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
        let bytes = aligned(buffer, length, CACHE_LINE)?;
        file.read_exact(bytes).map(|()| bytes)
    }
}

fn aligned(buffer: &mut Vec<u8>, length: usize, alignment: usize) -> io::Result<&mut [u8]> {
    let room = length.saturating_add(alignment);
    if buffer.len() < room {
        buffer.try_reserve_exact(room - buffer.len())?;
        buffer.resize(room, 0);
    }
    let start = buffer.as_ptr().align_offset(alignment);
    Ok(&mut buffer[start..][..length])
}

fn write_blocks(path: &Path, parts: &[&[u8]], blocks: &mut [u8]) -> io::Result<()> {
    let mut file =
        private().truncate(true).custom_flags(OFlags::DIRECT.bits() as i32).open(path)?;
    let length: usize = parts.iter().map(|part| part.len()).sum();
    // It only saves time, and not every file system offers it.
    fallocate(&file, FallocateFlags::empty(), 0, length.next_multiple_of(BLOCK) as u64).ok();
    let mut filled = 0;
    for mut part in parts.iter().copied() {
        while !part.is_empty() {
            filled += part.read(&mut blocks[filled..])?;
            if filled == blocks.len() {
                file.write_all(blocks)?;
                filled = 0;
            }
        }
    }
    // The buffer may hold another tenant's bytes.
    let last = &mut blocks[..filled.next_multiple_of(BLOCK)];
    last[filled..].fill(0);
    file.write_all(last)?;
    file.set_len(length as u64)
}

#[test]
fn a_direct_write_has_the_bytes_of_its_parts_whatever_their_lengths() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let mut buffer = Vec::new();
    for length in [2 * DIRECT_WRITE_BYTES + 5, DIRECT_WRITE_BYTES - 88, BLOCK, 0] {
        let payload = Vec::from_iter((0..length).map(|at| (at % 251) as u8));
        let parts = [&[7; 88][..], &payload];
        RealFiles.write_directly(&path, &parts, &mut buffer).unwrap();
        assert!(fs::read(&path).unwrap() == parts.concat(), "{length}");
    }
}
