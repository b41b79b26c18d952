//! From a ledger to its stored form, and back.

use std::sync::Arc;

use super::{Ledger, Sharing};
use crate::domain::{Line, OwnerKind, Result};
use crate::store::format::{
    Head, Key, Scope, StoredLedger, StoredName, StoredOwner, StoredSharing, StoredTurn,
    StoredUnsent, Summary, encode,
};
use crate::store::tree::{Content, Extent, Name, Page, Save, Tree, Turn, Turns, Unsent};

pub type LoadPage<'a> = &'a dyn Fn(Key) -> Result<Arc<Vec<Turn>>>;

/// A ledger's file, and the pages that it names.
pub struct Filed {
    pub root: StoredLedger,
    pub pages: Vec<(Key, Arc<Vec<Turn>>)>,
}

impl Filed {
    pub fn page_bytes(turns: &[Turn]) -> Vec<u8> {
        encode(&Vec::from_iter(turns.iter().map(StoredTurn::from)))
    }
}

impl Ledger {
    /// Gives each page but the last its key.
    pub fn file(&mut self, scope: &Scope) -> Filed {
        let own_key = scope.owner(&self.owner);
        let all = self.tree.turns.pages_mut();
        let count = all.len().saturating_sub(1);
        let mut pages = Vec::new();
        for page in &mut all[..count] {
            let key = page
                .key
                .get_or_insert_with(|| scope.page(own_key, &Filed::page_bytes(&page.turns)));
            pages.push((*key, page.turns.clone()));
        }
        let keys = pages.iter().map(|(key, _)| *key).collect();
        Filed { root: self.root(keys), pages }
    }

    /// With the turns that are not in the first `pages`.
    pub(super) fn root(&self, pages: Vec<Key>) -> StoredLedger {
        let Self { tree, sharing, .. } = self;
        let latest = tree.turns.pages()[pages.len()..].iter().flat_map(|page| page.turns.iter());
        let head = tree.at(&Line::Head).map(|turn| Head {
            turn: turn.id,
            state: turn.content.state,
            token_count: turn.content.token_count,
            excerpt: turn.content.excerpt.clone(),
        });
        let unsent = sharing.unsent.iter().filter_map(|Unsent { turn, line, from }| {
            let state = tree.get(*turn)?.content.state;
            let branch = if let Line::Branch(name) = line { Some(name.clone()) } else { None };
            Some(StoredUnsent { turn: *turn, state, branch, from: *from })
        });
        StoredLedger {
            owner: StoredOwner(self.owner.clone()),
            updated: self.updated,
            origin: self.origin.map(|(key, kind)| (key, kind as u8)),
            summary: Summary {
                head,
                snapshots: tree.snapshot_count() as u64,
                has_names: tree.has_names(),
                next_expiry: tree.next_expiry(),
            },
            latest: latest.map(StoredTurn::from).collect(),
            pages,
            automatic: tree.automatic.clone(),
            last_picked: tree.last_picked,
            last_number: tree.last_number,
            is_restored: tree.is_restored,
            unrecorded: tree.unrecorded,
            document: self.document.clone().map(Into::into),
            markers: self.markers.clone(),
            leftovers: self.leftovers.iter().cloned().map(StoredOwner).collect(),
            sharing: StoredSharing {
                birth: sharing.birth,
                stamps: sharing.stamps.clone(),
                is_ahead: sharing.is_ahead,
                deletions: sharing.deletions,
                erased: sharing.erased.clone(),
                unsent: unsent.collect(),
            },
            former_pages: Vec::new(),
        }
    }

    pub fn load(stored: StoredLedger, load_page: LoadPage) -> Result<Self> {
        let page = |&key| Ok(Page { turns: load_page(key)?, key: Some(key) });
        let pages = stored.pages.iter().map(page).collect::<Result<_>>()?;
        let tree = Tree {
            turns: Turns::new(pages, stored.latest.into_iter().map(Turn::from).collect()),
            head: stored.summary.head.map(|head| head.turn),
            automatic: stored.automatic,
            last_picked: stored.last_picked,
            last_number: stored.last_number,
            is_restored: stored.is_restored,
            unrecorded: stored.unrecorded,
        };
        let StoredSharing { birth, stamps, is_ahead, deletions, erased, unsent } = stored.sharing;
        let unsent = unsent.into_iter().map(|StoredUnsent { turn, branch, from, .. }| Unsent {
            turn,
            line: branch.map_or(Line::Head, Line::Branch),
            from,
        });
        let unsent = unsent.collect();
        Ok(Self {
            owner: stored.owner.0,
            tree,
            updated: stored.updated,
            origin: stored.origin.and_then(|(key, kind)| Some((key, OwnerKind::from_repr(kind)?))),
            document: stored.document.map(|bytes| bytes.into_vec()),
            markers: stored.markers,
            leftovers: stored.leftovers.into_iter().map(|owner| owner.0).collect(),
            sharing: Sharing { birth, stamps, is_ahead, deletions, erased, unsent },
        })
    }
}

impl From<&Turn> for StoredTurn {
    fn from(turn: &Turn) -> Self {
        let Turn { content, names, source, request, .. } = turn.clone();
        let name = |Name { selector, created, save }| StoredName {
            selector: (&selector).into(),
            created,
            save: save.map(|Save { label, metadata, expires }| (label, metadata, expires)),
        };
        let extent = |Extent { count, hash }| (count, hash);
        Self {
            id: turn.id,
            parent: turn.parent,
            number: turn.number,
            created: turn.created,
            is_rewritten: turn.is_rewritten,
            is_picked: turn.is_picked,
            names: names.into_iter().map(name).collect(),
            source,
            request: request.map(StoredOwner),
            state: content.state,
            is_whole_in_bucket: content.is_whole_in_bucket,
            messages: content.messages.map(extent),
            tokens: extent(content.tokens),
            token_count: content.token_count,
            size_bytes: content.size_bytes,
            model_name: content.model_name,
            layout: content.layout,
            excerpt: content.excerpt,
        }
    }
}

impl From<StoredTurn> for Turn {
    fn from(stored: StoredTurn) -> Self {
        let name = |StoredName { selector, created, save }| Name {
            selector: (&selector).into(),
            created,
            save: save.map(|(label, metadata, expires)| Save { label, metadata, expires }),
        };
        let extent = |(count, hash)| Extent { count, hash };
        Self {
            id: stored.id,
            parent: stored.parent,
            number: stored.number,
            created: stored.created,
            is_rewritten: stored.is_rewritten,
            is_picked: stored.is_picked,
            names: stored.names.into_iter().map(name).collect(),
            source: stored.source,
            request: stored.request.map(|owner| owner.0),
            content: Content {
                state: stored.state,
                is_whole_in_bucket: stored.is_whole_in_bucket,
                messages: stored.messages.map(extent),
                tokens: extent(stored.tokens),
                token_count: stored.token_count,
                size_bytes: stored.size_bytes,
                model_name: stored.model_name,
                layout: stored.layout,
                excerpt: stored.excerpt,
            },
        }
    }
}
