//! A conversation's ledger: its head and its names. It is the only file that ever changes, so one
//! rename, or one conditional write, makes any change to a conversation whole. A long list of
//! names is cut into immutable pages, so that a change rewrites one page.

use std::collections::HashSet;

use std::sync::Arc;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};
use serde_bytes::ByteBuf;
use serde_untagged::UntaggedEnumVisitor;
use twox_hash::XxHash3_64;

use super::{Key, Marker, Scope, decode, encode};
use crate::domain::{BranchName, ConversationId, Result, Selector, StateId, Timestamp, Token};

const PAGE_RECORDS: usize = if cfg!(any(test, fuzzing)) { 4 } else { 256 };
/// How many pages a search by state looks through, which keeps a save's cost flat.
const RECENT_PAGES: usize = 2;
const REMEMBERED: usize = 32;

/// The stored form of a selector, in the same order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(untagged)]
pub enum StoredSelector {
    Turn(u32),
    Branch(BranchName),
}

/// The derived reader would first load whatever is there, reserving memory at every level of it.
impl<'de> Deserialize<'de> for StoredSelector {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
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

pub fn hash_tokens(tokens: &[Token]) -> u64 {
    XxHash3_64::oneshot(
        Vec::from_iter(tokens.iter().map(|token| token.to_le_bytes())).as_flattened(),
    )
}

/// One name, with all that a listing shows, so that listing opens no state.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub selector: StoredSelector,
    pub state: StateId,
    pub label: Option<String>,
    pub parent: Option<String>,
    pub saved: bool,
    pub created: Timestamp,
    pub expires: Option<Timestamp>,
    pub token_count: u32,
    /// Tells whether another state continues this one.
    pub tokens_hash: u64,
    pub size_bytes: u64,
    pub model_name: String,
    pub layout: String,
    /// A JSON object. From version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata: Option<String>,
}

impl Record {
    /// Policy may remove it: it is neither a caller's save nor a branch.
    pub fn is_automatic(&self) -> bool {
        !self.saved && matches!(self.selector, StoredSelector::Turn(_))
    }

    pub fn is_expired(&self, now: Timestamp) -> bool {
        self.expires.is_some_and(|end| end <= now)
    }

    pub fn link(&self, scope: &Scope) -> (Key, Link) {
        (scope.state(self.state), if self.is_automatic() { Link::Listed } else { Link::Kept })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub state: StateId,
    pub token_count: u32,
    pub tokens_hash: u64,
    /// The bucket keeps only its text. What a disk keeps is in that disk's index.
    pub text_only: bool,
}

/// What replicas need to know of a ledger's past.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sharing {
    /// The stamp of its first write to the bucket, which tells it from a deleted namesake.
    pub birth: Option<u64>,
    /// A random number for each of its latest writes to the bucket.
    pub stamps: Vec<u64>,
    /// This copy has turns that the bucket has not seen.
    pub ahead: bool,
    pub deletions: u64,
    /// The states of the latest deletions.
    pub deleted: Vec<StateId>,
}

impl Sharing {
    pub fn advance(&mut self, stamp: u64) {
        self.birth.get_or_insert(stamp);
        self.ahead = false;
        remember(&mut self.stamps, stamp);
    }

    pub fn note_deleted(&mut self, state: StateId) {
        self.deletions += 1;
        remember(&mut self.deleted, state);
    }
}

/// Adds to a list that keeps only its latest items.
pub fn remember<T>(list: &mut Vec<T>, item: T) {
    list.push(item);
    list.drain(..list.len().saturating_sub(REMEMBERED));
}

/// Why a ledger points at something.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Link {
    Kept = 0,
    Listed = 1,
    Head = 2,
    Page = 3,
}

pub fn decode_page(bytes: &[u8]) -> Result<Vec<Record>> {
    decode(bytes).map_err(|flaw| flaw.about("a page of names"))
}

/// Reads a page that is not in memory.
pub type Pages<'a> = &'a dyn Fn(Key) -> Result<Vec<Record>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    pub conversation: ConversationId,
    pub head: Option<Head>,
    /// The number of the latest turn, listed or not.
    pub turns: u32,
    /// The latest turns that policy did not list, so that a save gives each its own number.
    pub unlisted: Vec<(StateId, u32)>,
    pub last_listed: Option<Timestamp>,
    pub updated: Timestamp,
    /// The conversation that it was forked from, or that a receipt goes with.
    pub origin: Option<Key>,
    pub sharing: Sharing,
    pages: Vec<Page>,
    #[serde(default, skip_serializing_if = "Extra::is_empty")]
    pub extra: Extra,
}

