//! Which turns are snapshots, and which turn a caller means.

use std::collections::{HashMap, HashSet};

use super::{Save, Tree, Turn};
use crate::domain::{
    Choice, ConversationId, Error, ErrorKind, Line, Result, Selector, Snapshot, StateId,
    TurnSummary,
};

/// A turn under one of its names.
#[derive(Clone, Debug)]
pub struct Found {
    pub turn: Turn,
    pub selector: Selector,
    /// The caller gave that name, rather than the turn's `state_id` or the head.
    pub is_by_name: bool,
}

fn snapshot_id(conversation: &ConversationId, turn: &Turn, selector: &Selector) -> String {
    let label = turn.name(selector).and_then(|name| name.save.as_ref()?.label.clone());
    label.unwrap_or_else(|| match selector {
        Selector::Turn(number) => format!("{conversation}-t{number}"),
        Selector::Branch(name) => format!("{conversation}-b-{name}"),
    })
}

impl Tree {
    pub fn is_automatic(&self, turn: &Turn) -> bool {
        turn.is_picked && (self.has_line(turn) || self.automatic.contains(&turn.id))
    }

    pub fn is_snapshot(&self, turn: &Turn) -> bool {
        !turn.names.is_empty() || self.is_automatic(turn)
    }

    /// The names under which a turn is listed, numbers first.
    fn listed_as(&self, turn: &Turn) -> impl Iterator<Item = Selector> {
        let own = Selector::Turn(turn.number);
        let is_automatic = self.is_automatic(turn) && turn.name(&own).is_none();
        let named = turn.names.iter().map(|name| name.selector.clone());
        is_automatic.then_some(own).into_iter().chain(named)
    }

    /// Every snapshot: turns ascending, then branches.
    pub fn snapshots(&self) -> Vec<(Selector, &Turn)> {
        let named = |turn| self.listed_as(turn).map(move |selector| (selector, turn));
        let mut all: Vec<_> = self.turns.iter().flat_map(named).collect();
        all.sort_by(|(a, _), (b, _)| a.cmp(b));
        all
    }

    pub fn snapshot_count(&self) -> usize {
        self.turns.iter().map(|turn| self.listed_as(turn).count()).sum()
    }

    /// The turn that fits all of `choice`, the latest if several do. With no choice, the latest
    /// snapshot among the head and its ancestors, so that a rollback holds.
    pub fn find(&self, conversation: &ConversationId, choice: &Choice) -> Result<Found> {
        let found = match choice.is_empty() {
            true => self.latest_snapshot(),
            false => self.matches(conversation, choice).pop(),
        };
        found.ok_or_else(|| unknown(conversation, choice))
    }

    /// For a delete, which must not guess.
    pub fn find_only(&self, conversation: &ConversationId, choice: &Choice) -> Result<Found> {
        match &self.matches(conversation, choice)[..] {
            [] => Err(unknown(conversation, choice)),
            [only] => Ok(only.clone()),
            several => Err(ErrorKind::Conflict.because(format!(
                "{} snapshots are {choice}; give a turn or a branch",
                several.len()
            ))),
        }
    }

    fn latest_snapshot(&self) -> Option<Found> {
        // One that has left the listing counts, so that a delete or a rollback skips no turn.
        let was_snapshot = |turn: &&Turn| turn.is_picked || !turn.names.is_empty();
        let on_line = self.head.and_then(|head| self.ancestry(head).find(was_snapshot));
        let head = || self.at(&Line::Head).filter(|_| self.snapshot_count() > 0);
        let turn = on_line.or_else(head).or_else(|| self.turns.iter().rfind(was_snapshot))?;
        let own = Selector::Turn(turn.number);
        let selector = match turn.names.first() {
            Some(name) if !turn.is_picked && turn.name(&own).is_none() => name.selector.clone(),
            _ => own,
        };
        Some(Found { turn: turn.clone(), selector, is_by_name: false })
    }

