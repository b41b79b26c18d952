//! Checking a tenant's turns, and mending what can be mended.

use std::collections::{HashMap, HashSet};

use super::TenantStore;
use super::inspect::BATCH;
use crate::domain::{ConversationId, Error, ErrorKind, Result, Selector, StateId};
use crate::store::disk::{Commit, Purpose};
use crate::store::format::Key;
use crate::store::ledger::Ledger;

/// How many sound pieces a check remembers, so that shared ones are read once.
const REMEMBERED: usize = 1 << 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Verified {
    /// The snapshots among the turns that were checked.
    pub checked: u64,
    pub damaged: Vec<Damaged>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damaged {
    pub conversation: ConversationId,
    pub selector: Selector,
    pub problem: String,
}

/// What a check has read so far.
#[derive(Default)]
struct Seen {
    on_disk: HashMap<Key, Result<()>>,
    sound_elsewhere: HashSet<Key>,
}

fn is_flaw(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::Corrupt | ErrorKind::Incompatible)
}

impl TenantStore {
    /// Reads every turn's files wherever they are kept, and checks them. A damaged file
    /// is reported, and written again if this replica has a good copy.
    pub fn verify(&self, conversation: Option<&ConversationId>) -> Result<Verified> {
        let (mut verified, mut seen) = (Verified::default(), Seen::default());
        let mut check = |it: &ConversationId| self.check_conversation(it, &mut verified, &mut seen);
        match conversation {
            Some(conversation) => check(conversation)?,
            None => self.each_conversation(check)?,
        }
        Ok(verified)
    }

    fn each_conversation(
        &self,
        mut visit: impl FnMut(&ConversationId) -> Result<()>,
    ) -> Result<()> {
        let mut cursor = None;
        loop {
            let page = self.conversations("", BATCH, cursor.as_deref())?;
            page.items.iter().try_for_each(|summary| visit(&summary.conversation))?;
            cursor = page.next_cursor;
            if cursor.is_none() {
                return Ok(());
            }
        }
    }

    fn check_conversation(
        &self,
        conversation: &ConversationId,
        verified: &mut Verified,
        seen: &mut Seen,
    ) -> Result<()> {
        let ledger =
            self.entered(|| self.view(conversation, Ok)).map_err(|error| {
                match is_flaw(&error) {
                    true => error.kind.because(format!("in {:?}, {error}", conversation.as_str())),
                    false => error,
                }
            })?;
        let tree = &ledger.tree;
        let unlisted = tree.turns.iter().filter(|turn| !tree.is_snapshot(turn));
        let unlisted = unlisted.map(|turn| (Selector::Turn(turn.number), turn));
        for (selector, turn) in tree.snapshots().into_iter().chain(unlisted) {
            verified.checked += u64::from(tree.is_snapshot(turn));
            match self.entered(|| self.check(conversation, turn.id, seen)) {
                Err(error) if is_flaw(&error) => {
                    let conversation = conversation.clone();
                    verified.damaged.push(Damaged {
                        conversation,
                        selector,
                        problem: error.message,
                    });
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    fn check(&self, conversation: &ConversationId, turn: StateId, seen: &mut Seen) -> Result<()> {
        if seen.on_disk.len() + seen.sound_elsewhere.len() > REMEMBERED {
            *seen = Seen::default();
        }
        let pin =
            |ledger: Ledger| ledger.tree.get(turn).map(|turn| self.pin_turn(turn)).transpose();
        let Some(tip) = self.view_own(&self.handle(conversation), pin)? else { return Ok(()) };
        let (disk, pinned) = (self.disk(), tip.state);
        let key = pinned.key();
        let mut outcome = Ok(());
        for key in disk.index().files(key)?.into_iter().flat_map(|it| it.1.concat()) {
            let is_expected = match disk.guarantee().keeps_saves() {
                true => !pinned.dirty().contains_key(&key),
                false => disk.index().bytes(key)?.is_some(),
            };
            if is_expected {
                let read = || {
                    disk.read(key, "a file of the snapshot", |_| ())?;
                    disk.note_sound(self.scope.tenant, key)
                };
                outcome = outcome.and(seen.on_disk.entry(key).or_insert_with(read).clone());
            }
        }
        outcome = self.source.verify(&pinned, &mut seen.sound_elsewhere).and(outcome);
        if outcome.is_err()
            && let Err(error) = self.source.cache().commit(Commit::new(
                self.scope,
                Purpose::Foreground,
                vec![pinned],
            ))
        {
            tracing::debug!(error = %error.error, "a damaged snapshot has no good copy");
        }
        outcome
    }
}
