//! Products in 16-bit fixed point, which take half as long as in floats and are summed exactly.
//!
//! A row on the left is scaled to a length of `LEFT`, and a column on the right to one of at most
//! `RIGHT`, so no sum can overflow. That keeps about as many digits as the half-precision cache has.
//! Two numbers share a 32-bit word: those a vector apart, so that pairing them moves no lane.

use std::mem::MaybeUninit;
use std::ops::Range;

use crate::engine::kernels::ahead::Ahead;
use crate::engine::kernels::simd::{ROUNDER, Simd, magnitude, read, write};

/// Keys are taken this many at a time, counted from the start of the cache.
pub const BLOCK: usize = 128;
/// The rows of one product that the registers hold.
pub const BAND: usize = 6;

/// Their product is below 2^31, with room for what rounding adds.
pub const LEFT: f32 = 32_000.0;
const RIGHT: f32 = 65_000.0;
/// Added to squares and to magnitudes, so that zeros can be scaled.
pub const LEAST_SQUARE: f32 = 1e-36;
const LEAST_VALUE: f32 = 1e-8;

/// About the half cycles that a vector of pairs takes to make. One takes one to multiply by a row.
pub const FIXING: usize = 10;

/// Words in lines of their own.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Line([i32; 16]);

/// Rows of words, which are pairs of numbers or sums.
pub struct Words {
    lines: Box<[MaybeUninit<Line>]>,
    width: usize,
}

impl Words {
    /// Zeros. The width is a multiple of 16.
    pub fn new(height: usize, width: usize) -> Self {
        Self { lines: Box::new_zeroed_slice(height * width / 16), width }
    }

