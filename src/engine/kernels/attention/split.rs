//! Shares one attention operation among the engine's threads.

use std::sync::RwLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use super::block::{Operands, Scratch, Seen, Tile};
use super::fixed::{BAND, BLOCK};
use super::sums::Sums;
use crate::engine::kernels::ahead::Ahead;
use crate::engine::kernels::node::{Node, counts, floats, row, width};
use crate::engine::kernels::operation::{Operation, Worker};
use crate::engine::kernels::simd::Simd;
use crate::engine::kernels::team::Thread;

/// Enough rows to repay fetching a block, and few enough to stay in the cache.
const TILE_ROWS: usize = 64 * BAND;
/// With no more rows than this to a key head, threads share out the keys instead of the rows.
const FEW_ROWS: usize = 3 * BAND;

pub struct Attention<S> {
    simd: S,
    operands: Operands,
    result: Node,
    /// With few rows, what each thread leaves to be merged.
    shares: RwLock<Vec<Share>>,
    /// The threads that need the shares no more.
    merged: AtomicUsize,
}

#[derive(Default)]
struct Share {
    sums: Sums,
    parts: Vec<Part>,
}

/// One band's sums over one block.
#[derive(Clone, Copy)]
struct Part {
    tile: usize,
    block: usize,
    /// Its first row in the tile, and in its share.
    first: usize,
    place: usize,
    rows: usize,
}

impl<S: Simd> Operation for Attention<S> {
    unsafe fn run(&self, worker: &Worker<'_>) {
        let thread = worker.thread;
        let operands = &self.operands;
        let rows = counts(operands.queries)[0] * operands.group();
        if rows > FEW_ROWS {
            // As many tiles for each thread, so that they finish together.
            let [_, key_heads, slots] = counts(operands.keys);
            let mut cuts = rows.div_ceil(TILE_ROWS);
            while !(cuts * key_heads * slots).is_multiple_of(thread.count) {
                cuts += 1;
            }
            return self
                .take_tiles(&self.tiles(rows.div_ceil(cuts).next_multiple_of(BAND)), thread);
        }
        let tiles = self.tiles(rows);
        let share = self.take_blocks(&tiles, thread);
        self.shares.write().unwrap().push(share);
        thread.meet(|| false);
        self.merge(&tiles, &self.shares.read().unwrap(), thread);
        if self.merged.fetch_add(1, AcqRel) + 1 == thread.count {
            self.merged.store(0, Relaxed);
            self.shares.write().unwrap().clear();
        }
    }
}

impl<S: Simd> Attention<S> {
    pub fn new(simd: S, operands: Operands, result: Node) -> Self {
        Self { simd, operands, result, shares: RwLock::default(), merged: AtomicUsize::new(0) }
    }

    fn blocks(&self) -> usize {
        counts(self.operands.keys)[0] / BLOCK
    }