/// What version 2 adds. A ledger that has none of it is written as version 1.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Extra {
    /// A turn that was answered but could not be recorded, so the head is not the latest turn.
    pub unrecorded: Option<StateId>,
    /// The states of records whose pieces never reached the bucket.
    pub text_only: Vec<StateId>,
    /// The turns that the bucket has not seen, oldest first.
    pub unsent: Vec<StateId>,
    /// The bucket's head before the first of them.
    pub unsent_after: Option<StateId>,
    /// The latest states that were computed again, each with the state that took its place.
    pub replaced: Vec<(StateId, StateId)>,
    /// Some record has had metadata, so the pages may be of this version.
    pub has_metadata: bool,
    pub markers: Vec<Marker>,
    /// What is stored beside the head: a response, a conversation's metadata, or a receipt.
    pub document: Option<ByteBuf>,
}

impl Extra {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// A run of records in order, never empty.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Page {
    first: StoredSelector,
    count: u32,
    automatic: u32,
    expires: Option<Timestamp>,
    records: Records,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Records {
    #[serde(rename = "i")]
    Inline(Arc<Vec<Record>>),
    #[serde(rename = "k")]
    Stored(Key),
}

impl Page {
    fn of(records: Vec<Record>) -> Option<Self> {
        Some(Self {
            first: records.first()?.selector.clone(),
            count: records.len() as u32,
            automatic: records.iter().filter(|record| record.is_automatic()).count() as u32,
            expires: records.iter().filter_map(|record| record.expires).min(),
            records: Records::Inline(Arc::new(records)),
        })
    }

    fn load(&self, pages: Pages) -> Result<Arc<Vec<Record>>> {
        match &self.records {
            Records::Inline(records) => Ok(records.clone()),
            Records::Stored(key) => pages(*key).map(Arc::new),
        }
    }
}

impl Ledger {
    pub fn new(conversation: ConversationId) -> Self {
        Self {
            conversation,
            head: None,
            turns: 0,
            unlisted: Vec::new(),
            last_listed: None,
            updated: Timestamp(0),
            origin: None,
            sharing: Sharing::default(),
            pages: Vec::new(),
            extra: Extra::default(),
        }
    }

    /// An empty ledger has no file.
    pub fn is_empty(&self) -> bool {
        self.head.is_none() && self.pages.is_empty() && self.extra.document.is_none()
    }

    /// The state that now stands for one whose id a caller was given.
    pub fn resolve(&self, id: StateId) -> StateId {
        self.extra.replaced.iter().fold(id, |id, &(old, new)| if id == old { new } else { id })
    }

    pub fn count(&self) -> u64 {
        self.pages.iter().map(|page| u64::from(page.count)).sum()
    }

    pub fn automatic_count(&self) -> usize {
        self.pages.iter().map(|page| page.automatic as usize).sum()
    }

    /// Whether it names anything that policy may not remove.
    pub fn has_saves(&self) -> bool {
        self.pages.iter().any(|page| page.count > page.automatic)
    }

    pub fn next_expiry(&self) -> Option<Timestamp> {
        self.pages.iter().filter_map(|page| page.expires).min()
    }

    fn page_of(&self, selector: &StoredSelector) -> usize {
        self.pages.partition_point(|page| page.first <= *selector).saturating_sub(1)
    }

    pub fn get(&self, selector: &StoredSelector, pages: Pages) -> Result<Option<Record>> {
        let Some(page) = self.pages.get(self.page_of(selector)) else { return Ok(None) };
        Ok(page.load(pages)?.iter().find(|record| record.selector == *selector).cloned())
    }

    pub fn insert(&mut self, record: Record, pages: Pages) -> Result<()> {
        self.extra.has_metadata |= record.metadata.is_some();
        self.edit(self.page_of(&record.selector), pages, |records| {
            match records.binary_search_by(|other| other.selector.cmp(&record.selector)) {
                Ok(at) => records[at] = record,
                Err(at) => records.insert(at, record),
            }
        })
    }

    pub fn remove(&mut self, selector: &StoredSelector, pages: Pages) -> Result<()> {
        self.edit(self.page_of(selector), pages, |records| {
            records.retain(|other| other.selector != *selector)
        })
    }

    fn edit(&mut self, at: usize, pages: Pages, edit: impl FnOnce(&mut Vec<Record>)) -> Result<()> {
        let old = self.pages.get(at).map(|page| page.load(pages)).transpose()?;
        let replaced = at..at + usize::from(old.is_some());
        let mut records = old.map(Arc::unwrap_or_clone).unwrap_or_default();
        edit(&mut records);
        let keep = if records.len() > PAGE_RECORDS { PAGE_RECORDS * 3 / 4 } else { records.len() };
        let rest = records.split_off(keep);
        self.pages.splice(replaced, [records, rest].into_iter().filter_map(Page::of));
        Ok(())
    }

