//! Attention of some query rows over one block of keys.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use llama_cpp_sys_2 as ffi;

use super::fixed::{
    self, BAND, BLOCK, FIXING, Keys, LEAST_SQUARE, LEFT, Plane, Product, Side, Values, Words,
};
use super::softmax::{self, Mask, Scores};
use super::sums::{Sums, Weight};
use crate::engine::kernels::ahead::Ahead;
use crate::engine::kernels::node::{Node, counts, floats, row, width};
use crate::engine::kernels::simd::Simd;

/// Each has a row for each position, head and slot. They can be read while their node is run.
#[derive(Clone, Copy)]
pub struct Operands {
    pub queries: Node,
    pub keys: Node,
    pub values: Node,
    /// Shared by all heads. A picture's encoder has none.
    pub mask: Option<Node>,
    /// For each head, the score of one more key, whose value is zero.
    pub sinks: Option<Node>,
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

/// The keys of one block that some query of a slot sees lie within these.
pub struct Seen {
    pub slot: usize,
    pub keys: Range<usize>,
}

/// A tile's queries in fixed point.
pub struct Queries {
    words: Words,
    /// What makes each one's products into scores.
    factors: Vec<f32>,
}

impl Operands {
    /// The query heads that share one key head.
    pub fn group(&self) -> usize {
        counts(self.queries)[1] / counts(self.keys)[1]
    }

    /// The token and the head of each row.
    pub fn places(&self, tile: &Tile) -> impl Iterator<Item = (usize, usize)> {
        let group = self.group();
        tile.rows.clone().map(move |row| (row / group, tile.key_head * group + row % group))
    }

    pub fn queries<S: Simd>(&self, simd: S, tile: &Tile) -> Queries {
        let width = width(self.queries);
        let mut words = Words::new(tile.rows.len(), fixed::pairs(width));
        let factors = self.places(tile).enumerate().map(|(index, (token, head))| {
            let query = floats(self.queries, [token, head, tile.slot]).cast_const();
            let to = words.row_mut(index);
            simd.enter(
                #[inline(always)]
                // SAFETY: the query has that width, and so has the room for its pairs.
                || unsafe {
                    let [length, ..] = fixed::lengths(simd, [query; 4], width);
                    fixed::fix(simd, query, width, LEFT / length, to);
                    length * (self.scale / (LEFT * LEFT))
                },
            )
        });
        Queries { factors: factors.collect(), words }
    }

    /// The tile's sums before its first block.
    pub fn start(&self, tile: &Tile) -> Sums {
        let weight = |(_, head): (usize, usize)| {
            let Some(sinks) = self.sinks else { return Weight::NOTHING };
            // SAFETY: the engine checked that there is one for each head.
            let exponent = unsafe { *floats(sinks, [0; 3]).add(head) } * LOG2_E;
            let peak = exponent.ceil();
            Weight { peak, total: (exponent - peak).exp2(), unit: 1.0 }
        };
        let values = vec![0.0; tile.rows.len() * width(self.values)];
        Sums { weights: self.places(tile).map(weight).collect(), values }
    }

    /// A head's rows of one block of keys, and of values.
    pub fn planes(&self, tile: &Tile, block: usize) -> [Plane; 2] {
        [self.keys, self.values].map(|cache| Plane {
            data: row(cache, [block * BLOCK, tile.key_head, tile.slot]),
            stride: cache.nb[1],
            width: width(cache),
            quantised: cache.type_ == ffi::GGML_TYPE_Q8_0,
        })
    }

    pub fn seen_blocks<S: Simd>(&self, simd: S) -> Vec<Seen> {
        let [tokens, _, slots] = counts(self.queries);
        let mut blocks = Vec::new();
        simd.enter(
            #[inline(always)]
            || {
                for slot in 0..slots {
                    for block in 0..counts(self.keys)[0] / BLOCK {
                        let mut visible = 0;
                        for token in 0..tokens {
                            visible |= softmax::visible(simd, self.mask(token, slot, block));
                        }
                        let (first, keys) = (block * BLOCK, range_of(visible));
                        if !keys.is_empty() {
                            blocks.push(Seen { slot, keys: first + keys.start..first + keys.end });
                        }
                    }
                }
            },
        );
        blocks
    }

    fn mask(&self, token: usize, slot: usize, block: usize) -> &Mask {
        let Some(mask) = self.mask else { return &[0; BLOCK] };
        // SAFETY: the mask has a row for each token and slot, as long as the cache.
        unsafe { &*row(mask, [token, 0, slot]).cast::<Mask>().add(block) }
    }
}

/// One thread's copy of the block in hand, laid out for the products.
pub struct Scratch<'a> {
    operands: &'a Operands,
    keys: Keys,
    values: Values,
    rows: Vec<Row<'a>>,
    scores: Band,
    weights: Words,
    sums: Vec<f32>,
}

#[repr(align(64))]
struct Band([Scores; BAND]);

#[derive(Clone, Copy)]
struct Row<'a> {
    mask: &'a Mask,
    visible: u128,
}

