//! One node of the tree.

use crate::domain::{BranchName, Owner, Selector, StateId, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Turn {
    /// Its `state_id`, which it keeps through a recomputation, a fork and an import.
    pub id: StateId,
    pub parent: Option<StateId>,
    pub number: u32,
    pub created: Timestamp,
    /// It does not begin with what its parent holds.
    pub is_rewritten: bool,
    /// The trigger policy or a plain restore made it an automatic snapshot.
    pub is_picked: bool,
    /// Its saves and its branches, in the order of a listing.
    pub names: Vec<Name>,
    /// The `snapshot_id`, in another conversation, that it was forked from.
    pub source: Option<String>,
    /// The response that it was, or the anonymous request that it was saved from. That goes with it.
    pub request: Option<Owner>,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    pub selector: Selector,
    pub created: Timestamp,
    pub save: Option<Save>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Save {
    pub label: Option<String>,
    /// A JSON object.
    pub metadata: Option<String>,
    pub expires: Option<Timestamp>,
}

/// The state that holds a turn, and all that listing and matching need, so that they open no state.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Content {
    pub state: StateId,
    /// A bucket keeps the state's pieces as well as its text. What a disk keeps is in its index.
    pub is_whole_in_bucket: bool,
    /// Absent for a raw prompt, and for a turn from before format version 3.
    pub messages: Option<Extent>,
    /// Without the token that ended the reply, which no client sends back.
    pub tokens: Extent,
    pub token_count: u32,
    pub size_bytes: u64,
    pub model_name: String,
    pub layout: String,
    /// Absent for a turn from before format version 3.
    pub excerpt: Option<String>,
}

/// How many messages or tokens, and their hash. It tells whether a prompt begins with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub count: u32,
    pub hash: u64,
}

impl Turn {
    pub fn new(id: StateId, content: Content, created: Timestamp) -> Self {
        Self {
            id,
            parent: None,
            number: 0,
            created,
            is_rewritten: false,
            is_picked: false,
            names: Vec::new(),
            source: None,
            request: None,
            content,
        }
    }

    pub fn name(&self, selector: &Selector) -> Option<&Name> {
        self.names.iter().find(|name| name.selector == *selector)
    }

    pub fn answers_to(&self, selector: &Selector) -> bool {
        *selector == Selector::Turn(self.number) || self.name(selector).is_some()
    }

    /// Its own number, and any other that it was saved under.
    pub fn numbers(&self) -> impl Iterator<Item = u32> {
        let named = self.names.iter().filter_map(|name| match name.selector {
            Selector::Turn(number) => Some(number),
            Selector::Branch(_) => None,
        });
        [self.number].into_iter().chain(named)
    }

    pub fn branches(&self) -> impl Iterator<Item = &BranchName> {
        self.names.iter().filter_map(|name| match &name.selector {
            Selector::Branch(branch) => Some(branch),
            Selector::Turn(_) => None,
        })
    }

    pub fn is_saved(&self) -> bool {
        self.names.iter().any(|name| name.save.is_some())
    }

    pub fn is_saved_as(&self, selector: &Selector) -> bool {
        self.name(selector).is_some_and(|name| name.save.is_some())
    }
}

impl Name {
    pub fn expires(&self) -> Option<Timestamp> {
        self.save.as_ref()?.expires
    }
}