    fn matches(&self, conversation: &ConversationId, choice: &Choice) -> Vec<Found> {
        let is_by_name = choice.selector.is_some() || choice.snapshot_id.is_some();
        let fits = |turn: &&Turn| {
            choice.state.is_none_or(|id| id == turn.id)
                && (!choice.head || self.head == Some(turn.id))
                && choice.selector.as_ref().is_none_or(|selector| turn.answers_to(selector))
        };
        let mut found = Vec::new();
        for turn in self.turns.iter().filter(fits) {
            let own = Selector::Turn(turn.number);
            let others = turn.names.iter().map(|name| &name.selector);
            let others = others.filter(|&selector| is_by_name && *selector != own);
            for selector in others.chain([&own]) {
                let has_id = |id: &String| *id == snapshot_id(conversation, turn, selector);
                if choice.selector.as_ref().is_none_or(|wanted| wanted == selector)
                    && choice.snapshot_id.as_ref().is_none_or(has_id)
                {
                    found.push(Found {
                        turn: turn.clone(),
                        selector: selector.clone(),
                        is_by_name,
                    });
                }
            }
        }
        found
    }

    /// These turns, each under a name, as callers see them. The store adds their tiers.
    pub fn describe(
        &self,
        conversation: &ConversationId,
        named: &[(Selector, &Turn)],
    ) -> Vec<Snapshot> {
        let above = self.nearest_snapshots_above();
        let describe = |(selector, turn): &(Selector, &Turn)| {
            let first = self.listed_as(turn).next().unwrap_or(selector.clone());
            let is_first = first == *selector;
            let parent_snapshot = match above[&turn.id] {
                _ if !is_first => Some(snapshot_id(conversation, turn, &first)),
                Above::Snapshot(parent) if turn.source.is_none() => {
                    self.listed_as(parent).next().map(|it| snapshot_id(conversation, parent, &it))
                }
                Above::Root(root) if turn.source.is_none() => root.source.clone(),
                _ => turn.source.clone(),
            };
            let name = turn.name(selector);
            let save = name.and_then(|name| name.save.as_ref());
            let Save { metadata, expires, .. } = save.cloned().unwrap_or_default();
            Snapshot {
                conversation: conversation.clone(),
                selector: selector.clone(),
                snapshot_id: snapshot_id(conversation, turn, selector),
                parent_snapshot,
                turn: turn.id,
                state: turn.content.state,
                saved: save.is_some(),
                head: self.head == Some(turn.id) && (is_first || !self.is_listed(turn, selector)),
                metadata,
                created: name.map_or(turn.created, |name| name.created),
                expires,
                token_count: turn.content.token_count,
                size_bytes: turn.content.size_bytes,
                model_name: turn.content.model_name.clone(),
                layout: turn.content.layout.clone(),
                tier: None,
            }
        };
        named.iter().map(describe).collect()
    }

    fn is_listed(&self, turn: &Turn, selector: &Selector) -> bool {
        self.listed_as(turn).any(|listed| listed == *selector)
    }

    fn nearest_snapshots_above(&self) -> HashMap<StateId, Above<'_>> {
        let mut above = HashMap::new();
        // What each turn passes on to its children.
        let mut passed_on = HashMap::new();
        for turn in self.turns.iter() {
            let inherited = turn.parent.and_then(|parent| passed_on.get(&parent).copied());
            let nearest = inherited.unwrap_or(Above::Root(turn));
            above.insert(turn.id, nearest);
            passed_on.insert(
                turn.id,
                if self.is_snapshot(turn) { Above::Snapshot(turn) } else { nearest },
            );
        }
        above
    }

    pub fn summarise(&self, turn: &Turn) -> TurnSummary {
        let head = (self.head == Some(turn.id)).then_some(Line::Head);
        TurnSummary {
            id: turn.id,
            parent: turn.parent,
            number: turn.number,
            lines: head.into_iter().chain(turn.branches().cloned().map(Line::Branch)).collect(),
            created: turn.created,
            is_snapshot: self.is_snapshot(turn),
            is_saved: turn.is_saved(),
            is_rewritten: turn.is_rewritten,
            token_count: turn.content.token_count,
            excerpt: turn.content.excerpt.clone().unwrap_or_default(),
        }
    }

    /// The turns whose computed state is worth sending to a bucket or an export.
    pub fn worth_computed_state(&self) -> HashSet<StateId> {
        let named = self.turns.iter().filter(|turn| !turn.names.is_empty());
        named.map(|turn| turn.id).chain(self.head).chain(self.automatic.clone()).collect()
    }
}

#[derive(Clone, Copy)]
enum Above<'a> {
    Snapshot(&'a Turn),
    /// No ancestor is a snapshot.
    Root(&'a Turn),
}

fn unknown(conversation: &ConversationId, choice: &Choice) -> Error {
    ErrorKind::NotFound.because(format!(
        "the conversation {:?} has no {choice}; /list_turns shows what it has",
        conversation.as_str()
    ))
}
