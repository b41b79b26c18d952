//! Metadata values, kept as they are encoded: most are only ever hashed or written.

use std::collections::BTreeMap;

use serde_json::Value as Json;

/// Sorted, so that neither a converted file nor a digest depends on the order of insertion.
pub type Metadata = BTreeMap<String, Value>;

pub const U16: u32 = 2;
pub const U32: u32 = 4;
pub const I32: u32 = 5;
pub const F32: u32 = 6;
pub const BOOL: u32 = 7;
pub const STRING: u32 = 8;
pub const ARRAY: u32 = 9;

/// The size of one value of this type, where that is fixed.
pub fn fixed_size(kind: u32) -> Option<u64> {
    match kind {
        0 | 1 | BOOL => Some(1),
        U16 | 3 => Some(2),
        U32 | I32 | F32 => Some(4),
        10..=12 => Some(8),
        _ => None,
    }
}

/// A type tag, then the payload.
#[derive(PartialEq)]
pub struct Value(pub(super) Vec<u8>);

impl Value {
    pub fn encoded(&self) -> &[u8] {
        &self.0
    }

    pub fn as_text(&self) -> Option<&str> {
        str::from_utf8(self.payload(STRING)?.get(8..)?).ok()
    }

    pub fn as_switch(&self) -> Option<bool> {
        Some(*self.payload(BOOL)?.first()? != 0)
    }

    pub fn as_unsigned(&self) -> Option<u64> {
        let bytes = self.payload(U16).or(self.payload(U32))?;
        Some(bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)))
    }

    /// A 32-bit number, or an array of them.
    pub fn numbers(&self) -> Option<Json> {
        let number = |kind, bytes| match u32::from_le_bytes(kind) {
            U32 => Some(Json::from(u32::from_le_bytes(bytes))),
            I32 => Some(i32::from_le_bytes(bytes).into()),
            F32 => Some(f32::from_le_bytes(bytes).into()),
            _ => None,
        };
        match (self.payload(ARRAY), self.0.as_chunks().0) {
            (Some(_), [_, kind, _, _, items @ ..]) => {
                items.iter().map(|item| number(*kind, *item)).collect()
            }
            (None, &[kind, bytes]) => number(kind, bytes),
            _ => None,
        }
    }

    fn payload(&self, kind: u32) -> Option<&[u8]> {
        self.0.strip_prefix(&kind.to_le_bytes())
    }
}

pub trait Scalar {
    const KIND: u32;
    fn append_to(&self, bytes: &mut Vec<u8>);
}

macro_rules! number {
    ($($type:ty => $kind:ident),*) => {$(
        impl Scalar for $type {
            const KIND: u32 = $kind;
            fn append_to(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }
        }
    )*};
}
number!(u32 => U32, i32 => I32, f32 => F32);

impl Scalar for bool {
    const KIND: u32 = BOOL;
    fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.push(u8::from(*self));
    }
}

impl Scalar for &str {
    const KIND: u32 = STRING;
    fn append_to(&self, bytes: &mut Vec<u8>) {
        bytes.extend((self.len() as u64).to_le_bytes());
        bytes.extend_from_slice(self.as_bytes());
    }
}

impl<T: Scalar> From<T> for Value {
    fn from(scalar: T) -> Self {
        let mut bytes = T::KIND.to_le_bytes().to_vec();
        scalar.append_to(&mut bytes);
        Self(bytes)
    }
}

impl<T: Scalar> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let (mut payload, mut count) = (Vec::new(), 0u64);
        for item in items {
            item.append_to(&mut payload);
            count += 1;
        }
        let parts = [&ARRAY.to_le_bytes()[..], &T::KIND.to_le_bytes(), &count.to_le_bytes()];
        Self([parts.concat(), payload].concat())
    }
}
