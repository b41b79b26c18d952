//! AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::LazyLock;

use super::{Simd, read};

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

/// Which caches a line is asked into.
#[derive(Clone, Copy)]
pub enum Hint {
    Second,
    First,
}

impl Hint {
    /// The faster for memory that is read as soon as it arrives.
    pub fn for_streaming() -> Self {
        static IS_AMD: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");
        // Intel's first cache can wait for far fewer lines than its second.
        if *IS_AMD { Self::First } else { Self::Second }
    }

    /// Asks for the line at any address, even one that is not mapped.
    #[inline(always)]
    pub fn prefetch(self, address: usize) {
        let line = std::ptr::without_provenance(address);
        // SAFETY: every x86-64 CPU has the instructions, and they never fault.
        unsafe {
            match self {
                Self::Second => _mm_prefetch::<_MM_HINT_T1>(line),
                Self::First => _mm_prefetch::<_MM_HINT_T0>(line),
            }
        }
    }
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

/// Makes each entry a method that is always inlined.
macro_rules! operations {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name(self, $($argument: $kind),*) -> $result {
            // SAFETY: `self` proves that the CPU has the instructions, and none touches memory.
            unsafe { $body }
        }
    )*};
}

macro_rules! enter_with {
    ($features:literal) => {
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
    };
}

/// Transposes four vectors within each 128 bits, given the two instructions that interleave.
macro_rules! four_by_four {
    ($rows:expr, $low:ident, $high:ident) => {{
        let [a, b, c, d] = $rows;
        let [a, b, c, d] = [$low(a, c), $high(a, c), $low(b, d), $high(b, d)];
        [$low(a, c), $high(a, c), $low(b, d), $high(b, d)]
    }};
}

impl Simd for Avx2 {
    const BIAS: u8 = 0;
    type Floats = __m256;
    type Ints = __m256i;
    type Shorts = __m128i;
    type Bytes = i64;

    enter_with!("avx2,fma,f16c");

    operations! {
        splat(a: f32) -> __m256 = _mm256_set1_ps(a);
        add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        sub(a: __m256, b: __m256) -> __m256 = _mm256_sub_ps(a, b);
        mul(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        div(a: __m256, b: __m256) -> __m256 = _mm256_div_ps(a, b);
        max(a: __m256, b: __m256) -> __m256 = _mm256_max_ps(a, b);
        min(a: __m256, b: __m256) -> __m256 = _mm256_min_ps(a, b);
        fma(a: __m256, b: __m256, c: __m256) -> __m256 = _mm256_fmadd_ps(a, b, c);
        before_loads(a: __m256) -> __m256 = _mm256_castsi256_ps(in_order(_mm256_castps_si256(a)));
        zero_below(a: __m256, bound: f32, value: __m256) -> __m256 =
            _mm256_andnot_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(a, _mm256_set1_ps(bound)), value);
        below(a: __m256, bound: f32) -> u32 =
            _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(a, _mm256_set1_ps(bound))) as u32;

