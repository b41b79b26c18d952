//! MessagePack, in which everything but pieces is stored.

use std::fmt;

use rmp_serde::Deserializer;
use serde::Serialize;
use serde::de::{self, DeserializeOwned, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::Flaw;
use crate::domain::RESERVED_KEY;

/// One byte of MessagePack can take seventy in memory, so a bound on bytes alone is too loose.
const MAX_FOREIGN_VALUES: usize = 2_000_000;
/// Above the nesting that a request may have.
const MAX_DEPTH: usize = 128;

pub(super) const UNPARSED: Flaw = Flaw::Damaged("its contents do not parse");

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec(value).expect("stored types are plain data")
}

/// For what this program wrote.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Flaw> {
    let mut reader = Deserializer::from_read_ref(bytes);
    reader.set_max_depth(MAX_DEPTH);
    T::deserialize(&mut reader).map_err(|_| UNPARSED)
}

/// For what a caller sent.
pub fn decode_foreign<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Flaw> {
    check_foreign(&[bytes]).and_then(|()| decode(bytes))
}

/// Refuses runs of values that would take too much memory or stack, without building any.
pub(super) fn check_foreign(runs: &[&[u8]]) -> Result<(), Flaw> {
    let mut values = 0;
    for &(mut run) in runs {
        while !run.is_empty() {
            let mut reader = Deserializer::new(&mut run);
            reader.set_max_depth(MAX_DEPTH);
            Tally(&mut values).deserialize(&mut reader).map_err(|_| match values {
                0..=MAX_FOREIGN_VALUES => UNPARSED,
                _ => Flaw::Damaged("it has more than 2,000,000 values"),
            })?;
        }
    }
    Ok(())
}

struct Tally<'a>(&'a mut usize);

impl<'de> DeserializeSeed<'de> for Tally<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        *self.0 += 1;
        if *self.0 > MAX_FOREIGN_VALUES {
            return Err(de::Error::custom("too many values"));
        }
        reader.deserialize_any(self)
    }
}

macro_rules! pass {
    ($($visit:ident($($value:ty)?)),*) => {$(
        fn $visit<E>(self $(, _: $value)?) -> Result<(), E> {
            Ok(())
        }
    )*};
}

impl<'de> Visitor<'de> for Tally<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("plain data")
    }

    pass!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));
    pass!(visit_str(&str), visit_bytes(&[u8]));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Tally(self.0))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(key) = entries.next_key::<String>()? {
            // This count could not see into the JSON under it.
            if key == RESERVED_KEY {
                return Err(de::Error::custom("a reserved key"));
            }
            entries.next_value_seed(Tally(self.0))?;
        }
        Ok(())
    }
}