fn seen(rows: &[Row<'_>]) -> Range<usize> {
    range_of(rows.iter().fold(0, |all, row| all | row.visible))
}

/// The visible keys of a block lie within these, whose ends are multiples of 32.
fn range_of(visible: u128) -> Range<usize> {
    visible.trailing_zeros() as usize / 32 * 32..BLOCK - visible.leading_zeros() as usize / 32 * 32
}

impl<'a> Scratch<'a> {
    pub fn new(operands: &'a Operands) -> Self {
        Self {
            operands,
            keys: Keys::new(width(operands.keys)),
            values: Values::new(width(operands.values)),
            rows: Vec::new(),
            scores: Band([[0.0; BLOCK]; BAND]),
            weights: Words::new(BAND, BLOCK / 2),
            sums: vec![0.0; BAND * width(operands.values)],
        }
    }

    /// Gives `take` the sums of each band of the tile's rows that sees a key of the block, with its
    /// first row. Meanwhile it asks for the memory of some keys and values.
    pub fn attend<S: Simd>(
        &mut self,
        simd: S,
        (tile, queries): (&Tile, &Queries),
        block: usize,
        ahead: [Ahead; 2],
        mut take: impl FnMut(usize, &[Weight], &[f32]),
    ) {
        self.read_masks(simd, tile, block);
        let keys = seen(&self.rows);
        if keys.is_empty() {
            return;
        }
        let planes = self.operands.planes(tile, block);
        let work = (FIXING + self.rows.len()) * keys.len();
        let [mut next_keys, mut next_values] =
            [0, 1].map(|side| ahead[side].spread_over(work * planes[side].width / 32));
        // SAFETY: the cache has whole blocks of these widths.
        unsafe {
            self.keys.fix(simd, planes[0], keys.clone(), &mut next_keys);
            self.values.fix(simd, planes[1], keys, &mut next_values);
        }

        for first in (0..self.rows.len()).step_by(BAND) {
            let rows = first..self.rows.len().min(first + BAND);
            let keys = seen(&self.rows[rows.clone()]);
            if keys.is_empty() {
                continue;
            }
            let scores = Product {
                left: &queries.words,
                rows: rows.clone(),
                right: &self.keys.words,
                depth: 0..fixed::pairs(planes[0].width),
                columns: keys.clone(),
                to: self.scores.0.as_flattened_mut(),
            };
            // SAFETY: a band sees no key that the tile does not.
            unsafe { scores.compute(simd, &mut next_keys) };
            let weights = self.weigh(simd, rows.clone(), &queries.factors[rows.clone()], &keys);
            let sums = Product {
                left: &self.weights,
                rows: 0..rows.len(),
                right: &self.values.words,
                depth: keys.start / 2..keys.end / 2,
                columns: 0..planes[1].width,
                to: &mut self.sums,
            };
            // SAFETY: as above.
            unsafe { sums.compute(simd, &mut next_values) };
            take(first, &weights[..rows.len()], &self.sums[..rows.len() * planes[1].width]);
        }
    }

    fn read_masks<S: Simd>(&mut self, simd: S, tile: &Tile, block: usize) {
        let operands = self.operands;
        let group = operands.group();
        let rows = &mut self.rows;
        rows.clear();
        simd.enter(
            #[inline(always)]
            || {
                for token in tile.rows.start / group..tile.rows.end.div_ceil(group) {
                    let mask = operands.mask(token, tile.slot, block);
                    let end = tile.rows.end.min((token + 1) * group) - tile.rows.start;
                    rows.resize(end, Row { mask, visible: softmax::visible(simd, mask) });
                }
            },
        )
    }

    /// Turns a band's sums into weights in fixed point.
    fn weigh<S: Simd>(
        &mut self,
        simd: S,
        rows: Range<usize>,
        factors: &[f32],
        keys: &Range<usize>,
    ) -> [Weight; BAND] {
        let cap = self.operands.cap;
        let rows = &self.rows[rows];
        let (lengths, magnitudes) = (&self.keys.lengths, &self.values.magnitudes);
        let (scores, words) = (&mut self.scores.0, &mut self.weights);
        simd.enter(
            #[inline(always)]
            move || {
                let mut weights = [Weight::NOTHING; BAND];
                // In three rounds, so that one row's work hides the wait for another's total.
                for (index, row) in rows.iter().enumerate() {
                    let factors = [factors[index], cap];
                    let greatest =
                        softmax::score(simd, &mut scores[index], keys, lengths, factors, row.mask);
                    weights[index].peak = (greatest * LOG2_E).ceil();
                }
                let mut lengths = [1.0; BAND];
                for (index, _) in rows.iter().enumerate().filter(|(_, row)| row.visible != 0) {
                    let weight = &mut weights[index];
                    let [total, squares] =
                        softmax::weigh(simd, &mut scores[index], keys, magnitudes, weight.peak);
                    lengths[index] = (squares + LEAST_SQUARE).sqrt();
                    weight.total = total;
                    weight.unit = lengths[index] * (1.0 / (LEFT * Values::GREATEST));
                }
                for index in 0..rows.len() {
                    let from = scores[index][keys.clone()].as_ptr();
                    let to = words.row_mut(index).wrapping_add(keys.start / 2);
                    // SAFETY: there is room for a block's pairs.
                    unsafe { fixed::fix(simd, from, keys.len(), LEFT / lengths[index], to) };
                }
                weights
            },
        )
    }
}