    /// For words that are written before they are read.
    fn unwritten(height: usize, width: usize) -> Self {
        Self { lines: Box::new_uninit_slice(height * width / 16), width }
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> *const i32 {
        self.lines[row * self.width / 16..][..self.width / 16].as_ptr().cast()
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> *mut i32 {
        self.lines[row * self.width / 16..][..self.width / 16].as_mut_ptr().cast()
    }
}

/// The words that hold so many numbers.
pub fn pairs(width: usize) -> usize {
    width.div_ceil(32) * 16
}

/// The numbers of one row.
pub trait Numbers: Copy {
    /// # Safety
    /// The row has a vector of numbers from `at` on, which is a multiple of `LANES`.
    unsafe fn load<S: Simd>(self, simd: S, at: usize) -> S::Floats;
}

impl Numbers for *const f32 {
    #[inline(always)]
    unsafe fn load<S: Simd>(self, _: S, at: usize) -> S::Floats {
        // SAFETY: the caller's promise.
        unsafe { read(self.add(at)) }
    }
}

/// A row of an `f16` cache, or of a `q8_0` one, in which each 32 signed bytes follow their scale.
#[derive(Clone, Copy)]
struct Cached<const QUANTISED: bool>(*const u8);

impl<const QUANTISED: bool> Numbers for Cached<QUANTISED> {
    #[inline(always)]
    unsafe fn load<S: Simd>(self, simd: S, at: usize) -> S::Floats {
        // SAFETY: the caller's promise.
        unsafe {
            if !QUANTISED {
                return simd.widen_f16(read(self.0.add(2 * at)));
            }
            let block = self.0.add(at / 32 * 34);
            let scale = simd.widen_f16(simd.narrow(simd.splat_int(read::<u16>(block).into())));
            simd.mul(simd.float(simd.widen_i8(read(block.add(2 + at % 32)))), scale)
        }
    }
}

/// Rounds two vectors, each times its factor, into the halves of one.
#[inline(always)]
fn pair<S: Simd>(simd: S, numbers: [S::Floats; 2], factors: [S::Floats; 2]) -> S::Ints {
    let low = simd.bits(simd.fma(numbers[0], factors[0], simd.splat(ROUNDER)));
    let high = simd.bits(simd.fma(numbers[1], factors[1], simd.splat(ROUNDER)));
    simd.or(simd.and(low, 0xffff), simd.shift_left(high, 16))
}

/// Writes a row times `factor` as pairs.
///
/// # Safety
/// The row has `width` numbers, a multiple of 16, and `to` has room for their pairs.
#[inline(always)]
pub unsafe fn fix<S: Simd>(simd: S, row: impl Numbers, width: usize, factor: f32, to: *mut i32) {
    let factors = [simd.splat(factor); 2];
    let whole = width / (2 * S::LANES);
    // SAFETY: the caller's promise.
    unsafe {
        for at in (0..whole).map(|vector| vector * S::LANES) {
            let numbers = [row.load(simd, 2 * at), row.load(simd, 2 * at + S::LANES)];
            write(to.add(at), pair(simd, numbers, factors));
        }
        if !width.is_multiple_of(2 * S::LANES) {
            let numbers = [row.load(simd, width - S::LANES), simd.splat(0.0)];
            write(to.add(whole * S::LANES), pair(simd, numbers, factors));
        }
    }
}

/// The lengths of four rows.
///
/// # Safety
/// Each has `width` numbers, a multiple of 16.
#[inline(always)]
pub unsafe fn lengths<S: Simd>(simd: S, rows: [impl Numbers; 4], width: usize) -> [f32; 4] {
    let mut squares = [simd.splat(0.0); 4];
    for at in (0..width / S::LANES).map(|vector| vector * S::LANES) {
        for (sum, row) in squares.iter_mut().zip(rows) {
            // SAFETY: the caller's promise.
            let numbers = unsafe { row.load(simd, at) };
            *sum = simd.fma(numbers, numbers, *sum);
        }
    }
    let mut lengths = simd.totals(squares);
    lengths.iter_mut().for_each(|length| *length = (*length + LEAST_SQUARE).sqrt());
    lengths
}

/// One head's rows of a block of a cache.
#[derive(Clone, Copy)]
pub struct Plane {
    pub data: *const u8,
    pub stride: usize,
    pub width: usize,
    pub quantised: bool,
}

impl Plane {
    #[inline(always)]
    fn four_rows<const QUANTISED: bool>(self, first: usize) -> [Cached<QUANTISED>; 4] {
        let mut rows = [Cached(self.data); 4];
        for (index, row) in rows.iter_mut().enumerate() {
            row.0 = self.data.wrapping_add((first + index) * self.stride);
        }
        rows
    }
}

/// A block of a cache as the right side of a product.
pub trait Side {
    /// Takes these keys, whose ends are multiples of 32.
    ///
    /// # Safety
    /// The plane has those rows, of the width that this was made for.
    unsafe fn fix<S: Simd>(&mut self, simd: S, from: Plane, keys: Range<usize>, ahead: &mut Ahead) {
        let fix =
            if from.quantised { Self::fix_from::<S, true> } else { Self::fix_from::<S, false> };
        // SAFETY: the caller's promise.
        *ahead = unsafe { fix(self, simd, from, keys, *ahead) };
    }

    /// # Safety
    /// As for `fix`.
    unsafe fn fix_from<S: Simd, const QUANTISED: bool>(
        &mut self,
        simd: S,
        from: Plane,
        keys: Range<usize>,
        ahead: Ahead,
    ) -> Ahead;
}

/// It has a column for each key.
pub struct Keys {
    pub words: Words,
    /// A key is its column times this, over `LEFT`.
    pub lengths: [f32; BLOCK],
    /// Some keys before they are turned on their side.
    rows: Words,
}

impl Keys {
    pub fn new(width: usize) -> Self {
        let (words, rows) = (Words::unwritten(pairs(width), BLOCK), Words::new(16, pairs(width)));
        Self { words, lengths: [0.0; BLOCK], rows }
    }
}

impl Side for Keys {
    unsafe fn fix_from<S: Simd, const QUANTISED: bool>(
        &mut self,
        simd: S,
        from: Plane,
        keys: Range<usize>,
        mut ahead: Ahead,
    ) -> Ahead {
        let pairs = pairs(from.width);
        let (columns, rows) = (self.words.row_mut(0), self.rows.row_mut(0));
        simd.enter(
            #[inline(always)]
            // SAFETY: the caller's promise.
            move || unsafe {
                for first in keys.step_by(S::LANES) {
                    let known = self.lengths[first..][..S::LANES].as_chunks_mut::<4>().0;
                    for (index, to) in known.iter_mut().enumerate() {
                        *to = lengths(
                            simd,
                            from.four_rows::<QUANTISED>(first + 4 * index),
                            from.width,
                        );
                        ahead.advance(FIXING * pairs / 16);
                    }
                    let mut factors = [0.0_f32; 16];
                    write(&raw mut factors, simd.div(simd.splat(LEFT), read(known.as_ptr())));
                    for (key, &factor) in factors[..S::LANES].iter().enumerate() {
                        let row = Cached::<QUANTISED>(from.data.add((first + key) * from.stride));
                        fix(simd, row, from.width, factor, rows.add(key * pairs));
                        ahead.advance(FIXING * pairs / 32);
                    }
                    for pair in (0..pairs / 4).map(|index| index * 4) {
                        let words = simd.transposed(rows.add(pair).cast(), 4 * pairs);
                        for (index, word) in words.into_iter().enumerate() {
                            write(columns.add((pair + index) * BLOCK + first), word);
                        }
                        ahead.advance(FIXING * S::LANES / 16);
                    }
                }
                ahead
            },
        )
    }
}

/// It has a row for each pair of keys.
pub struct Values {
    pub words: Words,
    /// A value is its numbers times this, over `GREATEST`. So it depends on no other key.
    pub magnitudes: [f32; BLOCK],
}

impl Values {
    /// What a value's greatest number becomes, so that no column is longer than `RIGHT`.
    pub const GREATEST: f32 = RIGHT / 11.32;

    pub fn new(width: usize) -> Self {
        Self { words: Words::unwritten(BLOCK / 2, width), magnitudes: [0.0; BLOCK] }
    }
}

impl Side for Values {
    unsafe fn fix_from<S: Simd, const QUANTISED: bool>(
        &mut self,
        simd: S,
        from: Plane,
        keys: Range<usize>,
        mut ahead: Ahead,
    ) -> Ahead {
        const { assert!(11.32 * 11.32 >= BLOCK as f32) };
        let width = from.width;
        let to = self.words.row_mut(0);
        simd.enter(
            #[inline(always)]
            // SAFETY: the caller's promise.
            move || unsafe {
                for first in keys.step_by(2 * S::LANES) {
                    let known = &mut self.magnitudes[first..][..2 * S::LANES];
                    for (index, to) in known.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                        let rows = from.four_rows::<QUANTISED>(first + 4 * index);
                        let mut most = [simd.bits(simd.splat(LEAST_VALUE)); 4];
                        for at in (0..width / S::LANES).map(|vector| vector * S::LANES) {
                            for (most, row) in most.iter_mut().zip(rows) {
                                *most = simd.max_int(*most, magnitude(simd, row.load(simd, at)));
                            }
                        }
                        write(to, simd.greatest_ints(most));
                        ahead.advance(FIXING * width / 16);
                    }
                    let mut factors = [[0.0_f32; 16]; 2];
                    for (half, to) in factors.iter_mut().enumerate() {
                        let known = read(known.as_ptr().add(half * S::LANES));
                        write(to, simd.div(simd.splat(Self::GREATEST), known));
                    }
                    for key in 0..S::LANES {
                        let low = Cached::<QUANTISED>(from.data.add((first + key) * from.stride));
                        let high = Cached::<QUANTISED>(low.0.add(S::LANES * from.stride));
                        let factors = [simd.splat(factors[0][key]), simd.splat(factors[1][key])];
                        for at in (0..width / S::LANES).map(|vector| vector * S::LANES) {
                            let words =
                                pair(simd, [low.load(simd, at), high.load(simd, at)], factors);
                            write(to.add((first / 2 + key) * width + at), words);
                        }
                        ahead.advance(FIXING * width / 32);
                    }
                }
                ahead
            },
        )
    }
}

/// The product of at most `BAND` rows with `right`, over some of their pairs. Each sum is written as
/// a float.
pub struct Product<'a> {
    pub left: &'a Words,
    pub rows: Range<usize>,
    pub right: &'a Words,
    pub depth: Range<usize>,
    pub columns: Range<usize>,
    /// As wide as `right`.
    pub to: &'a mut [f32],
}

