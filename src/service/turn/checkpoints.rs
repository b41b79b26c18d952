//! Where in a prompt a model that cannot rewind keeps its state. Pure.

/// The ends of messages that are worth a checkpoint. Earlier replies may yet change their
/// tokens, so each is counted from the end of the prompt that has none between.
#[derive(Clone, Default)]
pub struct CheckpointPositions {
    pub from_start: Option<u32>,
    pub from_end: Vec<u32>,
}

impl CheckpointPositions {
    /// A checkpoint this near another saves less than it costs.
    const LEAST_GAP: u32 = 8;

    /// The positions worth a checkpoint in a prompt of `length` tokens that resumes at `at`.
    pub fn within(&self, length: u32, at: u32) -> Vec<u32> {
        let from_end = self.from_end.iter().map(|&back| length.saturating_sub(back));
        let mut positions: Vec<u32> = self.from_start.into_iter().chain(from_end).collect();
        positions.sort_unstable();
        let mut previous = at;
        positions.retain(|&position| {
            let apart = position >= previous + Self::LEAST_GAP && position < length;
            previous = if apart { position } else { previous };
            apart
        });
        positions
    }
}
