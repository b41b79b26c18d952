//! Which checkpoints a model that cannot rewind takes and keeps. Pure.
//!
//! A prompt that parts from a state goes back to the checkpoint before that place. What it loses so
//! is at most a fifth of what still matches, and no more than what follows anyway. Within two `STEP`s
//! of the start, or one of the end, it may lose a `STEP`.
//! So checkpoints lie close at both ends of a state, and thin out as its end moves away.

use crate::domain::{Token, TokenKind, Vocabulary};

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
pub fn plan(from: u32, length: u32, wanted: &[u32], most: usize) -> Vec<u32> {
    let mut fixed = [&[from], wanted].concat();
    fixed.retain(|at| (from..length).contains(at));
    fixed.sort_unstable();
    fixed.dedup_by(|later, earlier| *later < *earlier + LEAST_GAP);
    fixed.truncate(most + 1);
    let steps = ((from + 1).next_multiple_of(STEP)..length).step_by(STEP as usize);
    let steps = steps.chain(HALF_STEPS.into_iter().filter(|at| (from + 1..length).contains(at)));
    let mut positions: Vec<_> =
        steps.filter(|at| !fixed.contains(at)).chain(fixed.clone()).collect();
    positions.sort_unstable();
    thin(&positions, &fixed, length, most + 1).split_off(1)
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
                plan(end, end + turn, &[end + turn - 20], 64).into_iter().chain([end + turn]),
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
    let few = plan(0, 128_000, &[40, 127_000, 127_990, 5], 4);
    assert_eq!(few, [40, few[1], 127_000, 127_990]);
}
