//! Which checkpoints a model that cannot rewind takes and keeps. Pure.
//!
//! A prompt that parts from a state goes back to the checkpoint before that place. What it loses so
//! is at most a fifth of what still matches, and no more than what follows anyway. Within two `STEP`s
//! of the start, or one of the end, it may lose a `STEP`.
//! So checkpoints lie close at both ends of a state, and thin out as its end moves away. A model
//! whose checkpoints are dear has a wider step of its own.

use crate::domain::{Checkpoint, Token, TokenKind, Vocabulary, Written};

const STEP: u32 = 256;
/// Where a whole step would be more than a fifth.
const HALF_STEPS: [u32; 2] = [640, 896];
/// A checkpoint this near another saves less than it costs.
const LEAST_GAP: u32 = 8;
/// A prompt that parts further than this from a checkpoint lacks one, and takes it.
pub const FAR: u32 = 48;

/// How far the checkpoint at `next` may be from the one before it, in a state of `end` tokens.
fn widest_gap(next: u32, end: u32) -> u32 {
    let of_match = if next <= 2 * STEP { STEP } else { (next / 5).max(STEP / 2) };
    of_match.min((end - next).max(STEP))
}

/// Those of the ascending `positions` that a state of `end` tokens needs, and the `fixed` ones.
pub fn thin(positions: &[u32], fixed: &[u32], end: u32, most: usize) -> Vec<u32> {
    let keep = |slack: u32| {
        let mut kept = Vec::new();
        for (&at, &next) in positions.iter().zip(positions.iter().skip(1).chain([&end])) {
            let allowed = widest_gap(next, end).saturating_mul(slack);
            if fixed.contains(&at) || next - kept.last().unwrap_or(&0) > allowed {
                kept.push(at);
            }
        }
        kept
    };
    let fits = |kept: &Vec<u32>| kept.len() <= most || kept.iter().all(|at| fixed.contains(at));
    (0..u32::BITS)
        .map(|doublings| keep(1 << doublings))
        .find(fits)
        .expect("the widest gap spans any state")
}

/// Where a prompt of `length` tokens that resumes at `from` takes checkpoints, the `wanted` ones first.
pub fn plan(from: u32, length: u32, wanted: &[u32], most: usize, step: u32) -> Vec<u32> {
    let mut fixed = [&[from], wanted].concat();
    fixed.retain(|at| (from..length).contains(at));
    fixed.sort_unstable();
    fixed.dedup_by(|later, earlier| *later < *earlier + LEAST_GAP);
    fixed.truncate(most + 1);
    let steps = ((from + 1).next_multiple_of(step)..length).step_by(step as usize);
    let half_steps = HALF_STEPS.into_iter().filter(|_| step == STEP);
    let steps = steps.chain(half_steps.filter(|at| (from + 1..length).contains(at)));
    let mut positions: Vec<_> =
        steps.filter(|at| !fixed.contains(at)).chain(fixed.clone()).collect();
    positions.sort_unstable();
    thin(&positions, &fixed, length, most + 1).split_off(1)
}

/// When a job's own checkpoint is written. It `opens` a conversation unless it goes on from the
/// latest turn of its base.
pub fn written(at: u32, end: u32, wanted: &[u32], opens: bool) -> Written {
    let is_around_reply = at == end || wanted.iter().max() == Some(&at);
    let is_landmark = wanted.contains(&at);
    match is_around_reply || is_landmark && !(opens && at >= FAR) {
        true => Written::IfLatest,
        false => Written::AtRest,
    }
}

/// Has the checkpoints before and after the reply go with their state, where a crash would cost the
/// replay of more than `most` tokens to get there. The next turn begins at one of them.
pub fn bound_replay(checkpoints: &mut [Checkpoint], most: u32) {
    let around_reply = checkpoints.len().saturating_sub(2);
    let mut replay_from = 0;
    for (index, checkpoint) in checkpoints.iter_mut().enumerate() {
        if index >= around_reply && checkpoint.at - replay_from > most {
            checkpoint.written = Written::WithState;
        }
        if !checkpoint.is_spare() {
            replay_from = checkpoint.at;
        }
    }
}

/// Where to take a checkpoint for prompts that part as this one does, at `common`. The next may
/// part a little earlier, so it is at the start of that line.
pub fn before_parting(tokens: &[Token], common: u32, vocabulary: &Vocabulary) -> u32 {
    let ends_line = |&token: &Token| {
        vocabulary.kind(token) != TokenKind::Text || vocabulary.spelling(token).contains(&b'\n')
    };
    let before =
        tokens[..tokens.len().min(common as usize)].iter().rev().take((FAR - LEAST_GAP) as usize);
    common.saturating_sub(
        before.into_iter().position(ends_line).map_or(LEAST_GAP, |back| back as u32),
    )
}

#[test]
fn no_parting_loses_much_however_a_state_grew_and_the_count_is_bounded() {
    for turn in [100, 3000, 16_000, 128_000] {
        let (mut kept, mut end) = (Vec::new(), 0);
        while end < 128_000 {
            kept.extend(
                plan(end, end + turn, &[end + turn - 20], 64, STEP).into_iter().chain([end + turn]),
            );
            end += turn;
            kept = thin(&kept, &[end], end, 64);
            for (at, next) in [0].iter().chain(&kept).zip(&kept) {
                assert!(next - at <= (next / 5).min(end - next).max(STEP), "{kept:?}");
                assert!(*next <= 2 * STEP || next - at <= (next / 5).max(STEP / 2), "{kept:?}");
            }
            assert!(kept.len() <= 2 * end.ilog2() as usize + 16, "{kept:?}");
        }
    }
    let few = plan(0, 128_000, &[40, 127_000, 127_990, 5], 4, STEP);
    assert_eq!(few, [40, few[1], 127_000, 127_990]);
    assert_eq!(plan(0, 2000, &[1999], 32, 768), [768, 1536, 1999]);
}

#[test]
fn no_turn_is_further_than_the_bound_from_a_checkpoint_that_went_with_its_state() {
    let piece = crate::domain::Piece::new(Vec::new()).reference();
    // Some templates rewrite a reply, so that the next turn begins before it.
    for (message, reply, rewrites) in
        [(30, 20, false), (30, 20, true), (900, 5, true), (5, 900, true)]
    {
        let mut checkpoints: Vec<Checkpoint> = Vec::new();
        let mut writes = 0;
        for _ in 0..100 {
            checkpoints.pop_if(|_| rewrites);
            let before_reply = checkpoints.last().map_or(0, |last| last.at) + message;
            let new = [before_reply, before_reply + reply];
            checkpoints.extend(new.map(|at| Checkpoint { at, piece, written: Written::IfLatest }));
            bound_replay(&mut checkpoints, 500);

            let lasting =
                Vec::from_iter(checkpoints.iter().filter(|it| !it.is_spare()).map(|it| it.at));
            writes += lasting.iter().filter(|at| new.contains(at)).count();
            for at in new {
                let from = lasting.iter().rfind(|&&from| from <= at).unwrap_or(&0);
                assert!(at - from <= 500, "{lasting:?} for {at}");
            }
        }
        let tokens = 100 * (message + reply) as usize;
        assert!(writes <= 2 * tokens / 500, "{writes} for {tokens}");
    }
}
