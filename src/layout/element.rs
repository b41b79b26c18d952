//! The kinds of number in a state, and what can be told from their bytes.

use serde::{Deserialize, Serialize};

/// The engine's code for a kind of number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Element(pub u32);

/// NaN and the infinities are the numbers whose exponent is all ones.
const SINGLE_EXPONENT: u32 = 0x7f80_0000;
const HALF_EXPONENT: u16 = 0x7c00;
const BFLOAT_EXPONENT: u16 = 0x7f80;
/// A scale in half precision, and 32 signed bytes.
const Q8_0_BLOCK: usize = 34;

impl Element {
    const F32: Self = Self(0);
    const F16: Self = Self(1);
    const Q8_0: Self = Self(8);
    const BF16: Self = Self(30);
    /// Bytes that are not looked into.
    pub(super) const OPAQUE: Self = Self(u32::MAX);

    pub fn of_torch(name: &str) -> Self {
        match name {
            "torch.float32" => Self::F32,
            "torch.float16" => Self::F16,
            "torch.bfloat16" => Self::BF16,
            _ => Self::OPAQUE,
        }
    }

    /// Every restored byte passes here. The loops have no early exit, so that they are vectorised.
    pub fn all_finite(self, bytes: &[u8]) -> bool {
        match self {
            Self::F32 => {
                let exponents = singles(bytes).map(|bits| bits & SINGLE_EXPONENT);
                exponents.fold(0, u32::max) != SINGLE_EXPONENT
            }
            Self::F16 => are_finite(halves(bytes), HALF_EXPONENT),
            Self::BF16 => are_finite(halves(bytes), BFLOAT_EXPONENT),
            Self::Q8_0 => {
                let blocks = bytes.as_chunks::<Q8_0_BLOCK>().0.iter();
                let scales = blocks.map(|block| u16::from_le_bytes([block[0], block[1]]));
                are_finite(scales, HALF_EXPONENT)
            }
            _ => true,
        }
    }

    /// The sign is left out, because a rotated zero may be a negative one.
    pub fn all_zero(self, bytes: &[u8]) -> bool {
        match self {
            Self::F32 => singles(bytes).all(|bits| bits << 1 == 0),
            Self::F16 | Self::BF16 => halves(bytes).all(|bits| bits << 1 == 0),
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

fn are_finite(numbers: impl Iterator<Item = u16>, exponent: u16) -> bool {
    numbers.map(|bits| bits & exponent).fold(0, u16::max) != exponent
}

#[test]
fn one_bad_number_is_found_wherever_it_lies() {
    use half::{bf16, f16};

    let encode = |element, number: f32| match element {
        Element::F32 => number.to_le_bytes().to_vec(),
        Element::F16 => f16::from_f32(number).to_le_bytes().to_vec(),
        Element::BF16 => bf16::from_f32(number).to_le_bytes().to_vec(),
        _ => [&f16::from_f32(number).to_le_bytes()[..], &[0xff; 32]].concat(),
    };
    for element in [Element::F32, Element::F16, Element::BF16, Element::Q8_0] {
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
