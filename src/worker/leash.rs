//! Holds a reply to its grammar, from where that begins.

use crate::domain::{Onset, Result, Token};
use crate::engine::{Grammar, Mask};

pub struct Leash {
    grammar: Grammar,
    onset: Onset,
    /// Until the grammar holds, the end of the reply that may be the start of an opener.
    recent: Option<Vec<u8>>,
}

impl Leash {
    pub fn new(grammar: Grammar, onset: Onset) -> Self {
        let recent = (onset != Onset::Start).then(Vec::new);
        Self { grammar, onset, recent }
    }

    /// Whether the grammar holds by now.
    pub fn is_taut(&self) -> bool {
        self.recent.is_none()
    }

    pub fn allows(&mut self, bytes: &[u8]) -> Result<bool> {
        match self.guided(bytes) {
            Some(guided) => self.grammar.allows(&guided),
            None => Ok(true),
        }
    }

    pub fn allows_end(&mut self) -> Result<bool> {
        Ok(!self.is_taut() || self.grammar.is_complete()?)
    }

    /// It tells only once the leash is taut.
    pub fn mask(&mut self) -> Result<Mask> {
        self.grammar.mask()
    }

    pub fn forced(&self) -> Vec<Token> {
        self.grammar.forced()
    }

    pub fn advance(&mut self, bytes: &[u8]) -> Result<()> {
        if let Some(guided) = self.guided(bytes) {
            self.recent = None;
            return self.grammar.advance(&guided);
        }
        let longest = self.openers().map(<[u8]>::len).max().unwrap_or(0);
        if let Some(recent) = &mut self.recent {
            recent.extend_from_slice(bytes);
            match self.onset {
                Onset::Opening(_) => {
                    *recent = recent.trim_ascii_start().iter().take(longest).copied().collect()
                }
                _ => drop(recent.drain(..recent.len().saturating_sub(longest))),
            }
        }
        Ok(())
    }

    fn openers(&self) -> impl Iterator<Item = &[u8]> {
        let openers = match &self.onset {
            Onset::Start => &[][..],
            Onset::Anywhere(openers) | Onset::Opening(openers) => openers,
        };
        openers.iter().map(String::as_bytes)
    }

    /// What the grammar would have to take if the reply went on with `bytes`.
    fn guided(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let Some(recent) = &self.recent else { return Some(bytes.to_vec()) };
        let text = [recent, bytes].concat();
        let first = text.len() - text.trim_ascii_start().len();
        let last = if matches!(self.onset, Onset::Opening(_)) { first } else { text.len() };
        let start =
            (0..=last).find(|&at| self.openers().any(|opener| text[at..].starts_with(opener)))?;
        Some(text[start..].to_vec())
    }
}
