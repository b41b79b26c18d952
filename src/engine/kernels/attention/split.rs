//! Shares one attention operation among the engine's threads, none of which waits for another.

use std::sync::Mutex;

use super::block::{Operands, Scratch, Sums, Tile};
use super::vector::{BAND, BLOCK};
use crate::engine::kernels::Shared;
use crate::engine::kernels::simd::Simd;
use crate::engine::kernels::tasks::{Tasks, Thread};

/// Enough rows to repay fetching a block, and few enough to stay in the cache.
const TILE_ROWS: usize = 32 * BAND;
/// With no more rows than this to a key head, threads share out the keys instead of the rows.
const FEW_ROWS: usize = 3 * BAND;

/// Takes the result for a slot, a token and a head.
pub type Output<'a> = &'a dyn Fn([usize; 3], &[f32]);

/// What threads leave for the last of them to merge.
#[derive(Default)]
pub struct Shares(Mutex<Vec<PartialSums>>);

/// The sums that one thread made but could not merge.
#[derive(Default)]
struct PartialSums {
    sums: Sums,
    /// The tile, the block and the first row in `sums`.
    parts: Vec<(usize, usize, usize)>,
}

/// Each thread calls this once. `output` gets every row once, from any of them.
pub fn work<S: Simd>(
    simd: S,
    operands: &Operands<'_>,
    Shared { tasks, partial_sums: Shares(shares), .. }: &Shared,
    thread: Thread,
    output: Output<'_>,
) {
    let rows = operands.queries.counts[0] * operands.group();
    if rows > FEW_ROWS {
        // As many tiles for each thread, so that they finish together.
        let planes = operands.keys.counts[1] * operands.keys.counts[2];
        let mut cuts = rows.div_ceil(TILE_ROWS);
        while !(cuts * planes).is_multiple_of(thread.count) {
            cuts += 1;
        }
        let height = rows.div_ceil(cuts);
        take_tiles(simd, operands, tasks, &tiles(operands, height.next_multiple_of(BAND)), output);
        tasks.leave(thread);
        return;
    }
    let tiles = tiles(operands, rows);
    let share = take_blocks(simd, operands, tasks, &tiles, thread);
    shares.lock().unwrap().push(share);
    if tasks.leave(thread) {
        merge(simd, operands, &tiles, &std::mem::take(&mut *shares.lock().unwrap()), output);
    }
}

fn take_tiles<S: Simd>(
    simd: S,
    operands: &Operands<'_>,
    tasks: &Tasks,
    tiles: &[Tile],
    output: Output<'_>,
) {
    let (mut scratch, width) = (Scratch::new(operands, false), operands.values.width);
    let mut part = Sums::default();
    for tile in tasks.take_in_order(tiles.len()).map(|task| &tiles[task]) {
        let mut whole = operands.start(tile);
        for block in 0..operands.keys.counts[0] / BLOCK {
            part.clear();
            if scratch.attend(simd, tile, block, &mut part) {
                whole.merge(simd, &part, 0, width);
            }
        }
        deliver(operands, tile, whole, output);
    }
}

/// A task is one head of one block of one slot, in the order of their memory.
fn take_blocks<S: Simd>(
    simd: S,
    operands: &Operands<'_>,
    tasks: &Tasks,
    tiles: &[Tile],
    thread: Thread,
) -> PartialSums {
    let (mut scratch, mut share) = (Scratch::new(operands, true), PartialSums::default());
    let [keys, heads, slots] = operands.keys.counts;
    let blocks = keys / BLOCK;
    for task in tasks.take_neighbours(thread, slots * blocks * heads) {
        let (slot, block, head) = (task / heads / blocks, task / heads % blocks, task % heads);
        let (index, first) = (slot * heads + head, share.sums.rows());
        if scratch.attend(simd, &tiles[index], block, &mut share.sums) {
            share.parts.push((index, block, first));
        }
    }
    share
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

fn merge<S: Simd>(
    simd: S,
    operands: &Operands<'_>,
    tiles: &[Tile],
    shares: &[PartialSums],
    output: Output<'_>,
) {
    let (blocks, width) = (operands.keys.counts[0] / BLOCK, operands.values.width);
    let mut parts = vec![None; tiles.len() * blocks];
    for share in shares {
        for &(tile, block, first) in &share.parts {
            parts[tile * blocks + block] = Some((&share.sums, first));
        }
    }
    for (tile, parts) in tiles.iter().zip(parts.chunks(blocks)) {
        let mut whole = operands.start(tile);
        for &(sums, first) in parts.iter().flatten() {
            whole.merge(simd, sums, first, width);
        }
        deliver(operands, tile, whole, output);
    }
}

fn deliver(operands: &Operands<'_>, tile: &Tile, mut sums: Sums, output: Output<'_>) {
    for ((token, head), row) in operands.places(tile).zip(sums.averages(operands.values.width)) {
        output([tile.slot, token, head], row);
    }
}
