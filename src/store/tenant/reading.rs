//! Finding and listing a conversation's turns and snapshots.

use super::{Listing, TenantStore, bad_cursor};
use crate::domain::{
    Choice, ConversationId, Line, Result, Selector, Snapshot, StateId, TurnSummary,
};
use crate::store::conversations::Relative;
use crate::store::format::{StoredSelector, decode_foreign, encode};
use crate::store::state::PinnedState;
use crate::store::tree::{Content, Draft, Tree, Turn};

/// A turn, and the state that holds it now. That may be text only.
#[derive(Clone, Debug)]
pub struct Tip<S = PinnedState> {
    pub turn: StateId,
    pub state: S,
}

/// A conversation that was forked from another.
pub struct Fork {
    pub conversation: ConversationId,
    /// The `snapshot_id` that it began at, while it has its first turn.
    pub source: Option<String>,
    pub turn: Option<StateId>,
}

impl TenantStore {
    /// The caller is looking at the turn's ledger, so that no delete comes between.
    pub(super) fn pin_turn(&self, turn: &Turn) -> Result<Tip> {
        let state = self.source.named(self.scope, &turn.content)?;
        // An import can put a save's name on a turn whose end was never written. That is no damage.
        if turn.is_saved() && state.is_complete() {
            state.need_end();
        }
        Ok(Tip { turn: turn.id, state })
    }

    pub(super) fn pin_text(&self, turn: &Turn) -> Result<PinnedState> {
        let text = Content { is_whole_in_bucket: false, ..turn.content.clone() };
        self.source.named(self.scope, &text)
    }

    pub fn tip(&self, conversation: &ConversationId, choice: &Choice) -> Result<Tip> {
        let find = |tree: Tree| self.pin_turn(&tree.find(conversation, choice)?.turn);
        self.entered(|| self.view(conversation, |ledger| find(ledger.tree)))
    }

    /// The head, if there is one, and the conversation's document.
    pub fn head(&self, conversation: &ConversationId) -> Result<(Option<Tip>, Option<Vec<u8>>)> {
        self.entered(|| {
            self.view(conversation, |ledger| {
                let head = ledger.tree.at(&Line::Head).map(|turn| self.pin_turn(turn));
                Ok((head.transpose()?, ledger.document))
            })
        })
    }

    /// The state may be text only.
    pub fn snapshot(
        &self,
        conversation: &ConversationId,
        choice: &Choice,
    ) -> Result<(Snapshot, PinnedState)> {
        let find = |tree: Tree| {
            let found = tree.find(conversation, choice)?;
            let state = self.pin_turn(&found.turn)?.state;
            let named = [(found.selector, &found.turn)];
            Ok((self.describe(conversation, &tree, &named)?.remove(0), state))
        };
        self.entered(|| self.view(conversation, |ledger| find(ledger.tree)))
    }

    pub(super) fn describe(
        &self,
        conversation: &ConversationId,
        tree: &Tree,
        named: &[(Selector, &Turn)],
    ) -> Result<Vec<Snapshot>> {
        let mut snapshots = tree.describe(conversation, named);
        for (snapshot, (_, turn)) in snapshots.iter_mut().zip(named) {
            snapshot.tier = self.source.tier(self.scope, &turn.content)?;
        }
        Ok(snapshots)
    }

    /// Turns ascending, then branches.
    pub fn snapshots(
        &self,
        conversation: &ConversationId,
        limit: usize,
        cursor: Option<&str>,
    ) -> Result<Listing<Snapshot>> {
        let after = cursor.map(read_cursor).transpose()?;
        self.entered(|| {
            let tree = self.view(conversation, Ok)?.tree;
            let page = page_after(tree.snapshots(), after, limit);
            let items = self.describe(conversation, &tree, &page.items)?;
            Ok(Listing { items, next_cursor: page.next_cursor })
        })
    }

    /// Every turn, by number.
    pub fn turns(
        &self,
        conversation: &ConversationId,
        limit: usize,
        cursor: Option<&str>,
    ) -> Result<Listing<TurnSummary>> {
        let after = cursor.map(read_cursor).transpose()?;
        let list = |tree: Tree| {
            let mut all =
                Vec::from_iter(tree.turns.iter().map(|it| (Selector::Turn(it.number), it)));
            all.sort_by_key(|(_, turn)| turn.number);
            let page = page_after(all, after, limit);
            let summarise = |(_, turn): (_, &Turn)| {
                let mut summary = tree.summarise(turn);
                if turn.content.excerpt.is_none()
                    && let Ok(state) = self.pin_text(turn)
                {
                    summary.excerpt = Draft::excerpt(&state);
                }
                summary
            };
            let items = page.items.into_iter().map(summarise).collect();
            Ok(Listing { items, next_cursor: page.next_cursor })
        };
        self.entered(|| list(self.view(conversation, Ok)?.tree))
    }

    pub fn forks(&self, conversation: &ConversationId) -> Result<Vec<Fork>> {
        self.entered(|| {
            let mut forks = Vec::new();
            for fork in self.source.relatives(&self.handle(conversation), Relative::Fork)? {
                let Some(id) = fork.owner.conversation() else { continue };
                let tree = self.view(id, Ok)?.tree;
                let first = tree.turns.iter().next();
                let source = first.and_then(|turn| turn.source.clone());
                let turn = source.as_ref().and(first).map(|turn| turn.id);
                forks.push(Fork { conversation: id.clone(), source, turn });
            }
            Ok(forks)
        })
    }
}

fn read_cursor(cursor: &str) -> Result<Selector> {
    let bytes = hex::decode(cursor).map_err(|_| bad_cursor())?;
    let stored: StoredSelector = decode_foreign(&bytes).map_err(|_| bad_cursor())?;
    Ok((&stored).into())
}

/// `all` is in the order of its selectors.
fn page_after(
    mut all: Vec<(Selector, &Turn)>,
    after: Option<Selector>,
    limit: usize,
) -> Listing<(Selector, &Turn)> {
    all.drain(..all.partition_point(|(selector, _)| Some(selector) <= after.as_ref()));
    let has_more = all.len() > limit.max(1);
    all.truncate(limit.max(1));
    let last = all.last().filter(|_| has_more).map(|(selector, _)| StoredSelector::from(selector));
    Listing { next_cursor: last.map(|last| hex::encode(encode(&last))), items: all }
}
