//! Decides what the next forward pass holds. It touches no engine and does no I/O.

use crate::engine::{MAX_CHUNK, MAX_EMBEDDED};

/// While replies stream, a prompt advances by this much between their tokens.
const CHUNK_BESIDE_STREAMS: u32 = 32;

/// What one sequence could do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Want {
    /// Evaluate up to this many known tokens. The lowest `served` has waited longest.
    Prefill {
        tokens: u32,
        served: u64,
    },
    Decode,
    /// Embeddings are a mode of the whole pass, so these tokens go alone.
    Embed {
        tokens: u32,
        served: u64,
    },
    /// The rest of a picture's tile, which goes alone too. It `is_whole` if it needs a single pass.
    Tile {
        tokens: u32,
        served: u64,
        is_whole: bool,
    },
    Nothing,
}

impl Want {
    pub fn goes_alone(self) -> bool {
        matches!(self, Self::Embed { .. } | Self::Tile { .. })
    }
}

/// The number of tokens that each sequence evaluates: one for every stream, and a chunk of one prompt.
///
/// A lone sequence is always cut the same way, which is what makes a resumed turn exact.
pub fn schedule(wants: &[Want], last_went_alone: bool) -> Vec<u32> {
    let limit = if wants.contains(&Want::Decode) { CHUNK_BESIDE_STREAMS } else { MAX_CHUNK };
    let others_wait = wants.iter().any(|want| *want != Want::Nothing && !want.goes_alone());
    let loners = wants.iter().enumerate().filter_map(|(index, want)| match *want {
        Want::Embed { tokens, served } => Some((served, index, tokens.min(MAX_EMBEDDED))),
        Want::Tile { tokens, served, is_whole: true } => Some((served, index, tokens)),
        Want::Tile { tokens, served, is_whole: false } => Some((served, index, tokens.min(limit))),
        _ => None,
    });
    if let Some((_, alone, tokens)) = loners.min()
        && !(last_went_alone && others_wait)
    {
        let mut counts = vec![0; wants.len()];
        counts[alone] = tokens;
        return counts;
    }
    let mut counts: Vec<u32> = wants.iter().map(|want| u32::from(*want == Want::Decode)).collect();
    let prompts = wants.iter().enumerate().filter_map(|(index, want)| match *want {
        Want::Prefill { tokens, served } => Some((served, index, tokens)),
        _ => None,
    });
    if let Some((_, index, tokens)) = prompts.min() {
        counts[index] = tokens.min(limit);
    }
    counts
}

/// Leaves one sequence in a pass: of those that are in it, the one that was `served` longest ago.
pub fn leave_one(counts: &mut [u32], served: &[u64]) {
    let scheduled = (0..counts.len()).filter(|&index| counts[index] > 0);
    if let Some(kept) = scheduled.min_by_key(|&index| served[index]) {
        counts[..kept].fill(0);
        counts[kept + 1..].fill(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Want = Want::Prefill { tokens: 5000, served: 7 };

    #[test]
    fn a_long_prompt_does_not_stall_streams() {
        assert_eq!(schedule(&[LONG], false), [MAX_CHUNK]);
        assert_eq!(
            schedule(&[Want::Decode, LONG, Want::Nothing, Want::Decode], false),
            [1, CHUNK_BESIDE_STREAMS, 0, 1]
        );
    }

    #[test]
    fn prompts_take_turns() {
        assert_eq!(schedule(&[LONG, Want::Prefill { tokens: 9, served: 0 }], false), [0, 9]);
    }

    #[test]
    fn sequences_that_cannot_share_a_pass_take_turns() {
        let mut counts = [1, 0, 32, 1];
        leave_one(&mut counts, &[5, 1, 3, 4]);
        assert_eq!(counts, [0, 0, 32, 0]);
    }

    #[test]
    fn a_tile_is_cut_beside_streams_unless_it_attends_both_ways() {
        let beside_a_stream =
            |is_whole| [Want::Decode, Want::Tile { tokens: 256, served: 0, is_whole }];
        assert_eq!(schedule(&beside_a_stream(false), false), [0, CHUNK_BESIDE_STREAMS]);
        assert_eq!(schedule(&beside_a_stream(true), false), [0, 256]);
        assert_eq!(schedule(&beside_a_stream(true), true), [1, 0]);
    }

    #[test]
    fn an_embedding_has_every_other_pass_to_itself() {
        let embed = |served| Want::Embed { tokens: 5000, served };
        let wants = [Want::Decode, embed(2), embed(1)];
        assert_eq!(schedule(&wants, false), [0, 0, MAX_EMBEDDED]);
        assert_eq!(schedule(&wants, true), [1, 0, 0]);
        assert_eq!(schedule(&wants[1..], true), [0, MAX_EMBEDDED]);
    }
}
