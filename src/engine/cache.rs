//! The engine's caches in shared memory. They take pages as tokens arrive, and their rows are read
//! and written where they lie. A place in them is a range of the shared file.

use std::cell::RefCell;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;

use crate::sys::{SharedMemory, View};

type Allocate = extern "C" fn(usize) -> *mut c_void;
type Note = extern "C" fn(*const c_void, usize) -> bool;

unsafe extern "C" {
    fn snapserve_cache_hooks(allocate: Option<Allocate>, note: Note);
}

thread_local! {
    static ALLOCATING: RefCell<Option<(SharedMemory, Cache)>> = const { RefCell::new(None) };
    /// Addresses.
    static NOTED: RefCell<Option<Vec<Range<usize>>>> = const { RefCell::new(None) };
}

#[derive(Default)]
pub struct Cache {
    /// Each with its offset in the file.
    buffers: Vec<(usize, View)>,
}

impl Cache {
    /// The caches of the context that `make` makes. The same context gets the same places again.
    pub(super) fn collect<T>(memory: &SharedMemory, make: impl FnOnce() -> T) -> (T, Self) {
        ALLOCATING.set(Some((memory.clone(), Self::default())));
        // SAFETY: only this thread loads models and makes contexts.
        unsafe { snapserve_cache_hooks(Some(allocate), note) };
        let made = make();
        // SAFETY: as above.
        unsafe { snapserve_cache_hooks(None, note) };
        (made, ALLOCATING.take().expect("set above").1)
    }

    /// Where the file is free for other uses.
    pub fn end(&self) -> usize {
        self.buffers.last().map_or(0, |(offset, view)| offset + view.len())
    }

    /// The places that a save or a load would have copied, in order. It moves only its headers.
    pub(super) fn note<T>(&self, transfer: impl FnOnce() -> T) -> (T, Vec<Range<usize>>) {
        NOTED.set(Some(Vec::new()));
        let outcome = transfer();
        let place = |addresses: Range<usize>| {
            self.buffers.iter().find_map(|(offset, view)| {
                let start = addresses.start.checked_sub(view.as_ptr().addr())?;
                (start < view.len()).then_some(offset + start..offset + start + addresses.len())
            })
        };
        (outcome, NOTED.take().into_iter().flatten().flat_map(place).collect())
    }

    pub fn bytes(&mut self, place: Range<usize>) -> &mut [u8] {
        let (view, within) = self.find(place);
        &mut view[within]
    }

    pub fn discard(&mut self, place: Range<usize>) {
        let (view, within) = self.find(place);
        view.discard(within)
    }

    pub fn zero(&mut self, place: Range<usize>) {
        let (view, within) = self.find(place);
        view.zero(within)
    }

    /// Gives back every buffer but those that hold one of these offsets.
    pub fn discard_all_but(&mut self, kept: &[usize]) {
        for (offset, view) in &mut self.buffers {
            if !kept.iter().any(|kept| (*offset..*offset + view.len()).contains(kept)) {
                view.discard(0..view.len());
            }
        }
    }

    fn find(&mut self, place: Range<usize>) -> (&mut View, Range<usize>) {
        let after = self.buffers.partition_point(|(offset, _)| *offset <= place.start);
        let (offset, view) = &mut self.buffers[after - 1];
        (view, place.start - *offset..place.end - *offset)
    }
}

extern "C" fn allocate(size: usize) -> *mut c_void {
    ALLOCATING.with_borrow_mut(|allocating| {
        let Some((memory, cache)) = allocating else { return ptr::null_mut() };
        let offset = cache.end();
        let Ok(mut view) = memory.view(offset, size) else { return ptr::null_mut() };
        let base = view.as_mut_ptr().cast();
        cache.buffers.push((offset, view));
        base
    })
}

extern "C" fn note(bytes: *const c_void, size: usize) -> bool {
    let addresses = bytes.addr()..bytes.addr() + size;
    NOTED.with_borrow_mut(|noted| noted.as_mut().map(|all| all.push(addresses)).is_some())
}
