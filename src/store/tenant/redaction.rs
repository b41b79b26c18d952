//! Erasing a message from every turn and response that holds it. Each gets a state of text alone,
//! from which its next use computes the rest.

use std::collections::HashMap;
use std::sync::Arc;

use super::TenantStore;
use super::responses::DocumentEdit;
use super::staging::Staging;
use crate::domain::{
    ConversationId, ErrorKind, Message, Owner, Result, Role, State, StateBody, StateId, Transcript,
};
use crate::store::conversations::Conversation;
use crate::store::disk::Purpose;
use crate::store::ledger::Ledger;
use crate::store::tree::Content;

pub struct Redaction {
    message: Message,
    place: Place,
    /// What is left of it, if only a part goes.
    rest: Option<Message>,
}

/// Tells a message from its equals, on its own line and on others.
#[derive(Clone, Copy, PartialEq)]
struct Place {
    equals_before: usize,
    /// System messages do not count, because each response may have its own instructions.
    messages_before: usize,
}

impl Place {
    fn of(messages: &[Message], position: usize) -> Self {
        let before = messages[..position].iter();
        Self {
            equals_before: before.clone().filter(|it| **it == messages[position]).count(),
            messages_before: before.filter(|message| message.role != Role::System).count(),
        }
    }
}

/// A turn's former state, and what takes its place.
type Replacements = HashMap<StateId, (StateId, Content)>;

impl Redaction {
    pub fn new(messages: &[Message], position: usize, rest: Option<Message>) -> Self {
        Self { message: messages[position].clone(), place: Place::of(messages, position), rest }
    }

    fn position(&self, state: &State) -> Option<usize> {
        let messages = &state.transcript.chat.as_ref()?.messages;
        let mut equals = (0..messages.len()).filter(|&at| messages[at] == self.message);
        equals.nth(self.place.equals_before).filter(|&at| Place::of(messages, at) == self.place)
    }

    fn apply(&self, state: &State) -> Option<StateBody> {
        let position = self.position(state)?;
        let mut body = state.body.clone().without_pieces();
        let mut chat = body.transcript.chat?;
        chat.messages.splice(position..=position, self.rest.clone());
        body.transcript = Transcript { chat: Some(chat), ..Transcript::default() };
        Some(body)
    }

    fn is_reply_of(&self, state: &State) -> bool {
        let count = state.transcript.chat.as_ref().map_or(0, |chat| chat.messages.len());
        self.position(state).is_some_and(|position| position + 1 == count)
    }
}

impl TenantStore {
    /// A response whose own output it was is deleted. The conversation changes last, together with
    /// its document, so that the call can be repeated after a failure.
    pub fn redact(
        &self,
        conversation: &ConversationId,
        redaction: &Redaction,
        edit: DocumentEdit,
    ) -> Result<()> {
        let target = self.handle(conversation);
        let uncounted = Self { attempt: None, ..self.clone() };
        for response in self.entered(|| self.responses_of(&target))? {
            let Owner::Response(id) = &response.owner else { continue };
            match self.response(id) {
                Err(error) if error.kind == ErrorKind::NotFound => {}
                Ok((state, _)) if redaction.is_reply_of(&state) => {
                    self.delete_owner(response.owner.clone())?;
                }
                Err(error) => return Err(error),
                Ok(_) => uncounted.redact_ledger(&response, redaction, &|_| Ok(()))?,
            }
        }
        self.redact_ledger(&target, redaction, edit)
    }

    fn redact_ledger(
        &self,
        target: &Arc<Conversation>,
        redaction: &Redaction,
        edit: DocumentEdit,
    ) -> Result<()> {
        self.with_staging(|staging| {
            let tree = self.entered(|| self.view(target.owner.clone(), Ok))?.tree;
            let mut replacements = Replacements::new();
            for turn in tree.turns.iter() {
                let state = self.entered(|| self.pin_text(turn))?;
                if let Some(body) = redaction.apply(&state) {
                    replacements.insert(turn.id, (state.id, stage(staging, body, &target.owner)?));
                }
            }
            if replacements.is_empty() {
                return Ok(());
            }
            let replace = |ledger: &mut Ledger, now| {
                self.once(ledger, now, None, |ledger| {
                    if ledger.tree.turns.iter().any(|turn| tree.get(turn.id).is_none()) {
                        return Err(ErrorKind::Conflict
                            .because("a turn was added meanwhile; delete the item again"));
                    }
                    edit(&mut ledger.document)?;
                    replace_all(ledger, &replacements).map(|()| 0u32)
                })
            };
            let former = replacements.values().map(|(old, _)| self.scope.state(*old)).collect();
            self.entered(|| {
                self.change(target, None, Purpose::Delete, replace)?;
                self.source.clear_leftovers(target, former)
            })
        })
    }
}

fn stage(staging: &mut Staging, body: StateBody, owner: &Owner) -> Result<Content> {
    let state = staging.begin(StateBody { owner: owner.clone(), ..body });
    staging.add(state, staging.commit(Purpose::Delete))
}

fn replace_all(ledger: &mut Ledger, replacements: &Replacements) -> Result<()> {
    for (&id, (old, content)) in replacements {
        let parent = ledger.tree.get(id).and_then(|turn| turn.parent);
        ledger.tree.replace(id, *old, content)?;
        // The reply that is kept for the call which added the message repeats it.
        let is_first = parent.is_none_or(|parent| !replacements.contains_key(&parent));
        if is_first && ledger.owner.conversation().is_some() {
            ledger.void_markers(id);
        }
    }
    ledger.note_deletion();
    Ok(())
}