    fn tiles(&self, height: usize) -> Vec<Tile> {
        let [_, key_heads, slots] = counts(self.operands.keys);
        let rows = counts(self.operands.queries)[0] * self.operands.group();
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

    fn take_tiles(&self, tiles: &[Tile], thread: Thread<'_>) {
        let Self { simd, ref operands, .. } = *self;
        let width = width(operands.values);
        let mut scratch = Scratch::new(operands);
        for tile in thread.take_in_order(tiles.len()).map(|task| &tiles[task]) {
            let queries = operands.queries(simd, tile);
            let mut whole = operands.start(tile);
            for block in 0..self.blocks() {
                let ahead = [operands.keys, operands.values].map(|cache| {
                    let start = row(cache, [(block + 1) * BLOCK, tile.key_head, tile.slot]);
                    Ahead::runs(start.addr(), cache.nb[2].min(cache.nb[1]), BLOCK, cache.nb[1])
                });
                scratch.attend(simd, (tile, &queries), block, ahead, |first, weights, values| {
                    whole.merge(simd, first, weights, values, width)
                });
            }
            self.deliver(tile, &whole);
        }
    }

    /// A task is one head of one block that a query sees, in the order of their memory.
    fn take_blocks(&self, tiles: &[Tile], thread: Thread<'_>) -> Share {
        let Self { simd, ref operands, .. } = *self;
        let heads = counts(operands.keys)[1];
        let caches = [operands.keys, operands.values];
        let blocks = operands.seen_blocks(simd);
        let queue = thread.queue(blocks.len() * heads);
        // Nothing has asked for this thread's heads of its first block.
        if let Some(Seen { slot, keys }) = blocks.get(queue.start / heads) {
            let first = queue.start % heads;
            for cache in caches {
                let bytes = queue.len().min(heads - first) * cache.nb[2];
                let start = row(cache, [keys.start, first, *slot]);
                Ahead::runs(start.addr(), bytes.min(cache.nb[1]), keys.len(), cache.nb[1])
                    .fetch(usize::MAX);
            }
        }
        let mut queries = Vec::from_iter(tiles.iter().map(|_| None));
        let mut scratch = Scratch::new(operands);
        let mut share = Share::default();
        for task in thread.take(blocks.len() * heads) {
            let (index, head) = (task / heads, task % heads);
            let (slot, block) = (blocks[index].slot, blocks[index].keys.start / BLOCK);
            // A head's share of the next block's memory. Heads lie side by side in each row, and
            // memory arrives fastest in order, so the share is not the head's own.
            let next = blocks.get(index + 1).filter(|_| queue.contains(&((index + 1) * heads)));
            let ahead = caches.map(|cache| {
                let Some(Seen { slot, keys }) = next else { return Ahead::NOTHING };
                let bytes = keys.len() * cache.nb[1] / heads;
                let start = row(cache, [keys.start, 0, *slot]).addr() + head * bytes;
                Ahead::bytes(start..start + bytes).streamed()
            });
            let tile = slot * heads + head;
            let queries = queries[tile].get_or_insert_with(|| operands.queries(simd, &tiles[tile]));
            let rows = (&tiles[tile], &*queries);
            scratch.attend(simd, rows, block, ahead, |first, weights, values| {
                let Share { sums, parts } = &mut share;
                parts.push(Part {
                    tile,
                    block,
                    first,
                    place: sums.weights.len(),
                    rows: weights.len(),
                });
                sums.weights.extend(weights);
                sums.values.extend(values);
            });
        }
        share
    }

    fn merge(&self, tiles: &[Tile], shares: &[Share], thread: Thread<'_>) {
        let width = width(self.operands.values);
        let [start, end] = [0, 1].map(|edge| (thread.index + edge) * tiles.len() / thread.count);
        let own = start..end;
        let mut parts = Vec::new();
        for Share { sums, parts: all } in shares {
            parts.extend(
                all.iter().filter(|part| own.contains(&part.tile)).map(|part| (part, sums)),
            );
        }
        parts.sort_unstable_by_key(|(part, _)| (part.tile, part.block));
        let mut parts = parts.into_iter().peekable();
        for tile in own {
            let mut whole = self.operands.start(&tiles[tile]);
            while let Some((part, sums)) = parts.next_if(|(part, _)| part.tile == tile) {
                let weights = &sums.weights[part.place..][..part.rows];
                whole.merge(
                    self.simd,
                    part.first,
                    weights,
                    &sums.values[part.place * width..],
                    width,
                );
            }
            self.deliver(&tiles[tile], &whole);
        }
    }

    fn deliver(&self, tile: &Tile, sums: &Sums) {
        for (index, (token, head)) in self.operands.places(tile).enumerate() {
            let to = floats(self.result, [head, token, tile.slot]);
            // SAFETY: the result has a row of this width at that place, and one thread writes each.
            sums.average(index, unsafe { std::slice::from_raw_parts_mut(to, width(self.result)) });
        }
    }
}
