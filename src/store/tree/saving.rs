//! Saves and forks. Repeating one changes nothing more, and none removes a turn.

use std::time::Duration;

use super::{Draft, Name, Save, Tree, Turn};
use crate::domain::{Error, ErrorKind, Line, Result, Selector, Snapshot, StateId, Timestamp};

#[derive(Clone, Debug, Default)]
pub struct SaveAs {
    pub selector: Option<Selector>,
    pub label: Option<String>,
    pub metadata: Option<String>,
    pub ttl: Option<Duration>,
    pub if_state: Option<StateId>,
    /// The conversation must not exist yet.
    pub if_new: bool,
    /// The caller said which state it means, so the save may take the name of another.
    pub names_its_state: bool,
    pub advance: Advance,
}

/// Whether the head moves to a saved state that was no turn before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Advance {
    /// An anonymous request, or a session's state.
    #[default]
    Always,
    /// An embedding.
    UnlessChat,
    /// A request that has not finished, or whose conversation has moved on.
    Never,
}

/// A turn whose number was taken, and the one that it has now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Displaced {
    pub turn: StateId,
    pub number: u32,
}

impl Tree {
    /// Saves a turn, which joins the tree as a whole history if it is new. Gives its name.
    pub fn save(
        &mut self,
        draft: &Draft,
        how: &SaveAs,
        now: Timestamp,
    ) -> Result<(Selector, Option<Displaced>)> {
        self.check_save(draft.id, how)?;
        if self.get(draft.id).is_none() {
            self.adopt(draft, how, now);
        }
        let turn = self.get(draft.id).expect("it is there by now").clone();
        let own = Selector::Turn(turn.number);
        let selector = how.selector.clone().unwrap_or(own.clone());
        let mut displaced = None;
        if let (Selector::Turn(number), false) = (&selector, turn.answers_to(&selector)) {
            displaced = self.free_number(*number);
            self.turns.change(turn.id, |turn| turn.number = *number);
        }

        let earlier = turn.name(&selector);
        let Save { label, metadata, .. } =
            earlier.and_then(|name| name.save.clone()).unwrap_or_default();
        let save = Save {
            label: how.label.clone().or(label),
            metadata: how.metadata.clone().or(metadata),
            expires: how.ttl.map(|ttl| now.after(ttl)),
        };
        let created = match (earlier, &selector) {
            (Some(name), _) => name.created,
            (None, Selector::Turn(_)) => turn.created,
            (None, Selector::Branch(_)) => now,
        };
        self.give_name(turn.id, Name { selector: selector.clone(), created, save: Some(save) });
        if let Selector::Turn(_) = selector {
            self.automatic.retain(|&id| id != turn.id);
        }
        // The state may have been computed again for this save.
        if turn.content.state != draft.content.state {
            self.turns.change(turn.id, |turn| turn.content = draft.content.clone());
        }
        Ok((selector, displaced))
    }

    fn check_save(&self, id: StateId, how: &SaveAs) -> Result<()> {
        let known = self.get(id);
        if how.if_new && known.is_none() && !self.turns.is_empty() {
            return Err(exists());
        }
        // The first try of this save may itself have moved the head.
        let is_repeat = known.is_some_and(|turn| {
            turn.is_saved() && self.head == Some(id) && turn.parent == how.if_state
        });
        if !is_repeat {
            self.guard(&Line::Head, how.if_state)?;
        }
        let is_explicit = how.names_its_state || how.if_state.is_some();
        let Some(wanted) = how.selector.as_ref().filter(|_| !is_explicit) else { return Ok(()) };
        let Some(holder) = self.named(wanted).filter(|turn| turn.id != id) else { return Ok(()) };
        let problem = match wanted {
            Selector::Turn(_) if holder.is_saved_as(wanted) => {
                "is another turn, which was saved; to take its number, say what to save with \
                 `rid`, `state_id` or `if_state`"
            }
            Selector::Branch(_) if !holder.is_saved_as(wanted) && !self.descends(id, holder.id) => {
                "has turns that the head lacks; give the `state_id` of its turn to save that, or \
                 of the head to move the branch there"
            }
            Selector::Turn(_) | Selector::Branch(_) => return Ok(()),
        };
        Err(ErrorKind::Conflict.because(format!("{wanted} {problem}")))
    }

    fn adopt(&mut self, draft: &Draft, how: &SaveAs, now: Timestamp) {
        let line = Line::of(how.selector.as_ref());
        let turn = self.place(draft, None, &line, now);
        let number = match &how.selector {
            Some(wanted @ Selector::Turn(number)) if self.named(wanted).is_none() => {
                self.last_number = self.last_number.max(*number);
                *number
            }
            _ => self.take_number(),
        };
        self.turns.push(Turn { number, ..turn });
        let advances = match how.advance {
            _ if self.unrecorded == Some(draft.id) => true,
            Advance::Always => line == Line::Head,
            Advance::UnlessChat => {
                let head = self.at(&Line::Head);
                line == Line::Head && head.is_some_and(|it| it.content.messages.is_none())
            }
            Advance::Never => false,
        };
        if advances || self.head.is_none() {
            self.move_head(Some(draft.id));
        }
    }

    /// Saves a turn of this tree or of another under a name that is free. A number is only for a
    /// new conversation.
    pub fn fork(
        &mut self,
        draft: &Draft,
        source: &Snapshot,
        selector: &Selector,
        if_new: bool,
        now: Timestamp,
    ) -> Result<()> {
        let holder = self.named(selector);
        let is_repeat = holder.is_some_and(|turn| turn.id == draft.id);
        if is_repeat && (!if_new || self.turns.iter().count() == 1) {
            return Ok(());
        }
        let needs_new = if_new || matches!(selector, Selector::Turn(_));
        if needs_new && !self.turns.is_empty() {
            return Err(exists());
        }
        if holder.is_some() {
            return Err(ErrorKind::Conflict.because(format!(
                "{selector} names another turn; fork to a new name, or delete it first"
            )));
        }
        let is_foreign = self.get(draft.id).is_none();
        let metadata = source.metadata.clone();
        let how = SaveAs { selector: Some(selector.clone()), metadata, ..SaveAs::default() };
        self.save(draft, &how, now)?;
        if is_foreign {
            self.turns.change(draft.id, |turn| turn.source = Some(source.snapshot_id.clone()));
        }
        Ok(())
    }
}

fn exists() -> Error {
    ErrorKind::Conflict
        .because("the target conversation exists already; use a new name, or delete it first")
}
