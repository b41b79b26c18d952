//! Guesses how one reply goes on, from its prompt, itself, and texts that it may resemble. Pure.
//!
//! Each place in those texts that follows the same tokens as the reply's end proposes its token. A
//! softmax over their evidence, with one more class for "none of them", gives each a chance. Its
//! weights go on learning from every token of the reply, drafted or not, and end with the reply.

use std::collections::VecDeque;
use std::iter::zip;
use std::mem;
use std::ops::Range;

use super::corpus::Corpus;
use crate::domain::Token;

/// Follows each guessed text. No vocabulary has it.
const END: Token = Token::MAX;
/// A longer match says no more.
const LONGEST_MATCH: usize = 64;
/// A match of this length starts a copy.
const SHORTEST_COPY: usize = 3;
const LONGEST_COPY: usize = 256;
/// After an edit, a copy is likely to go on within this many tokens.
const REACH: usize = 32;
/// An edit of up to this many tokens may have replaced as many.
const LONGEST_SWAP: usize = 2;
/// A token whose chance is lower is not worth its place in any pass.
const LEAST_CHANCE: f32 = 0.02;

/// What speaks for a token.
#[derive(Clone, Copy)]
enum Clue {
    /// That it is proposed at all.
    Proposed,
    /// The logarithm of how many tokens before its place match.
    Matched,
    Unmatched,
    /// The logarithm of how many places propose it.
    Votes,
    /// The logarithm of how far back its place is.
    Distance,
    /// The logarithm of the latest copy's length, if its place is within reach of that.
    NearCopy,
    /// The same, if it is just where that copy would be by now.
    InStep,
    Forced,
    /// The last token that a grammar forces, which the model may join with what follows.
    ForcedLast,
}

/// Each clue's first weight, and how fast it learns. The weights were fitted on a coding agent's
/// sessions and on edits.
const CLUES: [(Clue, f32, f32); 9] = [
    (Clue::Proposed, -1.7, 0.15),
    (Clue::Matched, 1.5, 0.002),
    (Clue::Unmatched, -0.6, 0.004),
    (Clue::Votes, 1.0, 0.004),
    (Clue::Distance, -0.075, 0.0),
    (Clue::NearCopy, 0.1, 0.004),
    (Clue::InStep, 0.1, 0.004),
    (Clue::Forced, 3.5, 0.3),
    (Clue::ForcedLast, 0.5, 0.3),
];

/// A number for each clue.
type Evidence = [f32; CLUES.len()];

/// Tokens that may come next.
#[derive(Debug, Default)]
pub struct Draft {
    pub tokens: Vec<Token>,
    /// For each, the chance that it and all before it are right.
    pub chances: Vec<f32>,
}

pub struct Drafter {
    /// Until they are indexed, which waits for the first draft and so never delays the first token.
    guesses: Vec<Vec<Token>>,
    prompt_length: usize,
    /// How many tokens of the prompt and the reply have been read.
    read: usize,
    corpus: Corpus,
    weights: Evidence,
    cursor: Cursor,
}

/// Where the reply stands.
#[derive(Clone, Default)]
struct Cursor {
    /// Its last tokens.
    context: Vec<Token>,
    /// The place after the last token that it copied.
    source: usize,
    /// The length of that copy, edits and all.
    copied: usize,
    /// The tokens that it has written since.
    strayed: usize,
    forced: VecDeque<Token>,
}

#[derive(Clone, Copy)]
struct Proposal {
    token: Token,
    /// The place that speaks most for it, and how many tokens before that match.
    precedent: Option<(usize, usize)>,
    evidence: Evidence,
    chance: f32,
}

impl Drafter {
    /// `guesses` are texts that the reply may resemble. The later ones count a little more.
    pub fn new(prompt_length: usize, guesses: Vec<Vec<Token>>) -> Self {
        let mut weights = Evidence::default();
        for (clue, weight, _) in CLUES {
            weights[clue as usize] = weight;
        }
        let corpus = Corpus::default();
        Self { guesses, prompt_length, read: 0, corpus, weights, cursor: Cursor::default() }
    }

    /// Up to `most` tokens to follow `tokens`, which are the prompt and the reply so far, and only
    /// grow from call to call. `forced` spell what the reply's grammar demands next. The draft stops
    /// before a token that `ends` the reply, since that needs no logits.
    pub fn draft(
        &mut self,
        tokens: &[Token],
        forced: &[Token],
        most: usize,
        ends: impl Fn(Token) -> bool,
    ) -> Draft {
        if self.read == 0 {
            self.read_prompt(&tokens[..self.prompt_length]);
        }
        for &token in &tokens[mem::replace(&mut self.read, tokens.len())..] {
            self.learn(token);
        }
        self.cursor.forced = forced.iter().copied().collect();

        let mut draft = Draft::default();
        let mut cursor = self.cursor.clone();
        let mut chance = 1.0;
        while draft.tokens.len() < most {
            let proposals = self.proposals(&cursor);
            let best = proposals.iter().max_by(|one, other| one.chance.total_cmp(&other.chance));
            let Some(best) = best else { break };
            chance *= best.chance;
            if chance < LEAST_CHANCE || best.token == END || ends(best.token) {
                break;
            }
            draft.tokens.push(best.token);
            draft.chances.push(chance);
            cursor.advance(best.token, best.precedent);
        }
        draft
    }

