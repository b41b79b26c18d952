//! Measures how a model's results depend on what else is in a pass. The same few tokens run singly,
//! in one chunk, beside a neighbour in two different places, and among wrong drafts.

use std::iter::zip;

use crate::domain::Token;
use crate::engine::{Chunk, Context};
use crate::protocol::Batching;

/// The context in which it is measured has this many slots, whatever the launch has. The engine
/// writes some models' states past their place, and with fewer it would abort instead.
pub const SLOTS: u32 = 4;
pub const TOKENS: u32 = 8;

/// The tokens of each pass. Beside each other, the two share chunks, single tokens, and one of each.
const CUTS: &[u32] = &[4, 1, 3];
const NEIGHBOURS_CUTS: &[u32] = &[4, 1, 1];

/// Logits that move by more than this share of their spread have not just been rounded otherwise.
const ROUNDING: f64 = 0.25;

/// Some tokens in an empty slot, and how many of them go into each pass.
#[derive(Clone, Copy)]
struct Run<'a> {
    slot: u32,
    tokens: &'a [Token],
    cuts: &'a [u32],
}

pub fn measure(context: &mut Context, vocabulary_size: u32) -> anyhow::Result<Batching> {
    // The ends of a vocabulary hold special and untrained tokens.
    let spread = (1..=2 * TOKENS).map(|step| step * (vocabulary_size / (4 * TOKENS + 1)));
    let all_tokens = Vec::from_iter(spread);
    let (tokens, others) = all_tokens.split_at(TOKENS as usize);
    let own = |slot, cuts| Run { slot, tokens, cuts };
    let neighbour = |slot| Run { slot, tokens: others, cuts: NEIGHBOURS_CUTS };

    let singly = logits(context, &[own(0, &[1; TOKENS as usize])])?;
    let in_one_chunk = logits(context, &[own(0, &[TOKENS])])?;
    let beside = logits(context, &[own(0, CUTS), neighbour(1)])?;
    context.clear();
    let alone = logits(context, &[own(0, CUTS)])?;
    // The first slot keeps its state, and is idle.
    let elsewhere = logits(context, &[own(1, CUTS), neighbour(2)])?;

    let cuts_matter = !same_bits(&singly, &in_one_chunk) || !same_bits(&singly, &alone);
    let measured = cuts_matter.then(|| "layers that sum a chunk otherwise than its tokens".into());
    let variance = context.declined().or(measured);
    // Passes of one shape round alike in any kernel. Without variance, those of every shape do.
    let runs_alone = !same_bits(&beside, &elsewhere)
        || match variance {
            None => !same_bits(&beside, &alone),
            Some(_) => distance(&beside, &alone) > ROUNDING,
        };
    let takes_drafts = variance.is_none()
        && context.can_take_back()
        && among_drafts(context, tokens, others).is_ok_and(|drafted| same_bits(&drafted, &singly));
    Ok(Batching { variance, runs_alone, takes_drafts })
}

/// The logits of the last of `tokens`, whose second half is tried out in pairs, before wrong ones.
fn among_drafts(
    context: &mut Context,
    tokens: &[Token],
    wrong: &[Token],
) -> anyhow::Result<Vec<f32>> {
    logits(context, &[Run { slot: 0, tokens, cuts: &[TOKENS / 2] }])?;
    let mut last = Vec::new();
    for position in (TOKENS / 2..TOKENS).step_by(2) {
        let tried = [&tokens[position as usize..][..2], &wrong[..2]].concat();
        let rows = context.try_out(&[Chunk { slot: 0, position, tokens: &tried }])?[0];
        let width = rows.len() / tried.len();
        last = rows[width..][..width].to_vec();
        context.keep(0, position + 2)?;
    }
    Ok(last)
}

/// Those of the first run's last token.
fn logits(context: &mut Context, runs: &[Run<'_>]) -> anyhow::Result<Vec<f32>> {
    runs.iter().try_for_each(|run| context.truncate(run.slot, 0))?;
    let mut last = Vec::new();
    for pass in 0..runs[0].cuts.len() {
        let chunks = Vec::from_iter(runs.iter().map(|run| {
            let position: u32 = run.cuts[..pass].iter().sum();
            let tokens = &run.tokens[position as usize..][..run.cuts[pass] as usize];
            Chunk { slot: run.slot, position, tokens }
        }));
        last = context.evaluate(&chunks, false)?[0].to_vec();
    }
    Ok(last)
}

fn same_bits(one: &[f32], other: &[f32]) -> bool {
    zip(one, other).all(|(one, other)| one.to_bits() == other.to_bits())
}

/// The root of the mean squared difference, as a share of the standard deviation of `reference`.
fn distance(logits: &[f32], reference: &[f32]) -> f64 {
    let pairs = zip(logits, reference).filter(|(_, reference)| reference.is_finite());
    let pairs =
        Vec::from_iter(pairs.map(|(&logit, &reference)| (f64::from(logit), f64::from(reference))));
    let mean = pairs.iter().map(|(_, reference)| reference).sum::<f64>() / pairs.len() as f64;
    let spread: f64 = pairs.iter().map(|(_, reference)| (reference - mean).powi(2)).sum();
    let moved: f64 = pairs.iter().map(|(logit, reference)| (logit - reference).powi(2)).sum();
    (moved / spread).sqrt()
}