        greatest(a: __m256) -> f32 = {
            let a = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            let a = _mm_max_ps(a, _mm_movehl_ps(a, a));
            _mm_cvtss_f32(_mm_max_ps(a, _mm_movehdup_ps(a)))
        };
        totals(a: [__m256; 4]) -> [f32; 4] = {
            let b = _mm256_add_ps(_mm256_unpacklo_ps(a[0], a[1]), _mm256_unpackhi_ps(a[0], a[1]));
            let c = _mm256_add_ps(_mm256_unpacklo_ps(a[2], a[3]), _mm256_unpackhi_ps(a[2], a[3]));
            let a = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(b, c), _mm256_shuffle_ps::<0xee>(b, c));
            let a = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            transmute::<__m128, [f32; 4]>(a)
        };
        greatest_ints(a: [__m256i; 4]) -> [i32; 4] = {
            let [a, b, c, d] = four_by_four!(a, _mm256_unpacklo_epi32, _mm256_unpackhi_epi32);
            let a = _mm256_max_epi32(_mm256_max_epi32(a, b), _mm256_max_epi32(c, d));
            let a = _mm_max_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            transmute::<__m128i, [i32; 4]>(a)
        };

        widen_f16(a: __m128i) -> __m256 = _mm256_cvtph_ps(a);
        widen_bf16(a: __m128i) -> __m256 =
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(a)));
        widen_i8(a: i64) -> __m256i = _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(a));
        narrow(a: __m256i) -> __m128i = {
            let a = _mm256_and_si256(a, _mm256_set1_epi32(0xffff));
            _mm_packus_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a))
        };
        float(a: __m256i) -> __m256 = _mm256_cvtepi32_ps(a);
        bits(a: __m256) -> __m256i = _mm256_castps_si256(a);
        with_bits(a: __m256i) -> __m256 = _mm256_castsi256_ps(a);

        splat_int(a: i32) -> __m256i = _mm256_set1_epi32(a);
        add_int(a: __m256i, b: __m256i) -> __m256i = _mm256_add_epi32(a, b);
        mul_int(a: __m256i, b: __m256i) -> __m256i = _mm256_mullo_epi32(a, b);
        max_int(a: __m256i, b: __m256i) -> __m256i = _mm256_max_epi32(a, b);
        or(a: __m256i, b: __m256i) -> __m256i = _mm256_or_si256(a, b);
        and(a: __m256i, mask: u32) -> __m256i = _mm256_and_si256(a, _mm256_set1_epi32(mask as i32));
        xor(a: __m256i, mask: u32) -> __m256i = _mm256_xor_si256(a, _mm256_set1_epi32(mask as i32));
        shift_left(a: __m256i, by: usize) -> __m256i =
            _mm256_sll_epi32(a, _mm_cvtsi32_si128(by as i32));
        shift_right(a: __m256i, by: usize) -> __m256i =
            _mm256_srl_epi32(a, _mm_cvtsi32_si128(by as i32));
        top_byte(a: __m256i) -> __m256i = _mm256_srai_epi32::<24>(a);
        look_up(a: __m256i, table: [u8; 16]) -> __m256i =
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(transmute::<[u8; 16], __m128i>(table)), a);

        dot_shorts(sum: __m256i, a: __m256i, b: __m256i) -> __m256i =
            in_order(_mm256_add_epi32(sum, _mm256_madd_epi16(a, b)));
        // Below 8 bits, a run is summed in 16 bits.
        begin_dot(sum: __m256i, bits: u32) -> __m256i =
            if bits == 8 { sum } else { _mm256_setzero_si256() };
        dot(run: __m256i, weights: __m256i, inputs: __m256i, bits: u32) -> __m256i = in_order(
            if bits == 8 {
                let inputs = _mm256_sign_epi8(inputs, weights);
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), inputs);
                _mm256_add_epi32(run, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            } else {
                _mm256_add_epi16(run, _mm256_maddubs_epi16(weights, inputs))
            }
        );
        end_dot(sum: __m256i, run: __m256i, bits: u32) -> __m256i = if bits == 8 {
            run
        } else {
            _mm256_add_epi32(sum, _mm256_madd_epi16(run, _mm256_set1_epi16(1)))
        };
        dots_at_most(bits: u32) -> usize = if bits == 8 { 8 } else { 128 >> bits };
    }

    #[inline(always)]
    unsafe fn transposed(self, first: *const u8, stride: usize) -> [__m256i; 4] {
        // SAFETY: the caller's promise, and `self` proves that the CPU has the instructions.
        unsafe {
            let mut rows = [_mm256_setzero_si256(); 4];
            for (row, to) in rows.iter_mut().enumerate() {
                let from = first.add(row * stride);
                *to = _mm256_set_m128i(read(from.add(4 * stride)), read(from));
            }
            four_by_four!(rows, _mm256_unpacklo_epi32, _mm256_unpackhi_epi32)
        }
    }
}

impl Simd for Avx512 {
    const BIAS: u8 = 128;
    type Floats = __m512;
    type Ints = __m512i;
    type Shorts = __m256i;
    type Bytes = __m128i;

    enter_with!("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni");

