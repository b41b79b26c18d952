//! Joins the targets in `src/fuzz.rs` to libFuzzer, and holds each to its bound on memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use snapserve::fuzz::Target;

/// A byte of JSON can become a value of 72, in a list with room to grow, of which a target holds
/// several copies. A length that is taken on trust costs far more.
const BYTES_A_BYTE: usize = 1024;

#[macro_export]
macro_rules! target {
    ($target:ident) => {
        libfuzzer_sys::fuzz_target!(
            init: $crate::sow(&snapserve::fuzz::$target, env!("CARGO_BIN_NAME")),
            |input: &[u8]| $crate::run(&snapserve::fuzz::$target, input)
        );
    };
}

/// Writes the seeds where `cargo fuzz run` looks for them, which it does after this.
pub fn sow(target: &Target, name: &str) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(name);
    fs::create_dir_all(&corpus).unwrap();
    for (index, seed) in target.seeds().iter().enumerate() {
        // Unmeasured, so that what a target sets up once is not counted against an input.
        assert!(target.run(seed), "seed {index} is refused");
        fs::write(corpus.join(format!("seed-{index}")), seed).unwrap();
    }
}

pub fn run(target: &Target, input: &[u8]) {
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    target.run(input);
    let used = PEAK.load(Relaxed) - before;
    let allowed = target.fixed_bytes + BYTES_A_BYTE * input.len();
    assert!(used <= allowed, "an input of {} bytes took {used} bytes of memory", input.len());
}

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

/// libFuzzer's own limit on allocations needs a sanitizer, and so a nightly compiler.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        unsafe { System.dealloc(pointer, layout) }
    }
}
