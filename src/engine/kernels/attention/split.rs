//! Shares one attention operation among the engine's threads, none of which waits for another.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::block::{Operands, Scratch, Sums, Tile};
use super::vector::{BAND, BLOCK};

/// Enough rows to repay fetching a block, and few enough to stay in the cache.
const TILE_ROWS: usize = 16 * BAND;
/// With no more rows than this to a key head, threads share out the keys instead of the rows.
const FEW_ROWS: usize = 3 * BAND;

/// Takes the result for a slot, a token and a head.
pub type Sink<'a> = &'a dyn Fn([usize; 3], &[f32]);

/// What the threads of one operation share. The last to leave makes it ready for the next.
#[derive(Default)]
pub struct WorkSplit {
    next_task: AtomicUsize,
    left: Mutex<Vec<PartialSums>>,
}

/// The sums that one thread made but could not merge.
#[derive(Default)]
struct PartialSums {
    sums: Sums,
    /// The tile, the block and the first row in `sums`.
    parts: Vec<(usize, usize, usize)>,
}

impl WorkSplit {
    /// Each of `threads` threads calls this once. `sink` gets every row once, from any of them.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn work(&self, operands: &Operands<'_>, threads: usize, sink: Sink<'_>) {
        let rows = operands.queries.counts[0] * operands.group();
        let share = if rows > FEW_ROWS {
            // As many tiles for each thread, so that they finish together.
            let height = rows.div_ceil(rows.div_ceil(TILE_ROWS).next_multiple_of(threads));
            self.take_tiles(operands, &tiles(operands, height.next_multiple_of(BAND)), sink);
            PartialSums::default()
        } else {
            self.take_blocks(operands, &tiles(operands, rows))
        };
        if let Some(shares) = self.leave(share, threads).filter(|_| rows <= FEW_ROWS) {
            merge(operands, &tiles(operands, rows), &shares, sink);
        }
    }

    fn tasks(&self, count: usize) -> impl Iterator<Item = usize> {
        std::iter::repeat_with(|| self.next_task.fetch_add(1, Relaxed))
            .take_while(move |&task| task < count)
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    fn take_tiles(&self, operands: &Operands<'_>, tiles: &[Tile], sink: Sink<'_>) {
        let (mut scratch, width) = (Scratch::new(operands), operands.values.width);
        let mut part = Sums::default();
        for tile in self.tasks(tiles.len()).map(|task| &tiles[task]) {
            let mut whole = Sums::default();
            whole.resize(tile.rows.len(), width);
            for block in 0..operands.keys.counts[0] / BLOCK {
                part.resize(0, width);
                scratch.expect(std::slice::from_ref(tile), block + 1);
                if scratch.attend(tile, block, &mut part) {
                    whole.merge(&part, 0, width);
                }
            }
            deliver(operands, tile, whole, sink);
        }
    }

    /// A task is one block of one slot with all its heads, which lie side by side in memory.
    #[target_feature(enable = "avx2,fma,f16c")]
    fn take_blocks(&self, operands: &Operands<'_>, tiles: &[Tile]) -> PartialSums {
        let (mut scratch, mut share) = (Scratch::new(operands), PartialSums::default());
        let [keys, heads, slots] = operands.keys.counts;
        let blocks = keys / BLOCK;
        let tasks = self.tasks(slots * blocks).map(|task| (task / blocks, task % blocks));
        let mut tasks = tasks.peekable();
        while let Some((slot, block)) = tasks.next() {
            if let Some(&(slot, block)) = tasks.peek() {
                scratch.expect(&tiles[slot * heads..][..heads], block);
            }
            for (index, tile) in tiles.iter().enumerate().skip(slot * heads).take(heads) {
                let first = share.sums.rows();
                if scratch.attend(tile, block, &mut share.sums) {
                    share.parts.push((index, block, first));
                }
            }
        }
        share
    }

    /// Gives every share to the last thread.
    fn leave(&self, share: PartialSums, threads: usize) -> Option<Vec<PartialSums>> {
        let mut left = self.left.lock().unwrap();
        left.push(share);
        (left.len() == threads).then(|| {
            self.next_task.store(0, Relaxed);
            std::mem::take(&mut *left)
        })
    }
}

fn tiles(operands: &Operands<'_>, height: usize) -> Vec<Tile> {
    let [_, key_heads, slots] = operands.keys.counts;
    let rows = operands.queries.counts[0] * operands.group();
    // Later tokens see more keys, and the longest tasks should start first.
    let starts = (0..rows).step_by(height).rev();
    let tiles = starts.flat_map(|start| {
        (0..slots * key_heads).map(move |index| Tile {
            slot: index / key_heads,
            key_head: index % key_heads,
            rows: start..rows.min(start + height),
        })
    });
    tiles.collect()
}

#[target_feature(enable = "avx2,fma,f16c")]
fn merge(operands: &Operands<'_>, tiles: &[Tile], shares: &[PartialSums], sink: Sink<'_>) {
    let (blocks, width) = (operands.keys.counts[0] / BLOCK, operands.values.width);
    let mut parts = vec![None; tiles.len() * blocks];
    for share in shares {
        for &(tile, block, first) in &share.parts {
            parts[tile * blocks + block] = Some((&share.sums, first));
        }
    }
    for (tile, parts) in tiles.iter().zip(parts.chunks(blocks)) {
        let mut whole = Sums::default();
        whole.resize(tile.rows.len(), width);
        for &(sums, first) in parts.iter().flatten() {
            whole.merge(sums, first, width);
        }
        deliver(operands, tile, whole, sink);
    }
}

fn deliver(operands: &Operands<'_>, tile: &Tile, mut sums: Sums, sink: Sink<'_>) {
    for ((token, head), row) in operands.places(tile).zip(sums.averages(operands.values.width)) {
        sink([tile.slot, token, head], row);
    }
}
