//! Sending a ledger to the bucket, after all that it names. The bucket keeps every turn's text,
//! and the pieces of snapshots and lines.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::Replica;
use super::bucket::{Condition, Tag};
use super::ledgers::stamp;
use super::objects::{Object, objects_of};
use super::paths::{ledger_path, relatives_of};
use crate::domain::{ErrorKind, Result, StateId};
use crate::store::conversations::{Conversation, Relative};
use crate::store::format::{Header, Key, Kind, preamble};
use crate::store::ledger::{Filed, Ledger};
use crate::store::source::Source;
use crate::store::state::PinnedState;
use crate::store::tree::{Content, Turn};

/// After a long upload the exemption from collection has lapsed, and a quick further pass renews it.
const PASSES: usize = 3;

/// The uploads that take the bucket from one ledger to the next.
struct Upload<'a> {
    replica: &'a Replica,
    conversation: &'a Conversation,
    /// The ledger that the bucket has.
    base: &'a Ledger,
    /// The state that the caller is naming. It must get there whole, where others may have lost pieces.
    given: Option<&'a PinnedState>,
    /// What has been uploaded so far, and is only looked for in a further pass.
    sent: HashSet<Key>,
    bytes: u64,
}

impl Replica {
    /// Uploads what `new` names beyond `base`, then replaces `base`. Gives the bytes uploaded, or
    /// nothing if a rival came first.
    pub(super) fn publish(
        &self,
        conversation: &Conversation,
        (base, tag): (&Ledger, Option<Tag>),
        new: &mut Ledger,
        given: Option<&PinnedState>,
    ) -> Result<Option<u64>> {
        let mut upload =
            Upload { replica: self, conversation, base, given, sent: HashSet::new(), bytes: 0 };
        for _ in 0..PASSES {
            let since = self.observe(self.timing.window / 4)?.at;
            let mut ledger = new.clone();
            upload.turns(&mut ledger)?;
            upload.origin(&ledger)?;
            let stamp = stamp();
            ledger.sharing.advance(stamp);
            let filed = ledger.file(&conversation.scope);
            upload.pages(&filed)?;
            if base.is_empty() {
                self.exempt_from_gc(&[ledger_path(conversation)])?;
            }
            if since.elapsed() < self.timing.window {
                let root = (!ledger.is_empty()).then_some(&filed.root);
                let has_landed = self.swap(conversation, tag.as_ref(), root, stamp)?;
                *new = if ledger.is_empty() { Ledger::new(ledger.owner) } else { ledger };
                return Ok(has_landed.then_some(upload.bytes));
            }
        }
        Err(ErrorKind::Unavailable.because("the bucket is too slow for this write; try again"))
    }
}

