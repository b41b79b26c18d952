//! The vector operations of the kernels, each in AVX2 and in AVX-512, so that a kernel is written
//! once. A value of a [`Simd`] type proves that this CPU has its instructions.
//!
//! A kernel gets the instructions only by being inlined into [`Simd::enter`]. So its functions and
//! closures are `#[inline(always)]`, and it uses plain loops instead of `map` and `from_fn`.

use std::arch::x86_64::*;
use std::mem::transmute;

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

/// With VNNI.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

#[derive(Clone, Copy, Debug)]
pub enum InstructionSet {
    Avx2(Avx2),
    Avx512(Avx512),
}

impl InstructionSet {
    /// Those that this CPU has, the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        use std::is_x86_feature_detected as has;
        let avx2 = has!("avx2") && has!("fma") && has!("f16c");
        let avx512 = has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
        let avx512 = (avx2 && avx512 && has!("avx512vnni")).then_some(Self::Avx512(Avx512(())));
        avx512.into_iter().chain(avx2.then_some(Self::Avx2(Avx2(()))))
    }
}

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

/// Asks for the cache lines of so many bytes at any address, even one that is not mapped.
#[inline(always)]
pub fn prefetch(first: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        // SAFETY: every x86-64 CPU has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(first.wrapping_add(64 * line).cast()) }
    }
}

/// Asks for one line that is needed soon enough to wait in the first cache.
#[inline(always)]
pub fn prefetch_near(line: *const u8) {
    // SAFETY: every x86-64 CPU has the instruction, and it never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(line.cast()) }
}

/// Stops the compiler from reordering sums, which can double a kernel's time. It would finish one
/// integer sum before it starts the next, which leaves the CPU waiting for each.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sum: __m256i) -> __m256i {
    // SAFETY: it has no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags))
    };
    sum
}

/// Repeats a block of code with each value as a constant. Left as a loop, it would shift by
/// variable amounts and keep its vectors in memory.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),*] $body:block) => { $({ let $name: usize = $value; $body })* };
}
pub(crate) use unrolled;

