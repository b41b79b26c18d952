//! Turns and heads. A turn changes its conversation only when it finishes, and not at all if the
//! conversation was deleted while it ran. Only an append needs the bucket to be there.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use super::TenantStore;
use crate::domain::{ConversationId, Error, ErrorKind, Result, StateId};
use crate::store::conversation::{Conversation, Current};
use crate::store::disk::Purpose;
use crate::store::held::PinnedState;
use crate::store::policy::naming::{Edit, TurnEnd, head_of};

/// How often a stored response's use is noted in the bucket, to prolong its life.
const USE_NOTED_EVERY: Duration = Duration::from_secs(24 * 3600);

pub struct Turn {
    conversation: Arc<Conversation>,
    head: Option<PinnedState>,
    /// Why `head` may not be the true one.
    doubt: Option<Error>,
    seen: Option<StateId>,
    void: Arc<AtomicBool>,
}

impl Turn {
    /// The head when the turn began, as far as this replica can tell.
    pub fn head(&self) -> Option<&PinnedState> {
        self.head.as_ref()
    }

    /// Fails if the head is damaged, or if the bucket could not say whether it is the latest.
    pub fn confirm_head(&self) -> Result<()> {
        self.doubt.clone().map_or(Ok(()), Err)
    }
}

/// Damage or an outage, which a turn that brings its whole history can do without.
fn is_bearable(error: &Error) -> bool {
    matches!(error.kind, ErrorKind::Corrupt | ErrorKind::Unavailable)
}

impl TenantStore {
    pub fn begin_turn(&self, conversation: &ConversationId) -> Result<Turn> {
        let _open = self.core.enter()?;
        let conversation = self.conversation(conversation);
        let mut doubt = self.refresh_unless_down(&conversation).err();
        let (head, seen, void) = self.core.view(&conversation, |edit, current| {
            let head = match self.head_of(edit, current) {
                Err(error) if is_bearable(&error) => {
                    doubt.get_or_insert(error);
                    None
                }
                other => other?,
            };
            Ok((head, edit.head(), conversation.start_turn()))
        })?;
        Ok(Turn { conversation, head, doubt, seen, void })
    }

    fn refresh_unless_down(&self, conversation: &Arc<Conversation>) -> Result<()> {
        self.core.remote.iter().try_for_each(|remote| remote.check_up())?;
        self.core.refresh(conversation)
    }

    /// Moves the head and applies the listing policy. It does not wait for the disk, but it does
    /// for a bucket that is up. Gives the turn's number, listed or not.
    pub fn finish_turn(&self, turn: Turn, state: &PinnedState, end: TurnEnd) -> Result<u32> {
        let _open = self.core.enter()?;
        let finished = self.move_head(&turn.conversation, state, end.builds_on_head, |edit| {
            if turn.void.load(SeqCst) {
                return Err(ErrorKind::NotFound
                    .because("the conversation was deleted during this turn; send it again"));
            }
            if end.builds_on_head && edit.head() != turn.seen {
                return Err(ErrorKind::Conflict.because(
                    "the conversation's head moved during this turn; read it, then send the turn again",
                ));
            }
            edit.finish_turn(state, &end, (&self.core.config).into())
        });
        if finished.is_err() {
            self.discard_if_void(turn, state);
        }
        finished
    }

    fn move_head<T>(
        &self,
        conversation: &Arc<Conversation>,
        state: &PinnedState,
        needs_bucket: bool,
        change: impl Fn(&mut Edit) -> Result<T>,
    ) -> Result<T> {
        if let Some(remote) = &self.core.remote {
            let shared = || self.core.change(conversation, Some(state), Purpose::Now, &change);
            match if needs_bucket { shared() } else { remote.check_up().and_then(|()| shared()) } {
                Err(error) if is_bearable(&error) && !needs_bucket => {
                    tracing::debug!(%error, "a turn stays on this replica for now");
                }
                other => return other.map(|written| written.outcome),
            }
        }
        self.core.change_behind(conversation, state, change)
    }

    /// Ends a turn that did not finish. Its state stays cached.
    pub fn abandon_turn(&self, turn: Turn, state: &PinnedState) {
        if let Ok(_open) = self.core.enter() {
            self.discard_if_void(turn, state);
        }
    }

    fn discard_if_void(&self, turn: Turn, state: &PinnedState) {
        if turn.void.load(SeqCst)
            && let Err(error) = self.core.purge(vec![state.0.key], false)
        {
            tracing::warn!(%error, "cannot discard the state of a deleted conversation's turn");
        }
    }

    pub fn set_head(&self, conversation: &ConversationId, state: &PinnedState) -> Result<()> {
        let _open = self.core.enter()?;
        self.move_head(&self.conversation(conversation), state, false, |edit| {
            edit.ledger.head = Some(head_of(state));
            Ok(())
        })
    }

    pub fn head(&self, conversation: &ConversationId) -> Result<Option<PinnedState>> {
        let core = &self.core;
        let _open = core.enter()?;
        let target = self.conversation(conversation);
        let look = || core.view(&target, |edit, current| self.head_of(edit, current));
        if !conversation.is_response() || core.remote.is_none() {
            return core.refresh(&target).and_then(|()| look());
        }
        let noted = core.remote.iter().try_for_each(|remote| remote.check_up()).and_then(|()| {
            core.change(&target, None, Purpose::Now, |edit| {
                if !edit.ledger.is_empty() && edit.ledger.updated.after(USE_NOTED_EVERY) < edit.now
                {
                    edit.ledger.updated = edit.now;
                }
                Ok(())
            })
        });
        // A response never changes, so this replica's copy serves while the bucket is away.
        look()?.map_or(noted.map(|_| None), |head| Ok(Some(head)))
    }

    pub(super) fn head_of(&self, edit: &Edit, current: &Current) -> Result<Option<PinnedState>> {
        let head = edit.ledger.head.as_ref();
        head.map(|head| self.core.named(&self.scope, head.state, head.hollow, current)).transpose()
    }
}
