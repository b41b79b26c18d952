//! Owners and selectors, as they are stored.

use serde::{Deserialize, Deserializer, Serialize};
use serde_untagged::UntaggedEnumVisitor;

use crate::domain::{BranchName, Error, Owner, Result, Selector};

const RECEIPT: &str = "\u{1}\u{1}";
const SESSION: &str = "\u{1}\u{2}";
const REQUEST: &str = "\u{1}\u{3}";
const RESPONSE: &str = "\u{1}";

/// Stored as its name after a mark of its kind. No name can hold a mark, and a conversation has none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct StoredOwner(pub Owner);

pub(super) fn spell(owner: &Owner) -> String {
    match owner {
        Owner::Conversation(id) => id.to_string(),
        Owner::Session(id) => format!("{SESSION}{id}"),
        Owner::Response(id) => format!("{RESPONSE}{id}"),
        Owner::Request(id) => format!("{REQUEST}{id}"),
        Owner::Receipt(key) => format!("{RECEIPT}{key}"),
    }
}

impl From<StoredOwner> for String {
    fn from(StoredOwner(owner): StoredOwner) -> Self {
        spell(&owner)
    }
}

impl TryFrom<String> for StoredOwner {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let owner = if let Some(key) = text.strip_prefix(RECEIPT) {
            Owner::Receipt(key.parse()?)
        } else if let Some(id) = text.strip_prefix(SESSION) {
            Owner::Session(id.parse()?)
        } else if let Some(id) = text.strip_prefix(REQUEST) {
            Owner::Request(id.parse()?)
        } else if let Some(id) = text.strip_prefix(RESPONSE) {
            Owner::Response(id.parse()?)
        } else {
            Owner::Conversation(text.parse()?)
        };
        Ok(Self(owner))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(untagged)]
pub enum StoredSelector {
    Turn(u32),
    Branch(BranchName),
}

/// The derived reader would first load whatever is there, reserving memory at every level of it.
impl<'de> Deserialize<'de> for StoredSelector {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        use serde::de::Error as _;
        UntaggedEnumVisitor::new()
            .u32(|number| Ok(Self::Turn(number)))
            .string(|name| {
                name.parse().map(Self::Branch).map_err(serde_untagged::de::Error::custom)
            })
            .deserialize(deserializer)
    }
}

impl From<&Selector> for StoredSelector {
    fn from(selector: &Selector) -> Self {
        match selector {
            Selector::Turn(number) => Self::Turn(*number),
            Selector::Branch(name) => Self::Branch(name.clone()),
        }
    }
}

impl From<&StoredSelector> for Selector {
    fn from(selector: &StoredSelector) -> Self {
        match selector {
            StoredSelector::Turn(number) => Self::Turn(*number),
            StoredSelector::Branch(name) => Self::Branch(name.clone()),
        }
    }
}

#[test]
fn a_list_in_place_of_a_selector_is_refused_unread() {
    let nested = [0xdd, 0xff, 0xff, 0xff, 0xff].repeat(100);
    let mut rest = &nested[..];
    assert!(rmp_serde::from_read::<_, StoredSelector>(&mut rest).is_err());
    assert_eq!(rest.len(), nested.len() - 5);
}
