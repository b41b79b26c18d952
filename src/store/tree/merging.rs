//! Turns that were made elsewhere: in an exported file, or on a replica that had lost its bucket.
//! Trees merge by union. A line advances if the newcomer descends from it, and otherwise the
//! newcomer becomes a branch.

use std::collections::HashSet;

use super::{Draft, ListingPolicy, Name, Tree, Turn};
use crate::domain::{BranchName, Line, Selector, StateId, Timestamp};

/// A turn that its replica has answered and the bucket has not seen.
#[derive(Clone, Debug, PartialEq)]
pub struct Unsent {
    pub turn: StateId,
    pub line: Line,
    /// Where that line was before.
    pub from: Option<StateId>,
}

/// The turns of an exported file, parents first.
pub struct Foreign {
    pub turns: Vec<Turn>,
    pub head: Option<StateId>,
}

impl Tree {
    /// Adds the turns that it lacks. `continued` finds the turn of ours that one continues whose
    /// parent is in neither tree. Gives the branch that the imported head became, if any.
    pub fn import(
        &mut self,
        foreign: &Foreign,
        continued: impl Fn(&Self, &Turn) -> Option<StateId>,
        now: Timestamp,
    ) -> Option<BranchName> {
        let mut known: HashSet<StateId> = self.turns.iter().map(|turn| turn.id).collect();
        let mut numbers: HashSet<u32> = self.turns.iter().flat_map(Turn::numbers).collect();
        let highest = foreign.turns.iter().flat_map(Turn::numbers).max();
        self.last_number = self.last_number.max(highest.unwrap_or(0));
        for turn in &foreign.turns {
            if known.contains(&turn.id) {
                continue;
            }
            let parent = turn.parent.filter(|parent| known.contains(parent));
            let parent = parent.or_else(|| continued(self, turn));
            let number =
                if numbers.contains(&turn.number) { self.take_number() } else { turn.number };
            let mut names = Vec::new();
            for name in &turn.names {
                match name.selector {
                    Selector::Turn(own) if own == turn.number => {
                        names.push(Name { selector: Selector::Turn(number), ..name.clone() });
                    }
                    Selector::Turn(other) if numbers.insert(other) => names.push(name.clone()),
                    Selector::Turn(_) | Selector::Branch(_) => {}
                }
            }
            names.sort_by(|a, b| a.selector.cmp(&b.selector));
            numbers.insert(number);
            known.insert(turn.id);
            self.turns.push(Turn { parent, number, names, ..turn.clone() });
        }
        for turn in &foreign.turns {
            for name in &turn.names {
                self.import_branch(turn.id, name);
            }
        }
        self.import_head(foreign.head?, now)
    }

    fn import_branch(&mut self, id: StateId, name: &Name) {
        let Selector::Branch(branch) = &name.selector else { return };
        let selector = match self.named(&name.selector).map(|turn| turn.id) {
            Some(ours) if self.descends(ours, id) => return,
            Some(ours) if !self.descends(id, ours) => Selector::Branch(branch.left_at(id)),
            _ => {
                self.move_branch(branch, id, name.created);
                name.selector.clone()
            }
        };
        self.give_name(id, Name { selector, ..name.clone() });
    }

    fn import_head(&mut self, id: StateId, now: Timestamp) -> Option<BranchName> {
        match self.head {
            Some(ours) if self.descends(ours, id) => None,
            Some(ours) if !self.descends(id, ours) => {
                let branch = BranchName::aside("imported", id);
                if self.at(&Line::Branch(branch.clone())).is_none() {
                    self.move_branch(&branch, id, now);
                }
                Some(branch)
            }
            _ => {
                self.move_head(Some(id));
                None
            }
        }
    }

    /// Adds a turn of another replica's tree, under the next number here. Says whether it kept its line.
    pub fn merge(
        &mut self,
        theirs: &Turn,
        unsent: &Unsent,
        draft: &Draft,
        policy: ListingPolicy,
    ) -> bool {
        let Turn { id, created, .. } = *theirs;
        let at = self.at(&unsent.line).map(|turn| turn.id);
        let its_parent = theirs.parent.filter(|&parent| self.get(parent).is_some());
        // It may hold turns that its replica never saw.
        let deeper = draft.parent_in(self, at.or(its_parent)).map(|turn| turn.id);
        let deeper = deeper.filter(|&turn| its_parent.is_none_or(|it| self.descends(turn, it)));
        let parent = deeper.or(its_parent);
        let is_rewritten = theirs.is_rewritten && parent.is_some() && deeper.is_none();
        let number = self.take_number();
        let names = Vec::new();
        self.turns.push(Turn { parent, number, is_rewritten, names, ..theirs.clone() });

        let keeps_line = at.is_none_or(|at| Some(at) == unsent.from || self.descends(id, at));
        if keeps_line {
            self.move_line(&unsent.line, id, created);
        } else {
            if let Some(parent) = parent {
                self.unname(&Selector::Branch(BranchName::aside("diverged", parent)));
            }
            self.move_branch(&BranchName::aside("diverged", id), id, created);
        }
        match keeps_line && theirs.is_picked {
            true => self.pick(id, policy.retention_count),
            false => self.unpick(id),
        }
        keeps_line
    }
}