impl Product<'_> {
    /// # Safety
    /// Those words of `right` have been written.
    pub unsafe fn compute<S: Simd>(self, simd: S, ahead: &mut Ahead) {
        // As many columns at a time as the registers hold, to keep enough sums in flight.
        let fits = |vectors: usize| self.columns.len().is_multiple_of(vectors * S::LANES);
        macro_rules! widest {
            ($rows:literal) => {
                match () {
                    _ if (S::WIDE || $rows <= 2) && fits(4) => product::<S, $rows, 4>,
                    _ if S::WIDE && !fits(2) => product::<S, $rows, 1>,
                    _ => product::<S, $rows, 2>,
                }
            };
        }
        let product = match self.rows.len() {
            1 => widest!(1),
            2 => widest!(2),
            3 => widest!(3),
            4 => widest!(4),
            5 => widest!(5),
            _ => widest!(6),
        };
        *ahead = product(simd, self, *ahead);
    }
}

fn product<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    Product { left, rows, right, depth, columns, to }: Product<'_>,
    mut ahead: Ahead,
) -> Ahead {
    /// Memory is asked for after this many pairs.
    const RUN: usize = 16;
    let width = right.width;
    assert!(rows.len() == ROWS && depth.end <= left.width && columns.end <= width);
    assert!(depth.len().is_multiple_of(RUN) && depth.end * width <= 16 * right.lines.len());
    let left: [_; ROWS] = std::array::from_fn(|row| left.row(rows.start + row));
    let (right, to) = (right.row(0), to[..ROWS * width].as_mut_ptr());
    simd.enter(
        #[inline(always)]
        // SAFETY: the ranges were checked above.
        move || unsafe {
            for step in 0..columns.len() / (VECTORS * S::LANES) {
                let column = columns.start + step * VECTORS * S::LANES;
                let mut sums = [[simd.splat_int(0); VECTORS]; ROWS];
                for first in (0..depth.len() / RUN).map(|run| depth.start + run * RUN) {
                    ahead.advance(RUN * ROWS * VECTORS * S::LANES / 16);
                    for at in first..first + RUN {
                        let terms: [S::Ints; VECTORS] = read(right.add(at * width + column));
                        for (sums, left) in sums.iter_mut().zip(left) {
                            let left = simd.splat_int(*left.add(at));
                            for (sum, term) in sums.iter_mut().zip(terms) {
                                *sum = simd.dot_shorts(*sum, left, term);
                            }
                        }
                    }
                }
                for (row, sums) in sums.into_iter().enumerate() {
                    for (vector, sum) in sums.into_iter().enumerate() {
                        write(to.add(row * width + column + vector * S::LANES), simd.float(sum));
                    }
                }
            }
            ahead
        },
    )
}