    operations! {
        splat(a: f32) -> __m512 = _mm512_set1_ps(a);
        add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fma(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        before_loads(a: __m512) -> __m512 = a;
        zero_below(a: __m512, bound: f32, value: __m512) -> __m512 =
            _mm512_maskz_mov_ps(_mm512_cmp_ps_mask::<_CMP_NLT_UQ>(a, _mm512_set1_ps(bound)), value);
        below(a: __m512, bound: f32) -> u32 =
            _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, _mm512_set1_ps(bound)).into();

        greatest(a: __m512) -> f32 = _mm512_reduce_max_ps(a);
        totals(a: [__m512; 4]) -> [f32; 4] = {
            let b = _mm512_add_ps(_mm512_unpacklo_ps(a[0], a[1]), _mm512_unpackhi_ps(a[0], a[1]));
            let c = _mm512_add_ps(_mm512_unpacklo_ps(a[2], a[3]), _mm512_unpackhi_ps(a[2], a[3]));
            let a = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(b, c), _mm512_shuffle_ps::<0xee>(b, c));
            let a = _mm256_add_ps(_mm512_castps512_ps256(a), _mm512_extractf32x8_ps::<1>(a));
            let a = _mm_add_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps::<1>(a));
            transmute::<__m128, [f32; 4]>(a)
        };
        greatest_ints(a: [__m512i; 4]) -> [i32; 4] = {
            let [a, b, c, d] = four_by_four!(a, _mm512_unpacklo_epi32, _mm512_unpackhi_epi32);
            let a = _mm512_max_epi32(_mm512_max_epi32(a, b), _mm512_max_epi32(c, d));
            let a = _mm256_max_epi32(_mm512_castsi512_si256(a), _mm512_extracti64x4_epi64::<1>(a));
            let a = _mm_max_epi32(_mm256_castsi256_si128(a), _mm256_extracti128_si256::<1>(a));
            transmute::<__m128i, [i32; 4]>(a)
        };

        widen_f16(a: __m256i) -> __m512 = _mm512_cvtph_ps(a);
        widen_bf16(a: __m256i) -> __m512 =
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(a)));
        widen_i8(a: __m128i) -> __m512i = _mm512_cvtepi8_epi32(a);
        narrow(a: __m512i) -> __m256i = _mm512_cvtepi32_epi16(a);
        float(a: __m512i) -> __m512 = _mm512_cvtepi32_ps(a);
        bits(a: __m512) -> __m512i = _mm512_castps_si512(a);
        with_bits(a: __m512i) -> __m512 = _mm512_castsi512_ps(a);

        splat_int(a: i32) -> __m512i = _mm512_set1_epi32(a);
        add_int(a: __m512i, b: __m512i) -> __m512i = _mm512_add_epi32(a, b);
        mul_int(a: __m512i, b: __m512i) -> __m512i = _mm512_mullo_epi32(a, b);
        max_int(a: __m512i, b: __m512i) -> __m512i = _mm512_max_epi32(a, b);
        or(a: __m512i, b: __m512i) -> __m512i = _mm512_or_si512(a, b);
        and(a: __m512i, mask: u32) -> __m512i = _mm512_and_si512(a, _mm512_set1_epi32(mask as i32));
        xor(a: __m512i, mask: u32) -> __m512i = _mm512_xor_si512(a, _mm512_set1_epi32(mask as i32));
        shift_left(a: __m512i, by: usize) -> __m512i =
            _mm512_sll_epi32(a, _mm_cvtsi32_si128(by as i32));
        shift_right(a: __m512i, by: usize) -> __m512i =
            _mm512_srl_epi32(a, _mm_cvtsi32_si128(by as i32));
        top_byte(a: __m512i) -> __m512i = _mm512_srai_epi32::<24>(a);
        look_up(a: __m512i, table: [u8; 16]) -> __m512i =
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(transmute::<[u8; 16], __m128i>(table)), a);

        dot_shorts(sum: __m512i, a: __m512i, b: __m512i) -> __m512i = _mm512_dpwssd_epi32(sum, a, b);
        begin_dot(sum: __m512i, _bits: u32) -> __m512i = sum;
        dot(run: __m512i, weights: __m512i, inputs: __m512i, _bits: u32) -> __m512i =
            _mm512_dpbusd_epi32(run, weights, inputs);
        end_dot(_sum: __m512i, run: __m512i, _bits: u32) -> __m512i = run;
        dots_at_most(_bits: u32) -> usize = 8;
    }

    #[inline(always)]
    unsafe fn transposed(self, first: *const u8, stride: usize) -> [__m512i; 4] {
        // SAFETY: the caller's promise, and `self` proves that the CPU has the instructions.
        unsafe {
            let mut rows = [_mm512_setzero_si512(); 4];
            for (row, to) in rows.iter_mut().enumerate() {
                let from = first.add(row * stride);
                let low = _mm256_set_m128i(read(from.add(4 * stride)), read(from));
                let high =
                    _mm256_set_m128i(read(from.add(12 * stride)), read(from.add(8 * stride)));
                *to = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(low), high);
            }
            four_by_four!(rows, _mm512_unpacklo_epi32, _mm512_unpackhi_epi32)
        }
    }

    #[inline(always)]
    unsafe fn transposed_twice(self, first: *const u8, stride: usize) -> [__m512i; 8] {
        // SAFETY: the caller's promise, and `self` proves that the CPU has the instructions.
        unsafe {
            let [mut left, mut right] = [[_mm512_setzero_si512(); 4]; 2];
            for (row, (left, right)) in left.iter_mut().zip(&mut right).enumerate() {
                let mut pairs = [_mm512_setzero_si512(); 2];
                for (index, to) in pairs.iter_mut().enumerate() {
                    let from = first.add((row + 8 * index) * stride);
                    let low = _mm512_castsi256_si512(read(from));
                    *to = _mm512_inserti64x4::<1>(low, read(from.add(4 * stride)));
                }
                *left = _mm512_shuffle_i32x4::<0b10_00_10_00>(pairs[0], pairs[1]);
                *right = _mm512_shuffle_i32x4::<0b11_01_11_01>(pairs[0], pairs[1]);
            }
            let [a, b, c, d] = four_by_four!(left, _mm512_unpacklo_epi32, _mm512_unpackhi_epi32);
            let [e, f, g, h] = four_by_four!(right, _mm512_unpacklo_epi32, _mm512_unpackhi_epi32);
            [a, b, c, d, e, f, g, h]
        }
    }
}
