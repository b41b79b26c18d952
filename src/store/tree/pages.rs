//! A tree's turns, in pages that its copies share. So a copy is cheap, and a change rewrites only
//! the pages that it touches.

use std::sync::Arc;

use super::Turn;
use crate::domain::StateId;
use crate::store::format::Key;

const PAGE_TURNS: usize = if cfg!(any(test, fuzzing)) { 4 } else { 32 };

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Turns(Vec<Page>);

/// Never empty.
#[derive(Clone, Debug)]
pub struct Page {
    pub turns: Arc<Vec<Turn>>,
    /// The file that holds it, until it changes.
    pub key: Option<Key>,
}

impl PartialEq for Page {
    fn eq(&self, other: &Self) -> bool {
        self.turns == other.turns
    }
}

impl Page {
    fn edit(&mut self) -> &mut Vec<Turn> {
        self.key = None;
        Arc::make_mut(&mut self.turns)
    }
}

impl Turns {
    /// Pages that have files, and the turns after them.
    pub fn new(pages: Vec<Page>, latest: Vec<Turn>) -> Self {
        let mut turns = Self(pages);
        let pages = latest.chunks(PAGE_TURNS).map(|turns| Arc::new(turns.to_vec()));
        turns.0.extend(pages.map(|turns| Page { turns, key: None }));
        turns
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Turn> {
        self.0.iter().flat_map(|page| page.turns.iter())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn pages(&self) -> &[Page] {
        &self.0
    }

    pub fn pages_mut(&mut self) -> &mut [Page] {
        &mut self.0
    }

    pub fn push(&mut self, turn: Turn) {
        match self.0.last_mut().filter(|page| page.turns.len() < PAGE_TURNS) {
            Some(page) => page.edit().push(turn),
            None => self.0.push(Page { turns: Arc::new(vec![turn]), key: None }),
        }
    }

    pub fn change(&mut self, id: StateId, change: impl FnOnce(&mut Turn)) {
        for page in self.0.iter_mut().rev() {
            let Some(place) = page.turns.iter().position(|turn| turn.id == id) else { continue };
            let mut turn = page.turns[place].clone();
            change(&mut turn);
            if turn != page.turns[place] {
                page.edit()[place] = turn;
            }
            return;
        }
    }

    pub fn change_all(&mut self, concerns: impl Fn(&Turn) -> bool, change: impl Fn(&mut Turn)) {
        for page in self.0.iter_mut().filter(|page| page.turns.iter().any(&concerns)) {
            page.edit().iter_mut().filter(|turn| concerns(turn)).for_each(&change);
        }
    }

    pub fn remove_all(&mut self, goes: impl Fn(&Turn) -> bool) -> Vec<Turn> {
        let mut removed = Vec::new();
        for page in self.0.iter_mut().filter(|page| page.turns.iter().any(&goes)) {
            removed.extend(page.edit().extract_if(.., |turn| goes(turn)));
        }
        self.0.retain(|page| !page.turns.is_empty());
        removed
    }
}
