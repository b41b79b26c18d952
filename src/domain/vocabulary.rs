//! What each token spells.

use serde::{Deserialize, Serialize};

use super::{ErrorKind, Result, is_picture_token};

pub type Token = u32;

/// A picture token spells a byte that no text has, and then one of its own. So the keys of prompts
/// differ where their pictures do.
static PICTURE_SPELLINGS: [[u8; 2]; 256] = {
    let mut spellings = [[0xff; 2]; 256];
    let mut byte = 0;
    while byte < 256 {
        spellings[byte][1] = byte as u8;
        byte += 1;
    }
    spellings
};

/// The spellings of the tokens that ask a model to fill in the middle of a text.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Infill {
    pub prefix: String,
    pub suffix: String,
    pub middle: String,
}

impl Infill {
    pub fn prompt(&self, before: &str, after: &str) -> String {
        [&self.prefix, before, &self.suffix, after, &self.middle].concat()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TokenKind {
    Text,
    /// Template structure, which replies leave out.
    Control,
    EndOfTurn,
    /// Template structure that a reply shows, because its parser reads it.
    Marker,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Vocabulary {
    #[serde(with = "serde_bytes")]
    spellings: Vec<u8>,
    ends: Vec<u32>,
    kinds: Vec<TokenKind>,
}

impl Vocabulary {
    pub fn push(&mut self, spelling: &[u8], kind: TokenKind) {
        self.spellings.extend_from_slice(spelling);
        self.ends.push(self.spellings.len() as u32);
        self.kinds.push(kind);
    }

    pub fn size(&self) -> usize {
        self.ends.len()
    }

    pub fn longest_spelling(&self) -> usize {
        (0..self.size() as Token).map(|token| self.spelling(token).len()).max().unwrap_or(0)
    }

    /// Refuses ids that the other methods, and the engine, would fail on.
    pub fn check(&self, tokens: &[Token]) -> Result<()> {
        match tokens.iter().position(|&token| token as usize >= self.size()) {
            None => Ok(()),
            Some(at) => Err(ErrorKind::InvalidRequest.because(format!(
                "token id {} at index {at} is out of range; this model's ids are 0 to {}",
                tokens[at],
                self.size() - 1
            ))),
        }
    }

    pub fn kind(&self, token: Token) -> TokenKind {
        if is_picture_token(token) { TokenKind::Control } else { self.kinds[token as usize] }
    }

    /// The token's bytes in a prompt. They need not be whole characters.
    pub fn spelling(&self, token: Token) -> &[u8] {
        if is_picture_token(token) {
            return &PICTURE_SPELLINGS[token as usize % PICTURE_SPELLINGS.len()];
        }
        let index = token as usize;
        let start = index.checked_sub(1).map_or(0, |previous| self.ends[previous]);
        &self.spellings[start as usize..self.ends[index] as usize]
    }

    /// The token's bytes in a reply.
    pub fn visible(&self, token: Token) -> &[u8] {
        match self.kind(token) {
            TokenKind::Text | TokenKind::Marker => self.spelling(token),
            TokenKind::Control | TokenKind::EndOfTurn => &[],
        }
    }

    pub fn spell(&self, tokens: &[Token]) -> Vec<u8> {
        Vec::from_iter(tokens.iter().map(|&token| self.spelling(token))).concat()
    }

    /// Tokens for a fragment of one token, longest first. A tokenizer cannot do this: it would add
    /// a leading space, and it refuses half a character.
    pub fn tokens_spelling(&self, mut fragment: &[u8]) -> Option<Vec<Token>> {
        let mut tokens = Vec::new();
        while !fragment.is_empty() {
            let fits = |&token: &Token| {
                !self.visible(token).is_empty() && fragment.starts_with(self.visible(token))
            };
            let token = (0..self.size() as Token)
                .filter(fits)
                .max_by_key(|&token| self.visible(token).len())?;
            fragment = &fragment[self.visible(token).len()..];
            tokens.push(token);
        }
        Some(tokens)
    }

    /// The text that a client receives for these sampled tokens.
    pub fn reply_text(&self, tokens: &[Token]) -> String {
        let bytes: Vec<u8> =
            tokens.iter().flat_map(|&token| self.visible(token)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
