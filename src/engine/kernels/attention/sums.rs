//! A row's result is the merge, in order, of its own sums over each block. So it has the same bits
//! whichever rows, threads and padding it was computed with.

use super::softmax::LEAST_EXPONENT;
use crate::engine::kernels::simd::{Simd, read, write};

/// For each of some rows, a weighted sum of values that is not yet divided by its weights.
#[derive(Default)]
pub struct Sums {
    pub weights: Vec<Weight>,
    pub values: Vec<f32>,
}

/// The weights add up to `total` times two to the power `peak`, which is a whole number.
#[derive(Clone, Copy)]
pub struct Weight {
    pub peak: f32,
    pub total: f32,
    /// What the row's values have yet to be multiplied by.
    pub unit: f32,
}

impl Weight {
    pub const NOTHING: Self = Self { peak: f32::NEG_INFINITY, total: 0.0, unit: 1.0 };
}

impl Sums {
    /// Takes the next block into the rows from `first` on, one for each of `weights`.
    pub fn merge<S: Simd>(
        &mut self,
        simd: S,
        first: usize,
        weights: &[Weight],
        values: &[f32],
        width: usize,
    ) {
        let ours = &mut self.weights[first..][..weights.len()];
        let to = self.values[first * width..][..weights.len() * width].as_mut_ptr();
        let from = values[..weights.len() * width].as_ptr();
        simd.enter(
            #[inline(always)]
            move || {
                for (row, (weight, added)) in ours.iter_mut().zip(weights).enumerate() {
                    if added.total == 0.0 {
                        continue;
                    }
                    let peak = if weight.peak > added.peak { weight.peak } else { added.peak };
                    let (old, new) = (fade(weight.peak - peak), fade(added.peak - peak));
                    weight.peak = peak;
                    weight.total = weight.total * old + added.total * new;
                    let (old, new) = (simd.splat(old), simd.splat(new * added.unit));
                    for at in (0..width / S::LANES).map(|vector| row * width + vector * S::LANES) {
                        // SAFETY: both were cut to these rows.
                        unsafe {
                            let more = simd.mul(read(from.add(at)), new);
                            write(to.add(at), simd.fma(read(to.add(at)), old, more));
                        }
                    }
                }
            },
        )
    }

    /// Writes a merged row's result. One that saw no key is all zeros.
    pub fn average(&self, row: usize, to: &mut [f32]) {
        let total = self.weights[row].total;
        let share = if total == 0.0 { 0.0 } else { total.recip() };
        let values = &self.values[row * to.len()..];
        to.iter_mut().zip(values).for_each(|(to, value)| *to = value * share);
    }
}

/// Two to a whole power that is not positive.
#[inline(always)]
fn fade(power: f32) -> f32 {
    if power >= LEAST_EXPONENT { f32::from_bits(((127.0 + power) as u32) << 23) } else { 0.0 }
}
