//! Finds markers in text that arrives a character at a time.

use std::mem;

/// Looks for a marker anywhere, and takes with it the gap that a template puts before it.
#[derive(Clone)]
pub struct Seeker {
    /// The gap, then the marker.
    padded: String,
    gap_length: usize,
    held: String,
}

impl Seeker {
    pub fn new(gap: &str, marker: &str) -> Self {
        Self { padded: format!("{gap}{marker}"), gap_length: gap.len(), held: String::new() }
    }

    /// Gives `release` the text that can no longer be part of the marker, and returns the marker
    /// as it was written once it is whole.
    pub fn push(&mut self, c: char, release: impl FnOnce(&str)) -> Option<String> {
        self.held.push(c);
        let forms = [&self.padded[..], &self.padded[self.gap_length..]];
        let may_begin = |at: &usize| forms.iter().any(|form| form.starts_with(&self.held[*at..]));
        let start =
            self.held.char_indices().map(|(at, _)| at).find(may_begin).unwrap_or(self.held.len());
        if start > 0 {
            release(&self.held[..start]);
            self.held.drain(..start);
        }
        forms.contains(&self.held.as_str()).then(|| mem::take(&mut self.held))
    }

    /// The start of a marker that never came.
    pub fn held(&self) -> &str {
        &self.held
    }
}

/// What a character meant to the reader that was offered it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// Taken, and more must follow.
    More,
    /// Taken, and it was the last.
    Done,
    /// Not taken: the text is something else.
    Misfit,
}

/// Expects one marker next, after any whitespace.
#[derive(Clone)]
pub struct Expect {
    rest: &'static str,
    begun: bool,
}

impl Expect {
    pub fn new(marker: &'static str) -> Self {
        Self { rest: marker, begun: false }
    }

    pub fn push(&mut self, c: char) -> Step {
        match self.rest.strip_prefix(c) {
            Some(rest) => {
                *self = Self { rest, begun: true };
                if rest.is_empty() { Step::Done } else { Step::More }
            }
            None if c.is_whitespace() && !self.begun => Step::More,
            None => Step::Misfit,
        }
    }
}
