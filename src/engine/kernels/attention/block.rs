//! Attention of some query rows over one block of keys, and the merging of blocks.
//!
//! A row's result is the merge, in order, of its own sums over each block. So it has the same bits
//! whichever rows, threads and padding it was computed with.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::vector::{self, BAND, BLOCK, Packed, Plane};
use crate::engine::kernels::simd::Simd;

/// A tensor as rows, each found by its position, head and slot.
#[derive(Clone, Copy)]
pub struct Rows<'a, T> {
    pub data: &'a [T],
    pub width: usize,
    /// Whether `data` holds `q8_0` blocks instead of numbers.
    pub quantised: bool,
    pub counts: [usize; 3],
    pub strides: [usize; 3],
}

impl<'a, T> Rows<'a, T> {
    fn row(&self, position: usize, head: usize, slot: usize) -> &'a [T] {
        &self.from(position, head, slot)[..self.width]
    }

    fn from(&self, position: usize, head: usize, slot: usize) -> &'a [T] {
        let [a, b, c] = self.strides;
        &self.data[position * a + head * b + slot * c..]
    }
}

impl<'a> Rows<'a, u16> {
    /// One block of a cache, for the tile's head and slot.
    fn block(&self, tile: &Tile, block: usize) -> Plane<'a> {
        let data = self.from(block * BLOCK, tile.key_head, tile.slot);
        Plane { data, height: BLOCK, width: self.width, steps: [self.strides[0], 16] }
    }

    /// A head's share of the next block's memory. Heads lie side by side in each row, and memory
    /// arrives fastest in order, so the share is not the head's own.
    fn ahead(&self, tile: &Tile, block: usize) -> *const u8 {
        let [row, head, _] = self.strides;
        let start = self.from(block * BLOCK, 0, tile.slot).as_ptr();
        start.wrapping_add(BLOCK * (row + tile.key_head * head)).cast()
    }
}

pub struct Operands<'a> {
    pub queries: Rows<'a, f32>,
    pub keys: Rows<'a, u16>,
    pub values: Rows<'a, u16>,
    /// A row for each query position, shared by all heads.
    pub mask: Rows<'a, u16>,
    /// For each head, the score of one more key, whose value is zero.
    pub sinks: Option<&'a [f32]>,
    pub scale: f32,
    /// The bound that scores are squeezed into, or zero.
    pub cap: f32,
}

/// Query rows that read the same keys. They are numbered by token, then by head within the group.
pub struct Tile {
    pub slot: usize,
    pub key_head: usize,
    pub rows: Range<usize>,
}

impl Operands<'_> {
    /// The query heads that share one key head.
    pub fn group(&self) -> usize {
        self.queries.counts[1] / self.keys.counts[1]
    }

    /// The token and the head of each row.
    pub fn places(&self, tile: &Tile) -> impl Iterator<Item = (usize, usize)> {
        let group = self.group();
        tile.rows.clone().map(move |row| (row / group, tile.key_head * group + row % group))
    }

    /// The tile's sums before its first block.
    pub fn start(&self, tile: &Tile) -> Sums {
        let weight = |(_, head): (usize, usize)| match self.sinks {
            Some(sinks) => Weight { peak: sinks[head] * LOG2_E, total: 1.0 },
            None => NOTHING,
        };
        let values = vec![0.0; tile.rows.len() * self.values.width];
        Sums { weights: self.places(tile).map(weight).collect(), values }
    }
}

/// For each of some rows, a weighted sum of values that is not yet divided by its weights.
#[derive(Default)]
pub struct Sums {
    weights: Vec<Weight>,
    values: Vec<f32>,
}

/// The weights add up to `total` times two to the power `peak`.
#[derive(Clone, Copy)]
struct Weight {
    peak: f32,
    total: f32,
}

const NOTHING: Weight = Weight { peak: f32::NEG_INFINITY, total: 0.0 };

impl Sums {
    pub fn rows(&self) -> usize {
        self.weights.len()
    }

    pub fn clear(&mut self) {
        self.weights.clear();
    }

    /// Adds rows that have no weight yet, and so may hold any values.
    fn grow(&mut self, rows: usize, width: usize) {
        self.weights.resize(self.rows() + rows, NOTHING);
        self.values.resize(self.values.len().max(self.rows() * width), 0.0);
    }

    /// Takes in the next block: as many rows of `block` as there are here, from `first` on.
    pub fn merge<S: Simd>(&mut self, simd: S, block: &Sums, first: usize, width: usize) {
        let ours = self.weights.iter_mut().zip(self.values.chunks_exact_mut(width));
        let theirs = block.weights[first..].iter().zip(block.values[first * width..].chunks(width));
        simd.enter(
            #[inline(always)]
            move || {
                for ((weight, values), (added, more)) in ours.zip(theirs) {
                    if added.total == 0.0 {
                        continue;
                    }
                    let fade = vector::fade(simd, -(weight.peak - added.peak).abs());
                    let (old, new) =
                        if weight.peak < added.peak { (fade, 1.0) } else { (1.0, fade) };
                    let total = weight.total * old + added.total * new;
                    *weight = Weight { peak: weight.peak.max(added.peak), total };
                    vector::blend(simd, values, old, more, new);
                }
            },
        )
    }

