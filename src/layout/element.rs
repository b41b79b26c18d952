//! The kinds of number in a state, and what can be told from their bytes.

use serde::{Deserialize, Serialize};

/// The engine's code for a kind of number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Element(pub u32);

/// NaN and the infinities are the numbers whose exponent is all ones.
const SINGLE_EXPONENT: u32 = 0x7f80_0000;
const HALF_EXPONENT: u16 = 0x7c00;
/// A scale in half precision, and 32 signed bytes.
const Q8_0_BLOCK: usize = 34;

impl Element {
    const F32: Self = Self(0);
    const F16: Self = Self(1);
    const Q8_0: Self = Self(8);

    /// Every restored byte passes here. The loops have no early exit, so that they are vectorised.
    pub fn all_finite(self, bytes: &[u8]) -> bool {
        match self {
            Self::F32 => {
                let exponents = singles(bytes).map(|bits| bits & SINGLE_EXPONENT);
                exponents.fold(0, u32::max) != SINGLE_EXPONENT
            }
            Self::F16 => are_finite_halves(halves(bytes)),
            Self::Q8_0 => {
                let blocks = bytes.as_chunks::<Q8_0_BLOCK>().0.iter();
                are_finite_halves(blocks.map(|block| u16::from_le_bytes([block[0], block[1]])))
            }
            _ => true,
        }
    }

    /// The sign is left out, because a rotated zero may be a negative one.
    pub fn all_zero(self, bytes: &[u8]) -> bool {
        match self {
            Self::F32 => singles(bytes).all(|bits| bits << 1 == 0),
            Self::F16 => halves(bytes).all(|bits| bits << 1 == 0),
            _ => bytes.iter().all(|&byte| byte == 0),
        }
    }
}

fn singles(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|&number| u32::from_le_bytes(number))
}

fn halves(bytes: &[u8]) -> impl Iterator<Item = u16> {
    bytes.as_chunks().0.iter().map(|&number| u16::from_le_bytes(number))
}

fn are_finite_halves(numbers: impl Iterator<Item = u16>) -> bool {
    numbers.map(|bits| bits & HALF_EXPONENT).fold(0, u16::max) != HALF_EXPONENT
}

#[test]
fn one_bad_number_is_found_wherever_it_lies() {
    use half::f16;

    let encode = |element, number: f32| match element {
        Element::F32 => number.to_le_bytes().to_vec(),
        Element::F16 => f16::from_f32(number).to_le_bytes().to_vec(),
        _ => [&f16::from_f32(number).to_le_bytes()[..], &[0xff; 32]].concat(),
    };
    for element in [Element::F32, Element::F16, Element::Q8_0] {
        let sound = vec![encode(element, -65_504.0); 70];
        assert!(element.all_finite(&sound.concat()));
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            for at in 0..sound.len() {
                let mut numbers = sound.clone();
                numbers[at] = encode(element, bad);
                assert!(!element.all_finite(&numbers.concat()), "{element:?}: {bad} at {at}");
            }
        }
    }
}
