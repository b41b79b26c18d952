//! Each operation in plain arithmetic. Tests hold every kernel, on each instruction set, to the bits
//! that it gives here with as many lanes.

use std::array::from_fn;

use super::{Simd, read};

#[derive(Clone, Copy, Debug)]
pub struct Scalar<const LANES: usize>;

fn zip<T: Copy, const N: usize>(a: [T; N], b: [T; N], operation: impl Fn(T, T) -> T) -> [T; N] {
    from_fn(|lane| operation(a[lane], b[lane]))
}

/// Adds the second half to the first, until one number is left.
fn sum_by_halves(numbers: &[f32]) -> f32 {
    let (low, high) = numbers.split_at(numbers.len() / 2);
    match low {
        [] => high[0],
        _ => sum_by_halves(&Vec::from_iter(low.iter().zip(high).map(|(a, b)| a + b))),
    }
}

/// Makes each entry a method. Inlined, they would take minutes to compile.
macro_rules! operations {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(never)]
        fn $name(self, $($argument: $kind),*) -> $result {
            $body
        }
    )*};
}

impl<const N: usize> Simd for Scalar<N> {
    const BIAS: u8 = 0;
    type Floats = [f32; N];
    type Ints = [i32; N];
    type Shorts = [u16; N];
    type Bytes = [i8; N];

    #[inline(never)]
    fn enter<T>(self, kernel: impl FnOnce() -> T) -> T {
        kernel()
    }

    operations! {
        splat(a: f32) -> [f32; N] = [a; N];
        add(a: [f32; N], b: [f32; N]) -> [f32; N] = zip(a, b, |a, b| a + b);
        sub(a: [f32; N], b: [f32; N]) -> [f32; N] = zip(a, b, |a, b| a - b);
        mul(a: [f32; N], b: [f32; N]) -> [f32; N] = zip(a, b, |a, b| a * b);
        div(a: [f32; N], b: [f32; N]) -> [f32; N] = zip(a, b, |a, b| a / b);
        max(a: [f32; N], b: [f32; N]) -> [f32; N] = zip(a, b, |a, b| if a > b { a } else { b });
        min(a: [f32; N], b: [f32; N]) -> [f32; N] = zip(a, b, |a, b| if a < b { a } else { b });
        fma(a: [f32; N], b: [f32; N], c: [f32; N]) -> [f32; N] =
            from_fn(|lane| a[lane].mul_add(b[lane], c[lane]));
        before_loads(a: [f32; N]) -> [f32; N] = a;
        zero_below(a: [f32; N], bound: f32, value: [f32; N]) -> [f32; N] =
            zip(a, value, |a, value| if a < bound { 0.0 } else { value });
        below(a: [f32; N], bound: f32) -> u32 =
            (0..N).map(|lane| u32::from(a[lane] < bound) << lane).sum();

        greatest(a: [f32; N]) -> f32 = a.into_iter().fold(f32::NEG_INFINITY, f32::max);
        totals(a: [[f32; N]; 4]) -> [f32; 4] =
            a.map(|lanes| sum_by_halves(&Vec::from_iter(lanes.chunks(4).map(sum_by_halves))));
        greatest_ints(a: [[i32; N]; 4]) -> [i32; 4] =
            a.map(|lanes| lanes.into_iter().fold(i32::MIN, i32::max));

        widen_f16(a: [u16; N]) -> [f32; N] = a.map(|bits| half::f16::from_bits(bits).to_f32());
        widen_bf16(a: [u16; N]) -> [f32; N] = a.map(|bits| half::bf16::from_bits(bits).to_f32());
        widen_i8(a: [i8; N]) -> [i32; N] = a.map(i32::from);
        narrow(a: [i32; N]) -> [u16; N] = a.map(|a| a as u16);
        float(a: [i32; N]) -> [f32; N] = a.map(|a| a as f32);
        bits(a: [f32; N]) -> [i32; N] = a.map(|a| a.to_bits() as i32);
        with_bits(a: [i32; N]) -> [f32; N] = a.map(|a| f32::from_bits(a as u32));

        splat_int(a: i32) -> [i32; N] = [a; N];
        add_int(a: [i32; N], b: [i32; N]) -> [i32; N] = zip(a, b, i32::wrapping_add);
        mul_int(a: [i32; N], b: [i32; N]) -> [i32; N] = zip(a, b, i32::wrapping_mul);
        max_int(a: [i32; N], b: [i32; N]) -> [i32; N] = zip(a, b, i32::max);
        or(a: [i32; N], b: [i32; N]) -> [i32; N] = zip(a, b, |a, b| a | b);
        and(a: [i32; N], mask: u32) -> [i32; N] = a.map(|a| a & mask as i32);
        xor(a: [i32; N], mask: u32) -> [i32; N] = a.map(|a| a ^ mask as i32);
        shift_left(a: [i32; N], by: usize) -> [i32; N] = a.map(|a| a << by);
        shift_right(a: [i32; N], by: usize) -> [i32; N] = a.map(|a| (a as u32 >> by) as i32);
        top_byte(a: [i32; N]) -> [i32; N] = a.map(|a| a >> 24);
        look_up(a: [i32; N], table: [u8; 16]) -> [i32; N] =
            a.map(|a| i32::from_le_bytes(a.to_le_bytes().map(|byte| table[usize::from(byte)])));

        dot_shorts(sum: [i32; N], a: [i32; N], b: [i32; N]) -> [i32; N] = from_fn(|lane| {
            let product = |shift: u32| (a[lane] << shift >> 16) * (b[lane] << shift >> 16);
            sum[lane].wrapping_add(product(0)).wrapping_add(product(16))
        });
        begin_dot(sum: [i32; N], _bits: u32) -> [i32; N] = sum;
        dot(run: [i32; N], weights: [i32; N], inputs: [i32; N], bits: u32) -> [i32; N] =
            from_fn(|lane| {
                let pairs = weights[lane].to_le_bytes().into_iter().zip(inputs[lane].to_le_bytes());
                pairs.fold(run[lane], |sum, (weight, input)| {
                    assert!(u32::from(weight) >> bits == 0);
                    sum.wrapping_add(i32::from(weight as i8) * i32::from(input as i8))
                })
            });
        end_dot(_sum: [i32; N], run: [i32; N], _bits: u32) -> [i32; N] = run;
        dots_at_most(_bits: u32) -> usize = 8;
    }

    #[inline(never)]
    unsafe fn transposed(self, first: *const u8, stride: usize) -> [[i32; N]; 4] {
        // SAFETY: the caller's promise.
        from_fn(|word| from_fn(|row| unsafe { read(first.add(row * stride + 4 * word)) }))
    }
}
