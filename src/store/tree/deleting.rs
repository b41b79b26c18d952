//! Deletes, and the end of a save's time to live. Each gives the turns that it erased.

use std::collections::{HashMap, HashSet};

use super::{Found, Name, Tree, Turn};
use crate::domain::{Selector, StateId, Timestamp};

#[derive(Default)]
pub struct Deletion {
    pub erased: Vec<Turn>,
    /// The turns that stay although they continue the deleted one, and so may hold its text.
    pub later_turns: u32,
}

impl Tree {
    /// Deletes what a selector found. With `recursive`, all that continues its turn goes too.
    pub fn delete(&mut self, found: &Found, recursive: bool) -> Deletion {
        let id = found.turn.id;
        let is_spare_number = |number| found.turn.numbers().any(|other| other != number);
        let doomed = match found.selector {
            _ if recursive && !matches!(found.selector, Selector::Branch(_)) => {
                self.with_descendants(id)
            }
            Selector::Branch(_) => {
                self.unname(&found.selector);
                self.reached_by_nothing(id)
            }
            Selector::Turn(number) if found.is_by_name && is_spare_number(number) => {
                self.free_number(number);
                HashSet::new()
            }
            Selector::Turn(_) => HashSet::from([id]),
        };
        let later = if doomed.contains(&id) { self.with_descendants(id) } else { HashSet::new() };
        let later_turns = later.difference(&doomed).count() as u32;
        Deletion { erased: self.erase(&doomed), later_turns }
    }

    /// Ends the saves whose time has come, and erases their turns unless a line reaches them.
    pub fn expire(&mut self, now: Timestamp) -> Vec<Turn> {
        let names = self.turns.iter().flat_map(|turn| &turn.names);
        let ended = names.filter(|name| name.expires().is_some_and(|end| end <= now));
        let ended: Vec<_> = ended.map(|name| name.selector.clone()).collect();
        let mut doomed = HashSet::new();
        for selector in ended {
            let Some((id, _)) = self.unname(&selector) else { continue };
            if let Selector::Turn(_) = selector {
                self.unpick(id);
            }
            doomed.insert(id);
        }
        if doomed.is_empty() {
            return Vec::new();
        }
        let mut reached = HashSet::new();
        for turn in self.turns.iter().rev() {
            if self.has_line(turn) || reached.contains(&turn.id) {
                reached.extend(turn.parent.into_iter().chain([turn.id]));
            }
            if reached.contains(&turn.id) || self.is_snapshot(turn) {
                doomed.remove(&turn.id);
            }
        }
        self.erase(&doomed)
    }

    pub fn next_expiry(&self) -> Option<Timestamp> {
        self.turns.iter().flat_map(|turn| &turn.names).filter_map(Name::expires).min()
    }

    fn with_descendants(&self, id: StateId) -> HashSet<StateId> {
        let mut found = HashSet::from([id]);
        for turn in self.turns.iter() {
            if turn.parent.is_some_and(|parent| found.contains(&parent)) {
                found.insert(turn.id);
            }
        }
        found
    }

    /// A leaf and the turns above it, as far as no line, snapshot or other turn needs them.
    fn reached_by_nothing(&self, id: StateId) -> HashSet<StateId> {
        let mut children: HashMap<StateId, u32> = HashMap::new();
        for parent in self.turns.iter().filter_map(|turn| turn.parent) {
            *children.entry(parent).or_default() += 1;
        }
        let is_unused = |turn: &&Turn| {
            let on_the_way = u32::from(turn.id != id);
            let has_others = children.get(&turn.id).is_some_and(|&count| count > on_the_way);
            !has_others && !self.has_line(turn) && !self.is_snapshot(turn)
        };
        self.ancestry(id).take_while(is_unused).map(|turn| turn.id).collect()
    }

    /// Children and lines go to the nearest ancestor that remains. Every turn has its whole text,
    /// so nothing of an inner one has to stay.
    fn erase(&mut self, doomed: &HashSet<StateId>) -> Vec<Turn> {
        let erased = self.turns.remove_all(|turn| doomed.contains(&turn.id));
        let mut heirs: HashMap<StateId, Option<StateId>> = HashMap::new();
        for turn in &erased {
            let heir = turn.parent.and_then(|it| heirs.get(&it).copied().unwrap_or(Some(it)));
            heirs.insert(turn.id, heir);
        }
        self.turns.change_all(
            |turn| turn.parent.is_some_and(|parent| doomed.contains(&parent)),
            |turn| turn.parent = turn.parent.and_then(|parent| heirs[&parent]),
        );
        self.automatic.retain(|id| !doomed.contains(id));
        for turn in &erased {
            let Some(heir) = heirs[&turn.id] else { continue };
            let branches =
                turn.names.iter().filter(|it| matches!(it.selector, Selector::Branch(_)));
            for name in branches {
                self.give_name(heir, Name { save: None, ..name.clone() });
            }
        }
        if let Some(heir) = self.head.and_then(|head| heirs.get(&head)) {
            let is_restored = self.is_restored && heir.is_some();
            self.move_head(*heir);
            self.is_restored = is_restored;
        }
        erased
    }
}
