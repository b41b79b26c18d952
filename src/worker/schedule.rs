//! Decides what the next forward pass holds. It touches no engine and does no I/O.

use crate::engine::MAX_CHUNK;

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
    /// Embeddings are a mode of the whole pass, so this token goes alone.
    Embed,
    Nothing,
}

/// The number of tokens that each sequence evaluates: one for every stream, and a chunk of one prompt.
///
/// A lone sequence is always cut the same way, which is what makes a resumed turn exact.
pub fn schedule(wants: &[Want]) -> Vec<u32> {
    if let Some(alone) = wants.iter().position(|want| *want == Want::Embed) {
        return (0..wants.len()).map(|index| u32::from(index == alone)).collect();
    }
    let mut counts: Vec<u32> = wants.iter().map(|want| u32::from(*want == Want::Decode)).collect();
    let limit = if counts.contains(&1) { CHUNK_BESIDE_STREAMS } else { MAX_CHUNK };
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
        assert_eq!(schedule(&[LONG]), [MAX_CHUNK]);
        assert_eq!(
            schedule(&[Want::Decode, LONG, Want::Nothing, Want::Decode]),
            [1, CHUNK_BESIDE_STREAMS, 0, 1]
        );
    }

    #[test]
    fn prompts_take_turns() {
        assert_eq!(schedule(&[LONG, Want::Prefill { tokens: 9, served: 0 }]), [0, 9]);
    }

    #[test]
    fn sequences_that_cannot_share_a_pass_take_turns() {
        let mut counts = [1, 0, 32, 1];
        leave_one(&mut counts, &[5, 1, 3, 4]);
        assert_eq!(counts, [0, 0, 32, 0]);
    }

    #[test]
    fn an_embedding_has_its_pass_to_itself() {
        assert_eq!(schedule(&[Want::Decode, Want::Embed, Want::Embed, LONG]), [0, 1, 0, 0]);
    }
}
