//! How large buffers get their memory, are filled, and give it back.

#![allow(unsafe_code)]

use memmap2::{Advice, MmapMut, MmapOptions};

const HUGE_PAGE: usize = 2 << 20;

/// Gives every large buffer a mapping of its own, which ends with it. By default glibc soon keeps
/// them in a heap for each thread, where evicted pieces hold on to twice the RAM tier's budget.
pub fn map_large_buffers() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and only changes where later allocations are made.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}

/// glibc keeps freed pages for reuse, and a process image would hold them all.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer and may be called from any thread.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Zeros, of which only the pages that are written take memory.
pub fn scratch(bytes: usize) -> std::io::Result<MmapMut> {
    let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?;
    // A kernel without huge pages refuses.
    map.advise(Advice::NoHugePage).ok();
    Ok(map)
}

/// Like `concat`, in huge pages where it can.
pub fn gather<'a>(parts: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let parts: Vec<_> = parts.collect();
    let mut bytes = in_huge_pages(parts.iter().map(|part| part.len()).sum());
    parts.iter().for_each(|part| bytes.extend_from_slice(part));
    bytes
}

/// A buffer that has all its pages.
pub fn touched(length: usize) -> Vec<u8> {
    let mut bytes = in_huge_pages(length);
    // Zeros could be left to the kernel, which would put that off.
    bytes.resize(length, 1);
    bytes
}

/// Faulting in small pages takes longer than a copy into them.
fn in_huge_pages(capacity: usize) -> Vec<u8> {
    let mut bytes = Vec::<u8>::with_capacity(capacity);
    let skipped = bytes.as_ptr().align_offset(HUGE_PAGE);
    let length = bytes.capacity().saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if length > 0 {
        // SAFETY: the range lies within the buffer, and the advice changes no contents.
        unsafe {
            let start = bytes.as_mut_ptr().add(skipped).cast();
            // A kernel without huge pages refuses, which costs only time.
            rustix::mm::madvise(start, length, rustix::mm::Advice::LinuxHugepage).ok();
        }
    }
    bytes
}

/// Like `copy_from_slice`, without first reading the target into the CPU's cache. `memcpy` does that
/// only for a single copy of many megabytes.
#[cfg(target_arch = "x86_64")]
pub fn copy_uncached(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::*;

    assert_eq!(to.len(), from.len());
    // SAFETY: any bytes are valid vectors, `from` has as many, and every x86-64 CPU has these
    // instructions. The fence comes before any other use of `to`.
    unsafe {
        let (head, lines, tail) = to.align_to_mut::<[__m128i; 4]>();
        head.copy_from_slice(&from[..head.len()]);
        tail.copy_from_slice(&from[from.len() - tail.len()..]);
        for (line, from) in lines.iter_mut().zip(from[head.len()..].chunks_exact(64)) {
            _mm_prefetch::<_MM_HINT_T0>(from.as_ptr().wrapping_add(1024).cast());
            for (to, from) in line.iter_mut().zip(from.chunks_exact(16)) {
                _mm_stream_si128(to, _mm_loadu_si128(from.as_ptr().cast()));
            }
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn copy_uncached(to: &mut [u8], from: &[u8]) {
    to.copy_from_slice(from)
}

#[test]
fn an_uncached_copy_is_whole_at_any_offset_and_length() {
    let from = Vec::from_iter(1..=255);
    for (start, length) in (0..17).flat_map(|start| (0..255).map(move |length| (start, length))) {
        let mut to = [0; 300];
        copy_uncached(&mut to[start..][..length], &from[..length]);
        assert_eq!(
            to[..],
            [&vec![0; start], &from[..length], &vec![0; 300 - start - length]].concat()
        );
    }
}