    fn read_prompt(&mut self, prompt: &[Token]) {
        for guess in mem::take(&mut self.guesses) {
            self.corpus.extend(&guess);
            self.corpus.extend(&[END]);
        }
        self.corpus.extend(prompt);
        self.cursor.context = prompt[prompt.len().saturating_sub(LONGEST_MATCH)..].to_vec();
        self.read = prompt.len();
    }

    /// Takes one step down the gradient of the surprise at `token`.
    fn learn(&mut self, token: Token) {
        let mut precedent = None;
        for proposal in self.proposals(&self.cursor) {
            let is_right = proposal.token == token;
            let error = f32::from(is_right) - proposal.chance;
            for (clue, _, rate) in CLUES {
                self.weights[clue as usize] += rate * error * proposal.evidence[clue as usize];
            }
            if is_right {
                precedent = proposal.precedent;
            }
        }
        self.cursor.advance(token, precedent);
        self.corpus.extend(&[token]);
    }

    /// One for each token that anything speaks for.
    fn proposals(&self, cursor: &Cursor) -> Vec<Proposal> {
        let mut places = Vec::from_iter(self.corpus.places_after(&cursor.context));
        places.extend(cursor.reach().filter(|&place| place < self.corpus.text().len()));
        places.sort_unstable();
        places.dedup();
        let mut by_place = Vec::from_iter(places.iter().filter_map(|&at| self.propose(at, cursor)));
        by_place.sort_by_key(|proposal| proposal.token);

        let mut proposals = Vec::new();
        for alike in by_place.chunk_by(|one, other| one.token == other.token) {
            let best =
                alike.iter().max_by(|one, other| self.score(one).total_cmp(&self.score(other)));
            let mut proposal = *best.expect("a chunk is not empty");
            proposal.evidence[Clue::Votes as usize] = (alike.len() as f32).ln();
            proposals.push(proposal);
        }
        if let Some(&forced) = cursor.forced.front() {
            let known = proposals.iter().position(|proposal| proposal.token == forced);
            let mut proposal = known.map_or(Proposal::of(forced), |at| proposals.swap_remove(at));
            let clue = if cursor.forced.len() == 1 { Clue::ForcedLast } else { Clue::Forced };
            proposal.evidence[clue as usize] = 1.0;
            proposals.push(proposal);
        }

        // The odds of "none of them" are 1.
        let odds = Vec::from_iter(proposals.iter().map(|proposal| self.score(proposal).exp()));
        let total = 1.0 + odds.iter().sum::<f32>();
        for (proposal, odds) in zip(&mut proposals, odds) {
            proposal.chance = odds / total;
        }
        proposals
    }

    fn propose(&self, place: usize, cursor: &Cursor) -> Option<Proposal> {
        let matched = self.corpus.matched(place, &cursor.context);
        let is_in_step = cursor.is_in_step(place);
        if matched == 0 && !is_in_step {
            return None;
        }
        let text = self.corpus.text();
        let copy = (cursor.copied as f32).ln_1p();
        let mut proposal =
            Proposal { precedent: Some((place, matched)), ..Proposal::of(text[place]) };
        for (clue, strength) in [
            (Clue::Matched, (matched as f32).ln_1p()),
            (Clue::Unmatched, f32::from(matched == 0)),
            (Clue::Distance, ((text.len() - place) as f32).ln()),
            (Clue::NearCopy, f32::from(cursor.reach().contains(&place)) * copy),
            (Clue::InStep, f32::from(is_in_step) * copy),
        ] {
            proposal.evidence[clue as usize] = strength;
        }
        Some(proposal)
    }

    fn score(&self, proposal: &Proposal) -> f32 {
        zip(proposal.evidence, self.weights).map(|(strength, weight)| strength * weight).sum()
    }
}

impl Proposal {
    fn of(token: Token) -> Self {
        let mut evidence = Evidence::default();
        evidence[Clue::Proposed as usize] = 1.0;
        Self { token, precedent: None, evidence, chance: 0.0 }
    }
}

impl Cursor {
    /// Where the latest copy may go on.
    fn reach(&self) -> Range<usize> {
        if self.copied == 0 { 0..0 } else { self.source..self.source + REACH }
    }

    fn is_in_step(&self, place: usize) -> bool {
        self.copied > 0 && self.strayed <= LONGEST_SWAP && place == self.source + self.strayed
    }

    fn advance(&mut self, token: Token, precedent: Option<(usize, usize)>) {
        match precedent {
            Some((place, _)) if self.reach().contains(&place) => self.copy(place, self.copied + 1),
            Some((place, matched)) if matched >= SHORTEST_COPY => self.copy(place, matched),
            _ => self.strayed += 1,
        }
        if self.forced.pop_front() != Some(token) {
            self.forced.clear();
        }
        if self.context.len() == LONGEST_MATCH {
            self.context.remove(0);
        }
        self.context.push(token);
    }

    fn copy(&mut self, place: usize, copied: usize) {
        self.source = place + 1;
        self.copied = copied.min(LONGEST_COPY);
        self.strayed = 0;
    }
}
