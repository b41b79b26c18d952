//! Fields that take text or something richer. A derived untagged enum would report only that no
//! variant matched, so `untagged` is there only for replies and the spec.

use serde::{Deserialize, Deserializer, Serialize};
use serde_untagged::UntaggedEnumVisitor;
use utoipa::ToSchema;

#[derive(Clone, Serialize, ToSchema)]
#[serde(untagged)]
pub enum TextOrList<T> {
    Text(String),
    List(Vec<T>),
}

impl TextOrList<String> {
    pub fn into_list(self) -> Vec<String> {
        match self {
            Self::Text(text) => vec![text],
            Self::List(texts) => texts,
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOrList<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting("text or a list")
            .string(|text| Ok(Self::Text(text.to_owned())))
            .seq(|items| items.deserialize().map(Self::List))
            .deserialize(deserializer)
    }
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum TextOrObject<T> {
    Text(String),
    Object(T),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TextOrObject<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting("text or an object")
            .string(|text| Ok(Self::Text(text.to_owned())))
            .map(|fields| fields.deserialize().map(Self::Object))
            .deserialize(deserializer)
    }
}
