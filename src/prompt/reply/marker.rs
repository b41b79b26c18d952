//! Finds markers in text that arrives a character at a time.

use std::mem;

/// Looks for a marker anywhere, and takes with it the gap that a template puts before it.
#[derive(Clone)]
pub struct Seeker {
    gap: String,
    /// Each marker, with the gap and without.
    forms: Vec<String>,
    held: String,
}

impl Seeker {
    pub fn new(gap: &str, marker: &str) -> Self {
        Self { gap: gap.to_owned(), forms: Vec::new(), held: String::new() }.or(marker)
    }

    pub fn or(mut self, marker: &str) -> Self {
        self.forms.extend([format!("{}{marker}", self.gap), marker.to_owned()]);
        self
    }

    /// Gives `release` the text that can no longer be part of the marker, and returns the marker
    /// as it was written once it is whole.
    pub fn push(&mut self, c: char, release: impl FnOnce(&str)) -> Option<String> {
        self.held.push(c);
        let forms = &self.forms;
        let may_begin = |at: &usize| forms.iter().any(|form| form.starts_with(&self.held[*at..]));
        let start =
            self.held.char_indices().map(|(at, _)| at).find(may_begin).unwrap_or(self.held.len());
        if start > 0 {
            release(&self.held[..start]);
            self.held.drain(..start);
        }
        forms.contains(&self.held).then(|| mem::take(&mut self.held))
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
    rest: String,
    begun: bool,
}

impl Expect {
    pub fn new(marker: &str) -> Self {
        Self { rest: marker.to_owned(), begun: false }
    }

    pub fn push(&mut self, c: char) -> Step {
        match self.rest.strip_prefix(c) {
            Some(rest) => {
                *self = Self { rest: rest.to_owned(), begun: true };
                if self.rest.is_empty() { Step::Done } else { Step::More }
            }
            None if c.is_whitespace() && !self.begun => Step::More,
            None => Step::Misfit,
        }
    }
}