    /// Visits the records after `selector` in order, until `visit` answers false.
    pub fn scan(
        &self,
        after: Option<&StoredSelector>,
        pages: Pages,
        mut visit: impl FnMut(&Record) -> Result<bool>,
    ) -> Result<()> {
        for page in &self.pages[after.map_or(0, |selector| self.page_of(selector))..] {
            for record in page.load(pages)?.iter().filter(|record| Some(&record.selector) > after) {
                if !visit(record)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// The highest turn that `accept` takes.
    pub fn last_turn(
        &self,
        pages: Pages,
        mut accept: impl FnMut(&Record) -> Result<bool>,
    ) -> Result<Option<Record>> {
        for page in self.pages.iter().take(self.page_of(&StoredSelector::Turn(u32::MAX)) + 1).rev()
        {
            for record in page.load(pages)?.iter().rev() {
                if matches!(record.selector, StoredSelector::Turn(_)) && accept(record)? {
                    return Ok(Some(record.clone()));
                }
            }
        }
        Ok(None)
    }

    /// The highest turns and the first branches, in order: all of an ordinary conversation.
    pub fn recent(&self, pages: Pages) -> Result<Vec<Record>> {
        let last = self.page_of(&StoredSelector::Turn(u32::MAX));
        let near = self.pages.iter().take(last + 2).skip((last + 1).saturating_sub(RECENT_PAGES));
        gather(near, pages, |_| true)
    }

    /// The records that name one of `states`.
    pub fn naming(&self, states: &[StateId], pages: Pages) -> Result<Vec<Record>> {
        let all = self.pages.iter().filter(|_| !states.is_empty());
        gather(all, pages, |record| states.contains(&record.state))
    }

    pub fn automatic(&self, pages: Pages) -> Result<Vec<Record>> {
        gather(self.pages.iter().filter(|page| page.automatic > 0), pages, Record::is_automatic)
    }

    pub fn expired(&self, now: Timestamp, pages: Pages) -> Result<Vec<Record>> {
        let due = self.pages.iter().filter(|page| page.expires.is_some_and(|end| end <= now));
        gather(due, pages, |record| record.is_expired(now))
    }

    /// The records of the pages that `other` does not have.
    pub fn records_beyond(&self, other: &Self, pages: Pages) -> Result<Vec<Record>> {
        let shared: HashSet<Key> = other.stored_pages().collect();
        let own =
            |page: &&Page| !matches!(&page.records, Records::Stored(key) if shared.contains(key));
        gather(self.pages.iter().filter(own), pages, |_| true)
    }

    pub fn stored_pages(&self) -> impl Iterator<Item = Key> {
        self.pages.iter().filter_map(|page| match page.records {
            Records::Stored(key) => Some(key),
            Records::Inline(_) => None,
        })
    }

    /// Moves changed records out to pages of their own, unless the ledger is short, and gives
    /// those pages.
    pub fn page_out(&mut self, scope: &Scope) -> Vec<(Key, Vec<u8>)> {
        let conversation = scope.conversation(&self.conversation);
        let mut written = Vec::new();
        if self.pages.len() > 1 {
            for page in &mut self.pages {
                if let Records::Inline(records) = &page.records {
                    let bytes = encode(records);
                    let key = scope.page(conversation, &bytes);
                    written.push((key, bytes));
                    page.records = Records::Stored(key);
                }
            }
        }
        written
    }

    /// What it points at directly.
    pub fn links(&self, scope: &Scope) -> Vec<(Key, Link)> {
        // An unsent turn's text is the only copy, and is kept as a head's is.
        let heads = self.head.iter().map(|head| &head.state).chain(&self.extra.unsent);
        let mut links: Vec<_> = heads.map(|&state| (scope.state(state), Link::Head)).collect();
        for page in &self.pages {
            match &page.records {
                Records::Inline(records) => links.extend(records.iter().map(|one| one.link(scope))),
                Records::Stored(key) => links.push((*key, Link::Page)),
            }
        }
        links
    }
}

fn gather<'a>(
    from: impl Iterator<Item = &'a Page>,
    pages: Pages,
    accept: impl Fn(&Record) -> bool,
) -> Result<Vec<Record>> {
    let mut found = Vec::new();
    for page in from {
        found.extend(Arc::unwrap_or_clone(page.load(pages)?).into_iter().filter(&accept));
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_in_place_of_a_selector_is_refused_unread() {
        let nested = [0xdd, 0xff, 0xff, 0xff, 0xff].repeat(100);
        let mut rest = &nested[..];
        assert!(rmp_serde::from_read::<_, StoredSelector>(&mut rest).is_err());
        assert_eq!(rest.len(), nested.len() - 5);
    }
}
