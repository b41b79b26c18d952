//! Grammars, which llguidance compiles and follows. They match the bytes that a reply shows, so a
//! marker is the same whether it is one token or spelled out.

use std::sync::Arc;

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::domain::{Error, ErrorKind, Result, Token, Vocabulary};

/// The library takes a token with this byte for a special one. No UTF-8 has it.
const SPECIAL: u8 = TokTrie::SPECIAL_TOKEN_MARKER;

/// How far a grammar is asked ahead.
const MOST_FORCED_BYTES: usize = 64;

/// Compiles grammars for one vocabulary.
pub struct Grammars(ParserFactory);

impl Grammars {
    pub fn new(vocabulary: &Vocabulary) -> Result<Self> {
        let word = |token| {
            let bytes = vocabulary.visible(token);
            if bytes.contains(&SPECIAL) { Vec::new() } else { bytes.to_vec() }
        };
        let mut words = Vec::from_iter((0..vocabulary.size() as Token).map(word));
        // A model may have several ends of turn, so the library gets one of its own, and never sees theirs.
        let end = words.len() as Token;
        words.push([&[SPECIAL][..], b"<end>"].concat());
        let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(refusal)?;
        // Nobody else waits for a reply's grammar, so it may cost more than the library's defaults allow.
        *factory.quiet().limits_mut() = ParserLimits {
            max_items_in_row: 20_000,
            step_max_items: 1_000_000,
            initial_lexer_fuel: 10_000_000,
            step_lexer_fuel: 5_000_000,
            max_lexer_states: 50_000,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(Self(factory))
    }

    pub fn compile(&self, lark: String) -> Result<Grammar> {
        let parser = self.0.create_parser(TopLevelGrammar::from_lark(lark)).map_err(refusal)?;
        let matcher = Matcher::new(Ok(parser));
        let mut grammar = Grammar { matcher, tokens: self.0.tok_env().clone(), forced: Vec::new() };
        // A grammar that cannot even begin is refused before its reply does.
        grammar.mask()?;
        Ok(grammar)
    }
}

/// Follows one reply.
pub struct Grammar {
    matcher: Matcher,
    tokens: TokEnv,
    forced: Vec<u8>,
}

/// The tokens with text that may come next.
pub struct Mask(SimpleVob);

impl Mask {
    pub fn allows(&self, token: Token) -> bool {
        self.0.is_allowed(token)
    }
}

impl Grammar {
    pub fn allows(&mut self, bytes: &[u8]) -> Result<bool> {
        let Some(tokens) = self.spell(bytes) else { return Ok(false) };
        Ok(self.matcher.validate_tokens(&tokens).map_err(refusal)? == tokens.len())
    }

    pub fn advance(&mut self, bytes: &[u8]) -> Result<()> {
        let tokens = self.spell(bytes).ok_or_else(Error::internal)?;
        if !tokens.is_empty() {
            self.matcher.consume_tokens(&tokens).map_err(refusal)?;
            let rest = self.forced.strip_prefix(bytes).unwrap_or_default().to_vec();
            // Looking ahead spends a little of the matcher's limits, so it is done drafts or not.
            self.forced = if rest.is_empty() { self.look_ahead()? } else { rest };
        }
        Ok(())
    }

    /// One way to spell the bytes that seem to be forced next.
    pub fn forced(&self) -> Vec<Token> {
        self.spell(&self.forced).unwrap_or_default()
    }

    /// The next bytes, for as long as only one printable character fits. The library's own way takes
    /// the whole run into the parser, which fails a reply that would end long before the run does.
    fn look_ahead(&mut self) -> Result<Vec<u8>> {
        let trie = self.tokens.tok_trie();
        let mut forced = Vec::new();
        while forced.len() < MOST_FORCED_BYTES {
            let mut tokens = trie.greedy_tokenize(&forced);
            let mut only = None;
            for byte in b' '..=b'~' {
                let Some(token) = trie.token_id(&[byte]) else { continue };
                tokens.push(token);
                let fits = self.matcher.validate_tokens(&tokens).map_err(refusal)? == tokens.len();
                tokens.pop();
                if fits && only.replace(byte).is_some() {
                    return Ok(forced);
                }
            }
            let Some(byte) = only else { break };
            forced.push(byte);
        }
        Ok(forced)
    }

    pub fn is_complete(&mut self) -> Result<bool> {
        self.matcher.is_accepting().map_err(refusal)
    }

    pub fn mask(&mut self) -> Result<Mask> {
        self.matcher.compute_mask_or_eos().map(Mask).map_err(refusal)
    }

    fn spell(&self, bytes: &[u8]) -> Option<Vec<Token>> {
        let trie = self.tokens.tok_trie();
        let tokens = trie.greedy_tokenize(bytes);
        let spelled: usize = tokens.iter().map(|&token| trie.token(token).len()).sum();
        (spelled == bytes.len() && !bytes.contains(&SPECIAL)).then_some(tokens)
    }
}

/// The library's advice and its later lines are about the grammar, which the caller has not written.
fn refusal(error: anyhow::Error) -> Error {
    let message = error.to_string();
    let first = message.lines().next().unwrap_or_default();
    let cause = first.rsplit_once("JSON schema: ").map_or(first, |(_, cause)| cause);
    let cause =
        cause.split_once("; consider making your grammar").map_or(cause, |(cause, _)| cause);
    ErrorKind::InvalidRequest.because(format!("the JSON schema cannot be enforced: {cause:.300}"))
}
