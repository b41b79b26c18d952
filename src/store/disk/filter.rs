//! A Bloom filter of fixed size over the prefix keys, so that a miss asks no index. It may say
//! yes wrongly, and says nothing but yes until it has been filled.

use parking_lot::Mutex;

use crate::domain::Result;
use crate::store::format::Key;

const WORDS: usize = 1 << 18;

#[derive(Default)]
pub struct Filter(Mutex<Bits>);

#[derive(Default)]
struct Bits {
    current: Option<Vec<u64>>,
    next: Option<Vec<u64>>,
    /// Keys since the last filling. Removed ones stay in, so it must be filled afresh at times.
    added: usize,
}

/// Keys are hashes already.
fn place(Key(key): Key) -> (usize, u64) {
    let word = u32::from_le_bytes([key[0], key[1], key[2], key[3]]) as usize % WORDS;
    (word, key[4..8].iter().fold(0, |mask, bit| mask | 1 << (bit % 64)))
}

impl Filter {
    pub fn may_hold(&self, key: Key) -> bool {
        let (word, mask) = place(key);
        self.0.lock().current.as_ref().is_none_or(|words| words[word] & mask == mask)
    }

    /// To be called once the keys can be found by a refill.
    pub fn add(&self, keys: &[Key]) {
        let bits = &mut *self.0.lock();
        bits.added += keys.len();
        for words in [&mut bits.current, &mut bits.next].into_iter().flatten() {
            keys.iter().map(|&key| place(key)).for_each(|(word, mask)| words[word] |= mask);
        }
    }

    /// Starts afresh from what `add_all` adds, if the filter is empty or has grown too full.
    pub fn refill_if_stale(&self, add_all: impl FnOnce() -> Result<()>) -> Result<()> {
        if matches!(&*self.0.lock(), Bits { current: Some(_), added, .. } if *added <= 2 * WORDS) {
            return Ok(());
        }
        self.0.lock().next = Some(vec![0; WORDS]);
        let outcome = add_all();
        let mut bits = self.0.lock();
        let filled = bits.next.take();
        if outcome.is_ok() {
            *bits = Bits { current: filled, next: None, added: 0 };
        }
        outcome
    }
}
