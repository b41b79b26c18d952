//! Memory that two processes map. Only one of them uses a view at a time; their messages say which.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::slice;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, memfd_create};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::param::page_size;

/// An anonymous, sparse file: only the pages that are written take memory.
#[derive(Clone)]
pub struct SharedMemory(Arc<File>);

impl SharedMemory {
    /// Makes the file and hands it to the other end of the socket.
    pub fn offer(socket: &UnixStream) -> io::Result<Self> {
        let file = File::from(memfd_create("snapserve-state", MemfdFlags::CLOEXEC)?);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let descriptors = [file.as_fd()];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(Self(file.into()))
    }

    pub fn accept(socket: &UnixStream) -> io::Result<Self> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        descriptor
            .map(|fd| Self(Arc::new(fd.into())))
            .ok_or_else(|| io::Error::other("no shared memory was offered"))
    }

    /// Maps whole pages from `offset`, which starts one. The file grows to hold them.
    pub fn view(&self, offset: usize, bytes: usize) -> io::Result<View> {
        let bytes = bytes.max(1).next_multiple_of(page_size());
        let end = (offset + bytes) as u64;
        if self.0.metadata()?.len() < end {
            self.0.set_len(end)?;
        }
        let map = MmapOptions::new().offset(offset as u64).len(bytes).map_raw(&*self.0)?;
        Ok(View { map: map.into(), file: self.0.clone(), offset, range: 0..bytes })
    }

    /// A view of each of these places, which must not overlap. They share one mapping.
    pub fn views(&self, places: &[Range<usize>]) -> io::Result<Vec<View>> {
        let mut ordered = Vec::from_iter(places.iter().filter(|place| !place.is_empty()));
        ordered.sort_by_key(|place| place.start);
        if !ordered.is_sorted_by(|earlier, later| earlier.end <= later.start) {
            return Err(io::Error::other("two views of shared memory overlap"));
        }
        let first = ordered.first().map_or(0, |it| it.start / page_size() * page_size());
        let map = self.view(first, ordered.last().map_or(0, |it| it.end - first))?.map;
        let view = |place: &Range<usize>| {
            let start = if place.is_empty() { 0 } else { place.start - first };
            View {
                map: map.clone(),
                file: self.0.clone(),
                offset: first,
                range: start..start + place.len(),
            }
        };
        Ok(places.iter().map(view).collect())
    }

    /// Gives every page back to the system.
    pub fn discard(&self) -> io::Result<()> {
        let mut all = self.view(0, self.0.metadata()?.len() as usize)?;
        all.discard(0..all.len());
        Ok(())
    }
}

pub struct View {
    map: Arc<MmapRaw>,
    file: Arc<File>,
    /// Where the map begins in the file.
    offset: usize,
    range: Range<usize>,
}

impl View {
    /// Gives the whole pages within these bytes back to the system. They read as zeros afterwards.
    pub fn discard(&mut self, bytes: Range<usize>) {
        let start = (self.range.start + bytes.start).next_multiple_of(page_size());
        let end = self.range.end.min(self.range.start + bytes.end) / page_size() * page_size();
        // Not `madvise`, which QEMU's user mode ignores while it reports success.
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let remove =
            || fallocate(&self.file, hole, (self.offset + start) as u64, (end - start) as u64);
        if let Some(Err(error)) = (start < end).then(remove) {
            tracing::warn!(%error, "cannot give back shared memory");
        }
    }

    /// Like `discard`, and clears the bytes that share a page with others too.
    pub fn zero(&mut self, bytes: Range<usize>) {
        let edge = page_size().min(bytes.len());
        self[bytes.start..][..edge].fill(0);
        self[bytes.end - edge..][..edge].fill(0);
        self.discard(bytes);
    }
}

impl Deref for View {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped, the file never shrinks, and the other process stays out of
        // a view while this one holds it.
        unsafe { slice::from_raw_parts(self.map.as_ptr().add(self.range.start), self.range.len()) }
    }
}

impl DerefMut for View {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and no other view of this mapping overlaps it.
        unsafe {
            slice::from_raw_parts_mut(self.map.as_mut_ptr().add(self.range.start), self.range.len())
        }
    }
}
