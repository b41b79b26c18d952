//! Reads typed fields from JSON as people write it: `null` is absent, `"2"` and `2.0` are 2, and 2
//! is `"2"`. A field typed as plain JSON, such as a schema, gets exactly what was sent.

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Error as _, IntoDeserializer, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::{Error, Map, Value};

use crate::http::error::{ApiError, ApiResult};

const CAMEL_CASE: [(&str, &str); 3] = [
    ("conversation_id", "conversationId"),
    ("turn_number", "turnNumber"),
    ("branch_name", "branchName"),
];
/// An error can quote the key or the value at fault, which may be megabytes long.
const PROBLEM_CHARS: usize = 300;

pub fn read<T: DeserializeOwned>(fields: &Value) -> ApiResult<T> {
    serde_path_to_error::deserialize(Lenient(fields)).map_err(|error| {
        let path = format!("{:.PROBLEM_CHARS$}", error.path().to_string());
        let problem = format!("{:.PROBLEM_CHARS$}", error.inner().to_string());
        match problem.strip_prefix("missing field `").map(|name| name.trim_end_matches('`')) {
            Some(name) => ApiError::invalid(
                format!("{path}.{name}").trim_start_matches('.'),
                "this field is required",
            ),
            None => ApiError::invalid(&path, problem),
        }
    })
}

#[derive(Clone, Copy)]
struct Lenient<'a>(&'a Value);

impl Lenient<'_> {
    fn expected(self, what: impl std::fmt::Display) -> Error {
        match self.0 {
            Value::Array(_) => Error::custom(format_args!("expected {what}, not a list")),
            Value::Object(_) => Error::custom(format_args!("expected {what}, not an object")),
            scalar => Error::custom(format_args!("expected {what}, not {scalar}")),
        }
    }

    fn float(self) -> Option<f64> {
        self.0
            .as_f64()
            .or_else(|| self.0.as_str()?.trim().parse().ok())
            .filter(|number: &f64| number.is_finite())
    }

    fn integer(self) -> Option<i128> {
        let exact = match self.0 {
            Value::Number(number) => number.as_i128(),
            other => other.as_str()?.trim().parse().ok(),
        };
        exact.or_else(|| {
            self.float().filter(|number| number.fract() == 0.0).map(|number| number as i128)
        })
    }
}

fn field<'a>(object: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    let given = |name: &str| object.get(name).filter(|value| !value.is_null());
    given(name).or_else(|| given(CAMEL_CASE.iter().find(|(snake, _)| *snake == name)?.1))
}

macro_rules! integers {
    ($($method:ident $visit:ident $type:ty),+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            let number = self.integer().ok_or_else(|| self.expected("a whole number"))?;
            let range = || self.expected(format_args!("a number from {} to {}", <$type>::MIN, <$type>::MAX));
            visitor.$visit(number.try_into().map_err(|_| range())?)
        }
    )+};
}

impl<'de> Deserializer<'de> for Lenient<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Array(items) => {
                visitor.visit_seq(SeqDeserializer::new(items.iter().map(Lenient)))
            }
            Value::Object(object) => visitor.visit_map(MapDeserializer::new(
                object.iter().map(|(key, value)| (key.as_str(), Lenient(value))),
            )),
            scalar => scalar.deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let object = self.0.as_object().ok_or_else(|| self.expected("an object"))?;
        let given = names.iter().filter_map(|&name| Some((name, Lenient(field(object, name)?))));
        visitor.visit_map(MapDeserializer::new(given))
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_array() { self.deserialize_any(visitor) } else { Err(self.expected("a list")) }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_object() {
            self.deserialize_any(visitor)
        } else {
            Err(self.expected("an object"))
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.0.as_str().filter(|text| variants.contains(text)) {
            Some(variant) => visitor.visit_enum(variant.into_deserializer()),
            None => Err(self.expected(format_args!("one of {variants:?}"))),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Number(number) => visitor.visit_string(number.to_string()),
            _ => Err(self.expected("text")),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(boolean(self.0).ok_or_else(|| self.expected("true or false"))?)
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_f64(visitor)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_f64(self.float().ok_or_else(|| self.expected("a number"))?)
    }

    fn deserialize_i128<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i128(self.integer().ok_or_else(|| self.expected("a whole number"))?)
    }

    integers!(deserialize_u32 visit_u32 u32, deserialize_u64 visit_u64 u64, deserialize_i64 visit_i64 i64);

    forward_to_deserialize_any! {
        i8 i16 i32 u8 u16 u128 char str bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct
        identifier ignored_any
    }
}

fn boolean(value: &Value) -> Option<bool> {
    match (value, Lenient(value).integer()) {
        (Value::Bool(flag), _) => Some(*flag),
        (_, Some(number @ (0 | 1))) => Some(number == 1),
        _ => value.as_str()?.to_ascii_lowercase().parse().ok(),
    }
}

impl<'de> IntoDeserializer<'de, Error> for Lenient<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[derive(Debug, Deserialize, PartialEq)]
    struct Sample {
        conversation_id: String,
        #[serde(default)]
        counts: Vec<u32>,
        flag: Option<bool>,
        schema: Option<Value>,
    }

    #[test]
    fn values_are_read_as_they_were_meant_and_plain_json_is_left_alone() {
        let schema = json!({"const": null, "enum": ["2"]});
        let fields = json!({
            "conversation_id": null, "conversationId": 7, "counts": ["2", 2.0, 2], "flag": "True", "schema": schema,
        });
        let meant = Sample {
            conversation_id: "7".into(),
            counts: vec![2; 3],
            flag: Some(true),
            schema: Some(schema),
        };
        assert_eq!(read::<Sample>(&fields).unwrap(), meant);
    }

    #[test]
    fn an_error_names_the_field_and_stays_short() {
        let failure = |counts: Value| {
            read::<Sample>(&json!({"conversation_id": "c", "counts": counts})).unwrap_err()
        };
        assert_eq!(
            failure(json!([1, 2.5])).message,
            "`counts[1]`: expected a whole number, not 2.5"
        );
        assert_eq!(
            failure(json!([-1])).message,
            "`counts[0]`: expected a number from 0 to 4294967295, not -1"
        );
        assert!(failure(json!("x".repeat(100_000))).message.len() < 400);
        assert_eq!(read::<Sample>(&json!({})).unwrap_err().param.unwrap(), "conversation_id");
    }
}
