//! A request whose starting point is settled, whichever worker runs it.

use super::lock::ConversationLock;
use super::plan::{Intent, Keep, Work};
use super::prompt::Prompt;
use super::ticket::Ticket;
use crate::domain::{Digest, ErrorKind, Result};
use crate::layout::BATCH_BYTES;
use crate::service::reuse::{Base, Destination, Resumption, Search, fit};
use crate::service::room::Place;
use crate::service::{MissReason, no_store};
use crate::store::{Arrival, PinnedState, TenantStore};

/// The fields are dropped in this order, and after what the request holds of its worker, so that a
/// drain waits until that is back.
pub struct Run {
    pub resumption: Resumption,
    pub prompt: Prompt,
    pub intent: Intent,
    _place: Place,
    pub lock: Option<ConversationLock>,
    pub ticket: Ticket,
}

impl Run {
    pub fn new(
        ticket: Ticket,
        place: Place,
        prompt: Prompt,
        intent: Intent,
        mut resumption: Resumption,
    ) -> Result<Self> {
        // The prompt may have taken a stored reply's tokens, which can be more.
        let length = prompt.tokens.len();
        explain_miss(&mut resumption, &intent, length)?;
        ticket.service.model().check_prompt_length(length, intent.room())?;
        Ok(Self { resumption, prompt, intent, _place: place, lock: None, ticket })
    }

    /// Few texts are embedded twice, and their states are thousands of times their size. So such a
    /// state is written only if it is saved.
    pub fn is_passing_embedding(&self) -> bool {
        let Intent { work, commit, .. } = &self.intent;
        *work == Work::Embed && self.ticket.session.is_none() && !commit.names_state()
    }

    /// Where its pieces go. Nothing, without a store.
    pub fn destination(&self) -> Option<Destination> {
        let (store, arrival) = self.store().ok()?;
        let room = match self.intent.commit.keep {
            Keep::InRam => Some(store.room_in_ram()),
            Keep::Cached if !self.is_passing_embedding() => None,
            // The job's own memory has room for one batch.
            Keep::Cached | Keep::ForChoices | Keep::Nothing => {
                Some(store.room_in_ram().max(BATCH_BYTES))
            }
        };
        Some(Destination { store, arrival, room })
    }

    /// The store, and the request's tie to its owner. A turn's dates from when it took the lock.
    pub fn store(&self) -> Result<(TenantStore, Arrival)> {
        let turn = self.lock.as_ref().and_then(|lock| lock.turn.as_ref());
        let arrival = turn.map(|turn| &turn.arrival).or(self.ticket.arrival.as_ref());
        Ok((self.ticket.store()?, arrival.ok_or_else(no_store)?.clone()))
    }
}

/// What the search for a state to start from needs of the plan.
#[derive(Clone, Copy)]
pub struct Wish {
    room: u32,
    salt: Option<Digest>,
    /// The request is refused at once if the store is known to be full.
    checks_room: bool,
}

impl Wish {
    pub fn of(ticket: &Ticket, intent: &Intent) -> Self {
        let must_record = intent.commit.is_required || ticket.keyed.is_some();
        let checks_room = must_record && intent.work != Work::Load;
        Self { room: intent.room(), salt: intent.settings.salt, checks_room }
    }

    /// This blocks.
    pub fn search<'a>(
        self,
        ticket: &'a Ticket,
        prompt: &'a mut Prompt,
        base: &Base<PinnedState>,
    ) -> Result<Search<'a>> {
        let Self { room, salt, checks_room } = self;
        let model = ticket.service.model();
        if let Some(store) = ticket.store().ok().filter(|_| checks_room) {
            store.check_room().inspect_err(|error| ticket.report_unrecorded(error))?;
        }
        // A state that lost its pieces still says in which tokens its replies were sampled.
        if let Some(lost) = base.state().filter(|state| !state.is_complete())
            && lost.fingerprint == model.fingerprint
        {
            prompt.adopt(&fit(lost, &prompt.tokens, prompt.respell, &model.vocabulary));
        }
        let Prompt { tokens, replies, respell, .. } = prompt;
        Ok(Search { model, tokens, replies, respell: *respell, room, salt })
    }
}

/// Puts a miss down to `store: false` where that is likely, and refuses one that is not allowed.
fn explain_miss(resumption: &mut Resumption, intent: &Intent, length: usize) -> Result<()> {
    use MissReason::{Diverged, NoCheckpoint, NoState, NotStored};
    let missed_most = (resumption.at() as usize) < length / 2
        && matches!(resumption.miss, Some(NoState | Diverged | NoCheckpoint));
    if missed_most && !intent.commit.keep.outlives_request() && intent.work != Work::Load {
        resumption.miss = Some(NotStored);
    }
    if intent.settings.must_reuse && resumption.from.is_none() {
        let reason: &str = resumption.miss.unwrap_or(NoState).into();
        return Err(ErrorKind::ReuseUnavailable.because(format!(
            "no stored state fits this prompt ({reason}); send `reuse: \"auto\"` to compute it"
        )));
    }
    Ok(())
}
