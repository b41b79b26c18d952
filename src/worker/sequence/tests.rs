//! A sequence's steps, with a list of tokens for a slot and a hash for a model.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::domain::{Sampling, TokenLogprob};
use crate::protocol::{Decoding, Goal, Origin, Start};
use crate::worker::writer::Writer;

const SPELLINGS: [&str; 6] = ["a", "b", "c", "ab", "ca", "<end>"];
const END: Token = 5;
const PROMPT: [Token; 3] = [0, 1, 2];

/// Every token that the slot holds changes them.
fn logits(slot: &[Token]) -> Vec<f32> {
    let hash = blake3::hash(&Vec::from_iter(slot.iter().map(|&token| token as u8)));
    let bytes = hash.as_bytes().iter().take(SPELLINGS.len());
    let mut logits = Vec::from_iter(bytes.map(|&byte| f32::from(byte) / 64.0));
    logits[END as usize] -= 2.0;
    logits
}

struct Rig {
    sequence: Sequence,
    slot: Vec<Token>,
    told: Vec<Sampled>,
}

/// All that a job leaves.
#[derive(Debug, PartialEq)]
struct Outcome {
    logprobs: Vec<Option<TokenLogprob>>,
    text: String,
    reason: Option<FinishReason>,
    tokens: Vec<Token>,
    slot: Vec<Token>,
}

impl Rig {
    /// A reply that has its first token.
    fn new(settings: &Decoding) -> Self {
        let mut vocabulary = Vocabulary::default();
        for (token, spelling) in (0..).zip(SPELLINGS) {
            let kind = if token == END { TokenKind::EndOfTurn } else { TokenKind::Text };
            vocabulary.push(spelling.as_bytes(), kind);
        }
        let job = Job {
            start: Start { slot: 0, at: 0, from: Origin::Slot },
            tokens: PROMPT.to_vec(),
            checkpoints: Vec::new(),
            goal: Goal::Ingest,
            allowed: 1000,
            capture: false,
        };
        let writer = Writer::new(settings.clone(), Default::default(), Arc::new(vocabulary));
        let task = Task::Generate(Scribe::here(writer));
        let drafter = Drafter::new(PROMPT.len(), Vec::new());
        let sequence = Sequence::new(CallId(0), job, task, Some(drafter), Window::default());
        let mut rig = Self { sequence, slot: Vec::new(), told: Vec::new() };
        rig.pass(PROMPT.len() as u32);
        rig
    }

    fn pass(&mut self, count: u32) {
        self.slot.extend(self.sequence.chunk(count).tokens);
        self.sequence.apply(count, Some(&logits(&self.slot)));
        self.collect();
    }

    /// Beside a reply with a longer draft.
    fn try_out(&mut self, draft: Vec<Token>) {
        let width = draft.len() + 3;
        let mut rows = Vec::new();
        for token in self.sequence.tokens_to_try(&draft, width) {
            self.slot.push(token);
            rows.push(logits(&self.slot));
        }
        self.sequence.apply_trial(&draft, width, Some(&rows[..=draft.len()].concat()));
    }

    fn collect(&mut self) {
        self.told.extend(self.sequence.collect().unwrap());
        if self.sequence.end_trial().is_some() {
            self.slot.truncate(self.sequence.evaluated() as usize);
        }
    }

    fn outcome(self) -> Outcome {
        Outcome {
            logprobs: self.told.into_iter().map(|sampled| sampled.logprob).collect(),
            text: self.sequence.written.0,
            reason: self.sequence.ended,
            tokens: self.sequence.tokens,
            slot: self.slot,
        }
    }
}

fn without_drafts(settings: &Decoding) -> Outcome {
    let mut rig = Rig::new(settings);
    while !rig.sequence.is_done() {
        rig.pass(1);
    }
    rig.outcome()
}

fn sampled(outcome: &Outcome) -> Vec<Token> {
    outcome.logprobs.iter().flatten().map(|logprob| logprob.token).collect()
}

fn greedy() -> Decoding {
    let sampling = Sampling { temperature: 0.0, ..Sampling::default() };
    Decoding {
        max_tokens: 20,
        sampling,
        ignore_eos: true,
        logprobs: Some(2),
        ..Decoding::default()
    }
}

fn settings() -> impl Strategy<Value = Decoding> {
    let stop = prop::collection::vec("[abc]{3,5}", 0..2);
    let choices = (1..40u32, any::<u64>(), 0..2u8, 0..2u8, stop, any::<bool>());
    choices.prop_map(|(max_tokens, seed, temperature, penalty, stop, ignore_eos)| {
        let sampling = Sampling {
            temperature: temperature.into(),
            frequency_penalty: f32::from(penalty) / 4.0,
            ..Sampling::default()
        };
        Decoding { max_tokens, seed, sampling, stop, ignore_eos, ..greedy() }
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(32),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Each draft is right for some tokens, and arbitrary from there on.
    #[test]
    fn no_draft_changes_a_reply_or_its_slot(
        settings in settings(),
        drafts in prop::collection::vec((0..8usize, prop::collection::vec(0..=END, 0..4)), 1..8),
    ) {
        let expected = without_drafts(&settings);
        let reply = sampled(&expected);
        let mut rig = Rig::new(&settings);
        for (right, rest) in drafts.iter().cycle() {
            if rig.sequence.is_done() {
                break;
            }
            let right = reply[rig.told.len()..].iter().take(*right);
            rig.try_out(right.chain(rest).copied().collect());
            rig.collect();
        }
        prop_assert_eq!(rig.outcome(), expected);
    }
}

#[test]
fn an_abort_during_a_trial_keeps_the_tokens_that_were_right() {
    let reply = sampled(&without_drafts(&greedy()));
    let mut rig = Rig::new(&greedy());
    rig.try_out(vec![reply[1], reply[2], (reply[3] + 1) % END, reply[4]]);
    assert_eq!(rig.sequence.want(), Want::Nothing);
    rig.sequence.abort();
    rig.collect();
    assert_eq!(rig.sequence.drafts, DraftCounts { drafted: 4, accepted: 2 });
    assert!(rig.sequence.is_done());
    assert_eq!(rig.sequence.tokens, [&PROMPT, &reply[..4]].concat());
    assert_eq!(rig.slot, [&PROMPT, &reply[..3]].concat());
}

#[test]
fn a_trial_that_gives_nan_is_taken_back_whole_and_is_the_last() {
    let mut rig = Rig::new(&greedy());
    rig.slot.extend([0; 3]);
    rig.sequence.apply_trial(&[0; 2], 3, None);
    rig.collect();
    assert!(rig.sequence.drafter.is_none());
    assert_eq!(rig.sequence.widest_trial(), 1);
    rig.pass(1);
    assert!(rig.sequence.widest_trial() > 1, "others may draft beside it again");
    while !rig.sequence.is_done() {
        rig.pass(1);
    }
    assert_eq!(rig.outcome(), without_drafts(&greedy()));
}

#[test]
fn a_draft_has_room_only_up_to_the_slots_memory_or_a_capture() {
    let mut rig = Rig::new(&greedy());
    rig.sequence.allowed = 10;
    assert_eq!(rig.sequence.widest_trial(), 7);
    rig.sequence.capture_at = Some(5);
    assert_eq!(rig.sequence.widest_trial(), 2);
}