/// Each entry is a signature, then the operation in AVX2, then in AVX-512.
macro_rules! operations {
    ($($(#[$doc:meta])* $name:ident($($arg:ident: $kind:ty),*) -> $out:ty = $avx2:expr, $avx512:expr;)*) => {
        pub trait Simd: Copy {
            /// The 32-bit numbers in a vector.
            const LANES: usize = size_of::<Self::Floats>() / 4;
            /// Whether there are 32 registers and VNNI.
            const WIDE: bool = Self::LANES == 16;
            type Floats: Copy;
            type Ints: Copy;
            /// As many 16-bit numbers, and as many 8-bit ones.
            type Shorts: Copy;
            type Bytes: Copy;

            /// Runs `kernel` in a function of its own, which may use the instructions.
            fn enter<T>(self, kernel: impl FnOnce() -> T) -> T;

            $($(#[$doc])* fn $name(self, $($arg: $kind),*) -> $out;)*
        }
        operations!(Avx2, "avx2,fma,f16c", __m256, __m256i, __m128i, i64,
            $($name($($arg: $kind),*) -> $out = $avx2;)*);
        operations!(Avx512, "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni",
            __m512, __m512i, __m256i, __m128i, $($name($($arg: $kind),*) -> $out = $avx512;)*);
    };
    ($set:ident, $features:literal, $floats:ty, $ints:ty, $shorts:ty, $bytes:ty,
        $($name:ident($($arg:ident: $kind:ty),*) -> $out:ty = $body:expr;)*) => {
        impl Simd for $set {
            type Floats = $floats;
            type Ints = $ints;
            type Shorts = $shorts;
            type Bytes = $bytes;

            #[inline(always)]
            fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
                #[inline(never)]
                #[target_feature(enable = $features)]
                fn enabled<T>(kernel: impl FnOnce() -> T) -> T {
                    kernel()
                }
                // SAFETY: `self` proves that the CPU has the instructions.
                unsafe { enabled(kernel) }
            }

            $(#[inline(always)]
            #[allow(unused_unsafe, unused_variables)]
            fn $name(self, $($arg: $kind),*) -> $out {
                // SAFETY: `self` proves that the CPU has the instructions, and none touches memory.
                unsafe { $body }
            })*
        }
    };
}

operations! {
    splat(a: f32) -> Self::Floats = _mm256_set1_ps(a), _mm512_set1_ps(a);
    add(a: Self::Floats, b: Self::Floats) -> Self::Floats = _mm256_add_ps(a, b), _mm512_add_ps(a, b);
    sub(a: Self::Floats, b: Self::Floats) -> Self::Floats = _mm256_sub_ps(a, b), _mm512_sub_ps(a, b);
    mul(a: Self::Floats, b: Self::Floats) -> Self::Floats = _mm256_mul_ps(a, b), _mm512_mul_ps(a, b);
    div(a: Self::Floats, b: Self::Floats) -> Self::Floats = _mm256_div_ps(a, b), _mm512_div_ps(a, b);
    max(a: Self::Floats, b: Self::Floats) -> Self::Floats = _mm256_max_ps(a, b), _mm512_max_ps(a, b);
    /// `b` if either is NaN.
    min(a: Self::Floats, b: Self::Floats) -> Self::Floats = _mm256_min_ps(a, b), _mm512_min_ps(a, b);
    /// `a * b + c`, rounded once.
    fma(a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats =
        _mm256_fmadd_ps(a, b, c), _mm512_fmadd_ps(a, b, c);
    /// `a`, computed before any later load. Tuned for no particular CPU, the compiler loads early,
    /// and spills sums that fill the 16 registers of AVX2.
    before_loads(a: Self::Floats) -> Self::Floats = _mm256_castsi256_ps(in_order(_mm256_castps_si256(a))), a;
    first(a: Self::Floats) -> f32 = _mm256_cvtss_f32(a), _mm512_cvtss_f32(a);
    /// `value`, but zero where `a < bound`.
    zero_below(a: Self::Floats, bound: Self::Floats, value: Self::Floats) -> Self::Floats =
        _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(a, bound), value),
        _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(a, bound), value);

    greatest(a: Self::Floats) -> f32 = {
        let a = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
        let a = _mm_max_ps(a, _mm_movehl_ps(a, a));
        _mm_cvtss_f32(_mm_max_ps(a, _mm_movehdup_ps(a)))
    }, _mm512_reduce_max_ps(a);
    total(a: Self::Floats) -> f32 = {
        let a = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
        let a = _mm_add_ps(a, _mm_movehl_ps(a, a));
        _mm_cvtss_f32(_mm_add_ps(a, _mm_movehdup_ps(a)))
    }, _mm512_reduce_add_ps(a);
    /// The sum of each vector's lanes, all four in the same order.
    totals(a: [Self::Floats; 4]) -> [f32; 4] = {
        let b = _mm256_add_ps(_mm256_unpacklo_ps(a[0], a[1]), _mm256_unpackhi_ps(a[0], a[1]));
        let c = _mm256_add_ps(_mm256_unpacklo_ps(a[2], a[3]), _mm256_unpackhi_ps(a[2], a[3]));
        let a = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(b, c), _mm256_shuffle_ps::<0xee>(b, c));
        transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a)))
    }, {
        let b = _mm512_add_ps(_mm512_unpacklo_ps(a[0], a[1]), _mm512_unpackhi_ps(a[0], a[1]));
        let c = _mm512_add_ps(_mm512_unpacklo_ps(a[2], a[3]), _mm512_unpackhi_ps(a[2], a[3]));
        let a = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(b, c), _mm512_shuffle_ps::<0xee>(b, c));
        let a = _mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a));
        transmute::<__m128, [f32; 4]>(_mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a)))
    };

    widen_f16(a: Self::Shorts) -> Self::Floats = _mm256_cvtph_ps(a), _mm512_cvtph_ps(a);
    widen_bf16(a: Self::Shorts) -> Self::Floats =
        _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(a))),
        _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(a)));
    to_f16(a: Self::Floats) -> Self::Shorts =
        _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a);
    widen_i8(a: Self::Bytes) -> Self::Ints = _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(a)), _mm512_cvtepi8_epi32(a);
    /// The low 16 bits of each lane.
    narrow(a: Self::Ints) -> Self::Shorts = {
        let a = _mm256_and_si256(a, _mm256_set1_epi32(0xffff));
        _mm_packus_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a))
    }, _mm512_cvtepi32_epi16(a);
    round(a: Self::Floats) -> Self::Ints = _mm256_cvtps_epi32(a), _mm512_cvtps_epi32(a);
    float(a: Self::Ints) -> Self::Floats = _mm256_cvtepi32_ps(a), _mm512_cvtepi32_ps(a);
    bits(a: Self::Floats) -> Self::Ints = _mm256_castps_si256(a), _mm512_castps_si512(a);
    with_bits(a: Self::Ints) -> Self::Floats = _mm256_castsi256_ps(a), _mm512_castsi512_ps(a);

    splat_int(a: i32) -> Self::Ints = _mm256_set1_epi32(a), _mm512_set1_epi32(a);
    add_int(a: Self::Ints, b: Self::Ints) -> Self::Ints = _mm256_add_epi32(a, b), _mm512_add_epi32(a, b);
    or(a: Self::Ints, b: Self::Ints) -> Self::Ints = _mm256_or_si256(a, b), _mm512_or_si512(a, b);
    and(a: Self::Ints, mask: u32) -> Self::Ints =
        _mm256_and_si256(a, _mm256_set1_epi32(mask as i32)), _mm512_and_si512(a, _mm512_set1_epi32(mask as i32));
    shift_left(a: Self::Ints, by: usize) -> Self::Ints =
        _mm256_sll_epi32(a, _mm_cvtsi32_si128(by as i32)), _mm512_sll_epi32(a, _mm_cvtsi32_si128(by as i32));
    shift_right(a: Self::Ints, by: usize) -> Self::Ints =
        _mm256_srl_epi32(a, _mm_cvtsi32_si128(by as i32)), _mm512_srl_epi32(a, _mm_cvtsi32_si128(by as i32));
    /// The highest byte of each lane, as a signed number.
    top_byte(a: Self::Ints) -> Self::Ints = _mm256_srai_epi32::<24>(a), _mm512_srai_epi32::<24>(a);

    /// Adds to each lane the products of its four bytes: `weights` of so many `bits`, and signed
    /// `inputs`. Weights of 8 bits are signed, and with VNNI count as 128 more. The others are unsigned.
    dot(sum: Self::Ints, weights: Self::Ints, inputs: Self::Ints, bits: u32) -> Self::Ints = {
        let pairs = match bits {
            8 => _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights)),
            _ => _mm256_maddubs_epi16(weights, inputs),
        };
        in_order(match bits {
            8 => _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))),
            _ => _mm256_add_epi16(sum, pairs),
        })
    }, match bits {
        8 => _mm512_dpbusd_epi32(sum, _mm512_xor_si512(weights, _mm512_set1_epi8(-128)), inputs),
        _ => _mm512_dpbusd_epi32(sum, weights, inputs),
    };
    /// The result of calls of `dot`. Those of `dots_at_most` calls fit the 16 bits that AVX2 sums in.
    end_dot(sum: Self::Ints, bits: u32) -> Self::Ints =
        if bits == 8 { sum } else { _mm256_madd_epi16(sum, _mm256_set1_epi16(1)) }, sum;
    dots_at_most(bits: u32) -> usize = if bits == 8 { 8 } else { 128 >> bits }, 8;

    /// A vector of the first two parts, or of all four.
    join(a: [__m128i; 4]) -> Self::Ints = _mm256_set_m128i(a[1], a[0]), {
        let low = _mm512_castsi256_si512(_mm256_set_m128i(a[1], a[0]));
        _mm512_inserti64x4::<1>(low, _mm256_set_m128i(a[3], a[2]))
    };
    /// Interleaves the 32-bit numbers within each 128 bits.
    interleave(a: Self::Ints, b: Self::Ints) -> [Self::Ints; 2] =
        [_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b)],
        [_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b)];
}

/// Reads 16 bytes from each of `LANES` rows, and gives each row a lane: vector `i` holds every row's
/// bytes `4 * i..4 * i + 4`.
///
/// # Safety
/// Those bytes are readable.
#[inline(always)]
pub unsafe fn transposed<S: Simd>(simd: S, first: *const u8, stride: usize) -> [S::Ints; 4] {
    let mut rows = [simd.splat_int(0); 4];
    for (row, to) in rows.iter_mut().enumerate() {
        // SAFETY: zeros are a valid vector.
        let mut parts: [__m128i; 4] = unsafe { std::mem::zeroed() };
        for (part, to) in parts[..S::LANES / 4].iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *to = unsafe { read(first.add((4 * part + row) * stride)) };
        }
        *to = simd.join(parts);
    }
    let ([a, b], [c, d]) = (simd.interleave(rows[0], rows[2]), simd.interleave(rows[1], rows[3]));
    let ([a, c], [b, d]) = (simd.interleave(a, c), simd.interleave(b, d));
    [a, c, b, d]
}
