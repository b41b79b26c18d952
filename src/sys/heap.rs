//! How large buffers get their memory, and give it back.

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

/// Like `concat`, in huge pages where it can: faulting in small ones takes longer than the copy.
pub fn gather<'a>(parts: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let parts: Vec<_> = parts.collect();
    let mut bytes = Vec::<u8>::with_capacity(parts.iter().map(|part| part.len()).sum());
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
    parts.iter().for_each(|part| bytes.extend_from_slice(part));
    bytes
}
