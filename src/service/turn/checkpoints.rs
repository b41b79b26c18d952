//! Where in a prompt a model that cannot rewind keeps its state. Pure.

/// The ends of messages that are worth a checkpoint. Earlier replies may yet change their
/// tokens, so each is counted from the end of the prompt that has none between.
#[derive(Clone, Default)]
pub struct CheckpointPositions {
    pub from_start: Option<u32>,
    pub from_end: Vec<u32>,
}

impl CheckpointPositions {
    pub fn within(&self, length: u32) -> Vec<u32> {
        let from_end = self.from_end.iter().map(|&back| length.saturating_sub(back));
        self.from_start.into_iter().chain(from_end).collect()
    }
}
