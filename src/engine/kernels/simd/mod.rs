//! The vector operations that the kernels are written in, once for every instruction set. A value of
//! a [`Simd`] type proves that this CPU has its instructions. `scalar.rs` says what each must give.
//!
//! A kernel gets the instructions only by being inlined into [`Simd::enter`]. So its functions and
//! closures are `#[inline(always)]`, and it uses plain loops instead of `map` and `from_fn`.

#[cfg(test)]
mod scalar;
mod x86;

use std::f32::consts::{LN_2, LOG2_E};

#[cfg(test)]
pub use scalar::Scalar;
pub use x86::{Hint, InstructionSet};

pub trait Simd: Copy + 'static {
    /// The 32-bit numbers in a vector.
    const LANES: usize = size_of::<Self::Floats>() / 4;
    /// Whether there are 32 registers.
    const WIDE: bool = Self::LANES == 16;
    /// What `dot` needs added to signed weights of 8 bits.
    const BIAS: u8;
    type Floats: Copy;
    type Ints: Copy;
    /// As many 16-bit numbers, and as many 8-bit ones.
    type Shorts: Copy;
    type Bytes: Copy;

    /// Runs `kernel` in a function of its own, which may use the instructions.
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T;

    fn splat(self, a: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` if either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` if either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `a`, computed before any later load. Tuned for no particular CPU, the compiler loads early,
    /// and spills sums that fill the 16 registers of AVX2.
    fn before_loads(self, a: Self::Floats) -> Self::Floats;
    /// `value`, but zero where `a < bound`.
    fn zero_below(self, a: Self::Floats, bound: f32, value: Self::Floats) -> Self::Floats;
    /// A bit for each lane where `a < bound`.
    fn below(self, a: Self::Floats, bound: f32) -> u32;

    fn greatest(self, a: Self::Floats) -> f32;
    /// The sum of each vector's lanes, all four in the same order.
    fn totals(self, a: [Self::Floats; 4]) -> [f32; 4];
    /// The greatest lane of each vector.
    fn greatest_ints(self, a: [Self::Ints; 4]) -> [i32; 4];

    fn widen_f16(self, a: Self::Shorts) -> Self::Floats;
    fn widen_bf16(self, a: Self::Shorts) -> Self::Floats;
    fn widen_i8(self, a: Self::Bytes) -> Self::Ints;
    /// The low 16 bits of each lane.
    fn narrow(self, a: Self::Ints) -> Self::Shorts;
    fn float(self, a: Self::Ints) -> Self::Floats;
    fn bits(self, a: Self::Floats) -> Self::Ints;
    fn with_bits(self, a: Self::Ints) -> Self::Floats;

    fn splat_int(self, a: i32) -> Self::Ints;
    fn add_int(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn mul_int(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn max_int(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn and(self, a: Self::Ints, mask: u32) -> Self::Ints;
    fn xor(self, a: Self::Ints, mask: u32) -> Self::Ints;
    fn shift_left(self, a: Self::Ints, by: usize) -> Self::Ints;
    fn shift_right(self, a: Self::Ints, by: usize) -> Self::Ints;
    /// The highest byte of each lane, as a signed number.
    fn top_byte(self, a: Self::Ints) -> Self::Ints;
    /// Replaces each byte, which is below 16, with that entry of the table.
    fn look_up(self, a: Self::Ints, table: [u8; 16]) -> Self::Ints;

    /// Adds to each lane the products of its two signed 16-bit halves.
    fn dot_shorts(self, sum: Self::Ints, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Begins a run of at most `dots_at_most` calls of `dot`, which `end_dot` adds to `sum`.
    fn begin_dot(self, sum: Self::Ints, bits: u32) -> Self::Ints;
    /// Adds to each lane the products of its four bytes: `weights` of so many `bits`, and signed
    /// `inputs`. Weights are unsigned, except for those of 8 bits where there is no `BIAS`.
    fn dot(self, run: Self::Ints, weights: Self::Ints, inputs: Self::Ints, bits: u32)
    -> Self::Ints;
    fn end_dot(self, sum: Self::Ints, run: Self::Ints, bits: u32) -> Self::Ints;
    fn dots_at_most(self, bits: u32) -> usize;

    /// Reads 16 bytes from each of `LANES` rows, and gives each row a lane: vector `i` holds every
    /// row's bytes `4 * i..4 * i + 4`.
    ///
    /// # Safety
    /// Those bytes are readable.
    unsafe fn transposed(self, first: *const u8, stride: usize) -> [Self::Ints; 4];

    /// The same for 32 bytes.
    ///
    /// # Safety
    /// Those bytes are readable.
    #[inline(always)]
    unsafe fn transposed_twice(self, first: *const u8, stride: usize) -> [Self::Ints; 8] {
        // SAFETY: the caller's promise.
        let ([a, b, c, d], [e, f, g, h]) =
            unsafe { (self.transposed(first, stride), self.transposed(first.add(16), stride)) };
        [a, b, c, d, e, f, g, h]
    }
}

/// Added to a float of small magnitude, it leaves that rounded, as an integer, in the sum's low bits.
pub const ROUNDER: f32 = (3 << 22) as f32;

/// Reads a vector, or anything else, from an address that need not be aligned.
///
/// # Safety
/// The bytes are readable, and valid for `T`.
#[inline(always)]
pub unsafe fn read<T>(from: *const impl Sized) -> T {
    // SAFETY: the caller's promise.
    unsafe { from.cast::<T>().read_unaligned() }
}

/// # Safety
/// The bytes are writable, and any value is valid there.
#[inline(always)]
pub unsafe fn write<T>(to: *mut impl Sized, value: T) {
    // SAFETY: the caller's promise.
    unsafe { to.cast::<T>().write_unaligned(value) }
}

/// The bits of each magnitude. Among them NaN is the greatest, where a float's maximum would drop it.
#[inline(always)]
pub fn magnitude<S: Simd>(simd: S, a: S::Floats) -> S::Ints {
    simd.and(simd.bits(a), i32::MAX as u32)
}

/// Two to a power between -126 and 126, good to 3 parts in 10 million.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, power: S::Floats) -> S::Floats {
    const SERIES: [f32; 5] = [0.009_671_513, 0.055_507_336, 0.240_222_42, LN_2, 1.0];
    let whole = simd.add(power, simd.splat(ROUNDER));
    let rest = simd.sub(power, simd.sub(whole, simd.splat(ROUNDER)));
    let mut value = simd.splat(0.001_326_472_7);
    for coefficient in SERIES {
        value = simd.fma(value, rest, simd.splat(coefficient));
    }
    simd.with_bits(simd.add_int(simd.bits(value), simd.shift_left(simd.bits(whole), 23)))
}

/// `1 / (1 + exp(-a))`, which is NaN if `a` is.
#[inline(always)]
pub fn sigmoid<S: Simd>(simd: S, a: S::Floats) -> S::Floats {
    let power = simd.mul(a, simd.splat(-LOG2_E));
    let power = simd.max(simd.splat(-100.0), simd.min(simd.splat(100.0), power));
    simd.div(simd.splat(1.0), simd.add(simd.splat(1.0), exp2(simd, power)))
}

/// Repeats a block of code with each value as a constant. Left as a loop, it would shift by
/// variable amounts and keep its vectors in memory.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),*] $body:block) => { $({ let $name: usize = $value; $body })* };
}
pub(crate) use unrolled;
