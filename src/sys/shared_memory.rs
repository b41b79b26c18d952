//! Memory that two processes map. Only one of them uses a window at a time; their messages say which.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use memmap2::{MmapMut, MmapOptions, UncheckedAdvice};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

/// An anonymous, sparse file: only the pages that are written take memory.
pub struct SharedMemory(File);

impl SharedMemory {
    /// Makes the file and hands it to the other end of the socket.
    pub fn offer(socket: &UnixStream) -> io::Result<Self> {
        let file = File::from(memfd_create("snapserve-state", MemfdFlags::CLOEXEC)?);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let descriptors = [file.as_fd()];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(Self(file))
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
            .map(|fd| Self(fd.into()))
            .ok_or_else(|| io::Error::other("no shared memory was offered"))
    }

    /// Maps `count` windows of `bytes` each. Both ends must ask for the same.
    pub fn windows(self, count: usize, bytes: usize) -> io::Result<Vec<Window>> {
        let bytes = bytes.next_multiple_of(rustix::param::page_size());
        self.0.set_len((count * bytes) as u64)?;
        let map = |index: usize| {
            // SAFETY: the file never shrinks, and the other process stays out of a window while this one holds it.
            unsafe { MmapOptions::new().offset((index * bytes) as u64).len(bytes).map_mut(&self.0) }
        };
        (0..count).map(|index| map(index).map(Window)).collect()
    }
}

pub struct Window(MmapMut);

impl Window {
    /// Gives the pages from `offset` on back to the system. They read as zeros afterwards.
    pub fn discard(&mut self, offset: usize) -> io::Result<()> {
        // SAFETY: `&mut self` shows that nothing borrows the bytes that change.
        unsafe {
            self.0.unchecked_advise_range(UncheckedAdvice::Remove, offset, self.len() - offset)
        }
    }
}

impl Deref for Window {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for Window {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}