impl Upload<'_> {
    /// Sends the states that the bucket lacks, and makes `ledger` say which are whole there.
    fn turns(&mut self, ledger: &mut Ledger) -> Result<()> {
        let contents = self.base.tree.turns.iter().map(|turn| &turn.content);
        let is_whole_there: HashMap<StateId, bool> =
            contents.map(|content| (content.state, content.is_whole_in_bucket)).collect();
        let worthy = ledger.tree.worth_computed_state();
        let mut changes = Vec::new();
        for turn in ledger.tree.turns.iter() {
            let Content { state, is_whole_in_bucket, .. } = turn.content;
            let wants_pieces = worthy.contains(&turn.id);
            let is_given = self.given.is_some_and(|given| given.id == state);
            let is_whole = match is_whole_there.get(&state) {
                Some(true) if wants_pieces && is_given => self.end_of_given().map(|()| true)?,
                Some(true) => wants_pieces && is_whole_in_bucket,
                Some(false) if !(is_given && wants_pieces) => false,
                Some(false) | None => self.state(turn, wants_pieces)?,
            };
            if is_whole != is_whole_in_bucket {
                changes.push((turn.id, is_whole));
            }
        }
        for (id, is_whole) in changes {
            ledger.tree.turns.change(id, |turn| turn.content.is_whole_in_bucket = is_whole);
        }
        Ok(())
    }

    /// The bucket has the given state, but a save needs its last checkpoint too.
    fn end_of_given(&mut self) -> Result<()> {
        let Some(given) = self.given else { return Ok(()) };
        let tenant = self.conversation.scope.tenant;
        let end = &given.piece_keys()[given.essential_keys().len()..];
        let objects = end.iter().map(|&key| (Header { kind: Kind::Piece, tenant, key }, None));
        self.objects(objects.collect(), &HashSet::new())
    }

    /// Sends as much of a turn's state as is wanted and left, and says whether that was all of it.
    fn state(&mut self, turn: &Turn, wants_pieces: bool) -> Result<bool> {
        let given = self.given.filter(|given| given.id == turn.content.state);
        let content = Content { is_whole_in_bucket: wants_pieces, ..turn.content.clone() };
        let state = match given {
            Some(given) => given.clone(),
            None => match self.replica.named(self.conversation.scope, &content) {
                // The turn keeps its place, and reading it says that it is damaged.
                Err(error) if error.kind == ErrorKind::Corrupt => return Ok(false),
                named => named?,
            },
        };
        if turn.is_saved() && state.is_complete() {
            state.need_end();
        }
        let inherited = self.objects_of_parent(turn, &state)?;
        if wants_pieces && !state.is_text_only() {
            let may_be_lost = given.is_none() && !turn.is_saved();
            match self.objects(objects_of(&state), &inherited) {
                Err(error) if may_be_lost && error.kind == ErrorKind::Corrupt => {}
                sent => return sent.map(|()| true),
            }
        }
        self.objects(objects_of(&state.text_only()), &inherited).map(|()| false)
    }

    /// What the bucket keeps for a turn's parent, as far as this replica knows without reading.
    fn objects_of_parent(&self, turn: &Turn, state: &PinnedState) -> Result<HashSet<Key>> {
        let parent = turn.parent.and_then(|parent| self.base.tree.get(parent));
        let Some(Turn { content, .. }) = parent else { return Ok(HashSet::new()) };
        let disk = self.replica.disk();
        let key = self.conversation.scope.state(content.state);
        let [texts, pieces] = disk.index().files(key)?.map(|(_, files)| files).unwrap_or_default();
        let mut objects = HashSet::from_iter(texts);
        if content.is_whole_in_bucket {
            objects.extend(pieces);
            // This disk may keep checkpoints for it that the bucket does not.
            for checkpoint in &state.checkpoints {
                objects.remove(&self.conversation.scope.piece(checkpoint.piece.id));
            }
            objects.extend(disk.in_use().get(key).iter().flat_map(|state| state.essential_keys()));
        }
        Ok(objects)
    }

    fn objects(&mut self, mut objects: Vec<Object>, there: &HashSet<Key>) -> Result<()> {
        objects.retain(|(header, _)| !there.contains(&header.key));
        self.bytes += self.replica.upload(&objects, &mut self.sent)?;
        Ok(())
    }

    /// Lets the owner that this ledger came from find it among its relatives.
    fn origin(&self, ledger: &Ledger) -> Result<()> {
        let Conversation { owner, key, .. } = self.conversation;
        let new_origin = ledger.origin.filter(|_| ledger.origin != self.base.origin);
        let Some((origin, _)) = new_origin.filter(|(origin, _)| origin != key) else {
            return Ok(());
        };
        let kind =
            if owner.conversation().is_some() { Relative::Fork } else { Relative::Dependant };
        let path = format!("{}{key}", relatives_of(origin, kind));
        self.replica.exempt_from_gc(std::slice::from_ref(&path))?;
        let client = &self.replica.client;
        client.call(|bucket| bucket.put(&path, preamble().to_vec(), Condition::Always)).map(drop)
    }

    fn pages(&mut self, filed: &Filed) -> Result<()> {
        let there =
            self.base.tree.turns.pages().iter().filter_map(|page| page.key).collect::<HashSet<_>>();
        let tenant = self.conversation.scope.tenant;
        let new = filed.pages.iter().filter(|(key, _)| !there.contains(key)).map(|(key, turns)| {
            let header = Header { kind: Kind::Page, tenant, key: *key };
            (header, Some(Arc::new(Filed::page_bytes(turns))))
        });
        self.objects(new.collect(), &there)
    }
}
