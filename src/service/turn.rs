//! Works out what a request means within its conversation: which state it follows, and whether it
//! carries the whole history.

use super::ledger::Place;
use super::prepare::{Preparer, Prompt};
use super::{History, Input, Service, TurnOptions, blocking, history};
use crate::domain::{ConversationId, Digest, ErrorKind, Result, Tenant};
use crate::store::{PinnedState, Turn};

/// Where a request's prompt comes from.
pub enum Source {
    Request(Input),
    /// A restore: this input after this state.
    After(PinnedState, Input),
    /// A stored state's own tokens, to compute it again.
    Again(std::sync::Arc<crate::domain::State>),
}

/// The state that a prompt may start from.
pub enum Base {
    /// The best that can be found. The head is the first guess, and a miss is no error.
    Search(Option<PinnedState>),
    /// The caller named it, so it is loaded or the request fails, unless it may be rebuilt.
    Named { held: PinnedState, rebuild: bool },
}

/// The conversation's turn to speak. No other starts until this is dropped.
pub struct Floor {
    pub conversation: ConversationId,
    /// Absent when there is no store to remember it.
    pub turn: Option<Turn>,
    _place: Place,
}

pub struct Understood {
    pub prompt: Prompt,
    pub base: Base,
    pub history: History,
    pub builds_on_head: bool,
    /// That of the state which the prompt continues.
    pub salt: Option<Digest>,
}

impl Service {
    pub(super) async fn take_floor(
        &self,
        tenant: &Tenant,
        conversation: ConversationId,
    ) -> Result<Floor> {
        let place = self.0.ledger.take_turn(tenant, &conversation).await;
        let turn = match self.shelf(tenant) {
            Ok(shelf) => {
                let conversation = conversation.clone();
                Some(blocking(move || shelf.begin_turn(&conversation)).await?)
            }
            Err(_) => None,
        };
        // It was sent before the delete, and may hold the whole of what was deleted.
        if place.outlived_a_delete() {
            return Err(ErrorKind::NotFound.because(format!(
                "conversation {:?} was deleted while this request waited for its turn; \
                 send the whole history to start it anew",
                conversation.as_str()
            )));
        }
        Ok(Floor { conversation, turn, _place: place })
    }

    pub(super) async fn understand(
        &self,
        tenant: &Tenant,
        source: Source,
        options: &TurnOptions,
        floor: Option<&Floor>,
        preparer: &Preparer<'_>,
    ) -> Result<Understood> {
        let head = floor.and_then(|floor| floor.turn.as_ref()?.head().cloned());
        let confirm_head =
            || floor.and_then(|floor| floor.turn.as_ref()).map_or(Ok(()), Turn::confirm_head);
        if options.if_state.is_some() {
            confirm_head()?;
        }
        if let Some(expected) = options.if_state
            && head.as_ref().map(|head| head.id) != Some(expected)
        {
            let actual = head
                .map_or("there is no head".to_owned(), |head| format!("the head is {}", head.id));
            return Err(
                ErrorKind::Conflict.because(format!("`if_state` is {expected}, but {actual}"))
            );
        }
        let rebuild = options.rebuild.unwrap_or(self.0.config.rebuild_stale_state);
        let follow = async |held: PinnedState, input, builds_on_head| {
            if !rebuild {
                self.model().fingerprint.accept(&held.fingerprint)?;
            }
            let prompt = preparer.after(&held, input).await?;
            Ok(Understood {
                prompt,
                salt: held.salt,
                base: Base::Named { held, rebuild },
                history: History::Append,
                builds_on_head,
            })
        };
        let unnamed = |prompt, head, history, salt| {
            let builds_on_head = options.if_state.is_some();
            Understood { prompt, base: Base::Search(head), history, builds_on_head, salt }
        };

        let input = match source {
            Source::After(held, input) => return follow(held, input, false).await,
            Source::Again(state) => {
                return Ok(unnamed(preparer.again(&state).await?, None, History::Full, state.salt));
            }
            Source::Request(input) => input,
        };
        if let (Some(response), Input::Chat(new)) = (&options.response, &input) {
            let previous = match &response.previous {
                Some(id) => Some(self.response(tenant, id).await?),
                None => None,
            };
            let earlier = previous.as_ref().and_then(|previous| previous.transcript.chat.as_ref());
            let chat = history::respond(earlier, response.instructions.clone(), new.clone());
            let history = if previous.is_some() { History::Append } else { History::Full };
            let salt = previous.as_ref().and_then(|previous| previous.salt);
            return Ok(unnamed(
                preparer.whole(Input::Chat(chat)).await?,
                previous.or(head),
                history,
                salt,
            ));
        }

        let staged = floor.is_some_and(|floor| {
            self.0.ledger.staged(tenant, floor.conversation.clone()).is_some()
        });
        let history = match (options.history, &head) {
            (Some(history), _) => history,
            (None, Some(head))
                if staged || (self.0.config.single_user && options.may_read_stored) =>
            {
                preparer.guess(head, &input).await?
            }
            (None, _) => History::Full,
        };
        if history == History::Full {
            return Ok(unnamed(preparer.whole(input).await?, head, history, None));
        }
        if !(options.may_read_stored || staged) {
            return Err(ErrorKind::Unauthorized
                .because("`history: \"append\"` reads a stored conversation, so it takes the snapshot routes' key"));
        }
        let floor = floor.ok_or_else(|| {
            ErrorKind::InvalidRequest.because("`history: \"append\"` needs a `conversation_id`")
        })?;
        self.shelf(tenant)?;
        confirm_head()?;
        follow(head.ok_or_else(|| no_head(&floor.conversation))?, input, true).await
    }
}

pub fn no_head(conversation: &ConversationId) -> crate::domain::Error {
    let name = conversation.as_str();
    ErrorKind::NotFound.because(format!(
        "conversation {name:?} has no finished turn; send one with its whole history"
    ))
}
