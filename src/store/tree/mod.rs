//! A conversation as a tree of turns. Pure: there is one function for each change, and the store
//! only loads the tree and writes it.
//!
//! ```text
//! 1 -- 2 -- 3 -- 6   <- head
//!       \
//!        4 -- 5      <- branch "other"
//! ```
//!
//! A turn stays until it is deleted. A line moves only by a call that addresses it, or when its
//! turn goes. After an error a tree is to be thrown away.

mod adding;
mod deleting;
mod draft;
mod listing;
mod merging;
mod pages;
mod saving;
mod turn;

pub use adding::{ListingPolicy, TurnEnd};
pub use deleting::Deletion;
pub use draft::Draft;
pub use listing::Found;
pub use merging::{Foreign, Unsent};
pub use pages::{Page, Turns};
pub use saving::{Advance, Displaced, SaveAs};
pub use turn::{Content, Extent, Name, Save, Turn};

use crate::domain::{BranchName, Line, Result, Selector, StateId, Timestamp};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tree {
    /// In order of arrival, so a parent comes before its children.
    pub turns: Turns,
    pub head: Option<StateId>,
    /// The latest turns that policy picked, oldest first.
    pub automatic: Vec<StateId>,
    pub last_picked: Option<Timestamp>,
    /// The highest number that a turn has had.
    pub last_number: u32,
    /// A plain restore put the head where it is, so the next turn may send only what is new.
    pub is_restored: bool,
    /// A turn after the head that was answered but could not be recorded.
    pub unrecorded: Option<StateId>,
}

impl Tree {
    pub fn get(&self, id: StateId) -> Option<&Turn> {
        self.turns.iter().rfind(|turn| turn.id == id)
    }

    pub fn at(&self, line: &Line) -> Option<&Turn> {
        match line {
            Line::Head => self.get(self.head?),
            Line::Branch(name) => self.named(&Selector::Branch(name.clone())),
        }
    }

    /// What a turn on this line follows: a new branch starts at the head.
    pub fn tip(&self, line: &Line) -> Option<&Turn> {
        self.at(line).or_else(|| self.at(&Line::Head))
    }

    /// The turn with this number or branch.
    pub fn named(&self, selector: &Selector) -> Option<&Turn> {
        self.turns.iter().rfind(|turn| turn.answers_to(selector))
    }

    /// A turn, its parent, and so on up to a root.
    pub fn ancestry(&self, id: StateId) -> impl Iterator<Item = &Turn> {
        let mut wanted = Some(id);
        self.turns.iter().rev().filter(move |turn| {
            let is_next = wanted == Some(turn.id);
            if is_next {
                wanted = turn.parent;
            }
            is_next
        })
    }

    /// Whether `later` is `earlier`, or comes after it.
    pub fn descends(&self, later: StateId, earlier: StateId) -> bool {
        self.ancestry(later).any(|turn| turn.id == earlier)
    }

    pub fn has_line(&self, turn: &Turn) -> bool {
        self.head == Some(turn.id) || turn.branches().next().is_some()
    }

    /// Whether it holds anything that a caller named, which keeps it from ending when idle.
    pub fn has_names(&self) -> bool {
        self.turns.iter().any(|turn| !turn.names.is_empty())
    }

    /// Fails unless `line` is at the `expected` turn, if any.
    pub fn guard(&self, line: &Line, expected: Option<StateId>) -> Result<()> {
        line.guard(expected, self.tip(line).map(|turn| turn.id))
    }

    fn move_head(&mut self, to: Option<StateId>) {
        self.head = to;
        self.is_restored = false;
        self.unrecorded = None;
    }

    /// A conversation that has turns has a head, so a branch's first turn may become that too.
    fn move_line(&mut self, line: &Line, to: StateId, now: Timestamp) {
        if let Line::Branch(name) = line {
            self.move_branch(name, to, now);
        }
        if *line == Line::Head || self.head.is_none() {
            self.move_head(Some(to));
        }
    }

    /// A save that the branch leaves keeps a name of its own.
    fn move_branch(&mut self, branch: &BranchName, to: StateId, now: Timestamp) {
        let selector = Selector::Branch(branch.clone());
        if let Some((left, name)) = self.unname(&selector).filter(|(_, name)| name.save.is_some()) {
            let selector = Selector::Branch(branch.left_at(left));
            self.give_name(left, Name { selector, ..name });
        }
        self.give_name(to, Name { selector, created: now, save: None });
    }

    /// Takes the name from whichever turn had it.
    fn give_name(&mut self, id: StateId, name: Name) {
        self.unname(&name.selector);
        self.turns.change(id, |turn| {
            let place = turn.names.partition_point(|other| other.selector < name.selector);
            turn.names.insert(place, name);
        });
    }

    /// Removes a name, and gives it with its turn.
    fn unname(&mut self, selector: &Selector) -> Option<(StateId, Name)> {
        let turn = self.named(selector)?;
        let removed = (turn.id, turn.name(selector)?.clone());
        self.turns.change(removed.0, |turn| turn.names.retain(|name| name.selector != *selector));
        Some(removed)
    }

    /// A number that no turn has had, or once those have run out, that none has.
    pub fn take_number(&mut self) -> u32 {
        if let Some(next) = self.last_number.checked_add(1) {
            self.last_number = next;
            return next;
        }
        let taken: std::collections::HashSet<u32> =
            self.turns.iter().flat_map(Turn::numbers).collect();
        (1..).find(|number| !taken.contains(number)).expect("there are fewer turns than numbers")
    }

    /// Takes a number from the turn that has it, which then is no snapshot under any number.
    fn free_number(&mut self, number: u32) -> Option<Displaced> {
        self.last_number = self.last_number.max(number);
        let selector = Selector::Turn(number);
        let id = self.named(&selector)?.id;
        self.unname(&selector);
        let spare = self.get(id)?.numbers().find(|&other| other != number);
        let number = spare.unwrap_or_else(|| self.take_number());
        self.turns.change(id, |turn| turn.number = number);
        self.unpick(id);
        Some(Displaced { turn: id, number })
    }

    /// Lists a turn as the latest of the `count` automatic snapshots.
    fn pick(&mut self, id: StateId, count: usize) {
        self.turns.change(id, |turn| turn.is_picked = true);
        self.automatic.retain(|&other| other != id);
        self.automatic.push(id);
        self.automatic.drain(..self.automatic.len().saturating_sub(count));
    }

    fn unpick(&mut self, id: StateId) {
        self.turns.change(id, |turn| turn.is_picked = false);
        self.automatic.retain(|&other| other != id);
    }
}
