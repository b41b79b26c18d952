//! Attention of some query rows over one block of keys, and the merging of blocks.
//!
//! A row's result is the merge, in order, of its own sums over each block. So it has the same bits
//! whichever rows, threads and padding it was computed with.

use std::array::from_fn;
use std::ops::Range;

use super::vector::{self, Ahead, BAND, BLOCK, Halves};

/// A tensor as rows, each found by its position, head and slot.
#[derive(Clone, Copy)]
pub struct Rows<'a, T> {
    pub data: &'a [T],
    pub width: usize,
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

pub struct Operands<'a> {
    pub queries: Rows<'a, f32>,
    pub keys: Rows<'a, u16>,
    pub values: Rows<'a, u16>,
    /// A row for each query position, shared by all heads.
    pub mask: Rows<'a, u16>,
    pub scale: f32,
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

    /// Keeps or adds rows, the new ones empty.
    pub fn resize(&mut self, rows: usize, width: usize) {
        self.weights.resize(rows, NOTHING);
        self.values.resize(rows * width, 0.0);
    }

    /// Takes in the next block: as many rows of `block` as there are here, from `first` on.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn merge(&mut self, block: &Sums, first: usize, width: usize) {
        let ours = self.weights.iter_mut().zip(self.values.chunks_exact_mut(width));
        let theirs = block.weights[first..].iter().zip(block.values[first * width..].chunks(width));
        for ((weight, values), (added, more)) in ours.zip(theirs) {
            if added.total == 0.0 {
                continue;
            }
            let peak = weight.peak.max(added.peak);
            let (old, new) = (vector::fade(weight.peak - peak), vector::fade(added.peak - peak));
            *weight = Weight { peak, total: weight.total * old + added.total * new };
            values.iter_mut().zip(more).for_each(|(sum, more)| *sum = *sum * old + more * new);
        }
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
    keys: Vec<Halves>,
    values: Vec<Halves>,
    rows: Vec<Row<'a>>,
    scores: [[f32; BLOCK]; BAND],
    ahead: [Ahead<'a>; 2],
}

struct Row<'a> {
    query: &'a [f32],
    mask: &'a [u16],
    visible: u128,
}

impl<'a> Scratch<'a> {
    pub fn new(operands: &'a Operands<'a>) -> Self {
        Self {
            operands,
            keys: vec![Halves::default(); operands.keys.width * BLOCK / 8],
            values: vec![Halves::default(); operands.values.width * BLOCK / 8],
            rows: Vec::new(),
            scores: [[0.0; BLOCK]; BAND],
            ahead: Default::default(),
        }
    }

    /// Has `block` fetched while these tiles, neighbouring heads of one slot, attend to another.
    pub fn expect(&mut self, tiles: &[Tile], block: usize) {
        let Tile { slot, key_head, rows } = &tiles[0];
        let steps = tiles.len() * rows.len().div_ceil(BAND) * BLOCK / 16;
        self.ahead = [self.operands.keys, self.operands.values].map(|of| {
            let rest = of.from(0, *key_head, *slot).chunks(BLOCK * of.strides[0]).nth(block);
            Ahead {
                rest: rest.unwrap_or_default(),
                width: (tiles.len() - 1) * of.strides[1] + of.width,
                stride: of.strides[0],
                rows_a_step: BLOCK.div_ceil(steps),
            }
        });
    }

    /// Appends the tile's sums over one block to `sums`, or returns false if it sees no key there.
    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn attend(&mut self, tile: &Tile, block: usize, sums: &mut Sums) -> bool {
        let Operands { queries, mask, values, scale, .. } = self.operands;
        self.rows.clear();
        for (token, head) in self.operands.places(tile) {
            let mask = &mask.row(token, 0, tile.slot)[block * BLOCK..];
            let query = queries.row(token, head, tile.slot);
            self.rows.push(Row { query, mask, visible: vector::visible(mask) });
        }
        if self.rows.iter().all(|row| row.visible == 0) {
            return false;
        }
        self.fetch(tile, block);

        let (first, width) = (sums.rows(), values.width);
        sums.resize(first + self.rows.len(), width);
        for (first, band) in (first..).step_by(BAND).zip(self.rows.chunks(BAND)) {
            let visible = band.iter().fold(0, |all, row| all | row.visible);
            if visible == 0 {
                continue;
            }
            let queries: [_; BAND] = from_fn(|row| band.get(row).map_or(&[][..], |row| row.query));
            let scores = self.scores.as_flattened_mut();
            vector::multiply(&queries[..band.len()], &self.keys, BLOCK, scores, &mut self.ahead);

            let weights = &mut sums.weights[first..];
            for ((row, scores), weight) in band.iter().zip(&mut self.scores).zip(weights) {
                if row.visible != 0 {
                    (weight.peak, weight.total) = vector::weigh(scores, *scale, row.mask);
                }
            }
            // Cells outside this range may hold anything, and zero times NaN is not zero.
            let seen = visible.trailing_zeros() as usize..BLOCK - visible.leading_zeros() as usize;
            let weights: [_; BAND] = from_fn(|row| &self.scores[row][seen.clone()]);
            let values = &self.values[seen.start * width / 8..seen.end * width / 8];
            let to = &mut sums.values[first * width..];
            vector::multiply(&weights[..band.len()], values, width, to, &mut self.ahead);
        }
        true
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    fn fetch(&mut self, tile: &Tile, block: usize) {
        let Operands { keys, values, .. } = self.operands;
        let start = |of: &Rows<'a, u16>| of.from(block * BLOCK, tile.key_head, tile.slot);
        vector::transpose(start(keys), keys.strides[0], &mut self.keys);
        let rows = self.values.as_flattened_mut().chunks_exact_mut(values.width);
        for (to, from) in rows.zip(start(values).chunks(values.strides[0])) {
            // In vectors: a call of `memcpy` for each short row costs more than the copy.
            let pairs = to.as_chunks_mut::<16>().0.iter_mut().zip(from.as_chunks().0);
            pairs.for_each(|(to, from)| *to = *from);
        }
    }
}