    /// The finished rows. One that saw no key is all zeros.
    pub fn averages(&mut self, width: usize) -> impl Iterator<Item = &[f32]> {
        self.weights.iter().zip(self.values.chunks_exact_mut(width)).map(|(weight, values)| {
            let share = if weight.total == 0.0 { 0.0 } else { weight.total.recip() };
            values.iter_mut().for_each(|value| *value *= share);
            &*values
        })
    }
}

/// One thread's copy of the block in hand, laid out for the products.
pub struct Scratch<'a> {
    operands: &'a Operands<'a>,
    /// Whether the thread takes every head of a block before the next block.
    reads_in_order: bool,
    keys: Packed,
    values: Packed,
    rows: Vec<Row<'a>>,
    scores: Scores,
}

#[repr(align(64))]
struct Scores([[f32; BLOCK]; BAND]);

struct Row<'a> {
    query: &'a [f32],
    mask: &'a [u16; BLOCK],
    visible: u128,
}

impl<'a> Scratch<'a> {
    pub fn new(operands: &'a Operands<'a>, reads_in_order: bool) -> Self {
        Self {
            operands,
            reads_in_order,
            keys: Packed::default(),
            values: Packed::default(),
            rows: Vec::new(),
            scores: Scores([[0.0; BLOCK]; BAND]),
        }
    }

    /// Appends the tile's sums over one block to `sums`, or returns false if it sees no key there.
    pub fn attend<S: Simd>(&mut self, simd: S, tile: &Tile, block: usize, sums: &mut Sums) -> bool {
        let Operands { queries, keys, values, mask, .. } = self.operands;
        self.rows.clear();
        let group = self.operands.group();
        for token in tile.rows.start / group..tile.rows.end.div_ceil(group) {
            let mask = &mask.row(token, 0, tile.slot).as_chunks().0[block];
            let (visible, first) = (vector::visible(mask), token * group);
            for row in first.max(tile.rows.start)..tile.rows.end.min(first + group) {
                let query = queries.row(token, tile.key_head * group + row - first, tile.slot);
                self.rows.push(Row { query, mask, visible });
            }
        }
        if self.rows.iter().all(|row| row.visible == 0) {
            return false;
        }
        let [mut key_block, mut value_block] = [keys, values].map(|of| of.block(tile, block));
        if keys.quantised {
            // The values' room is still free.
            key_block = self.values.dequantise(simd, key_block);
        }
        let key_block = self.keys.transpose(simd, key_block, value_block);
        if values.quantised {
            value_block = self.values.dequantise(simd, value_block);
        } else if self.rows.len() > BAND {
            value_block = self.values.copy(simd, value_block);
        }

        let mut ahead = [keys, values].map(|of| self.reads_in_order.then(|| of.ahead(tile, block)));
        let (first, width) = (sums.rows(), values.width);
        sums.grow(self.rows.len(), width);
        for (first, band) in (first..).step_by(BAND).zip(self.rows.chunks(BAND)) {
            let visible = band.iter().fold(0, |all, row| all | row.visible);
            if visible == 0 {
                continue;
            }
            let queries = band.iter().map(|row| row.query);
            let scores = self.scores.0.as_flattened_mut();
            vector::multiply(simd, queries, key_block, scores, ahead[0].take());
            weigh(simd, self.operands, band, &mut self.scores.0, &mut sums.weights[first..]);

            // Cells outside this range may hold anything, and zero times NaN is not zero.
            let seen = visible.trailing_zeros() as usize..BLOCK - visible.leading_zeros() as usize;
            let weights = self.scores.0[..band.len()].iter().map(|row| &row[seen.clone()]);
            let to = &mut sums.values[first * width..];
            vector::multiply(simd, weights, value_block.rows(seen.clone()), to, ahead[1].take());
        }
        true
    }
}

/// Turns a band's scores into weights, of which each row's largest is one.
fn weigh<S: Simd>(
    simd: S,
    &Operands { scale, cap, .. }: &Operands<'_>,
    band: &[Row<'_>],
    scores: &mut [[f32; BLOCK]; BAND],
    weights: &mut [Weight],
) {
    simd.enter(
        #[inline(always)]
        move || {
            // In two rounds, so that one row's work hides the wait for another's peak.
            for ((row, scores), weight) in band.iter().zip(&mut *scores).zip(&mut *weights) {
                weight.peak = vector::exponents(simd, scores, scale, cap, row.mask);
            }
            for ((row, scores), weight) in band.iter().zip(scores).zip(weights) {
                if row.visible != 0 {
                    weight.total = vector::powers(simd, scores, weight.peak);
                }
            }
        },
    )
}
