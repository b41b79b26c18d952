//! A restored pod's environment. It can hold only what may differ between clones.

use std::collections::BTreeMap;

use super::settings::{Setting, TABLE};

/// A name with text sets, a name without unsets, and an absent name changes nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RestoredEnv(BTreeMap<String, Option<String>>);

impl RestoredEnv {
    pub fn allowed_names() -> Vec<String> {
        TABLE.all().filter(|setting| setting.per_pod).flat_map(Setting::variables).collect()
    }

    /// Also gives the names that were skipped for being off the allow-list.
    pub fn new(entries: impl IntoIterator<Item = (String, Option<String>)>) -> (Self, Vec<String>) {
        let allowed = Self::allowed_names();
        let (kept, skipped): (BTreeMap<_, _>, _) =
            entries.into_iter().partition(|(name, _)| allowed.contains(name));
        (Self(kept), skipped.into_keys().collect())
    }

    pub(super) fn value(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_deref()
    }

    pub(super) fn mentions(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }
}
