//! What must hold of a file's states and names before any of it is used.

use crate::domain::{Checkpoint, MAX_METADATA_BYTES, StateBody, cut_before, parse_json};
use crate::store::tree::Turn;

const MAX_PIECE_BYTES: u64 = 4 << 30;
const MAX_LABEL_BYTES: usize = 1024;

/// What the engine relies on, whatever the model.
pub fn check_structure(state: &StateBody) -> Result<(), &'static str> {
    let tokens = state.transcript.tokens.len() as u64;
    let covers = |ends: Vec<u32>| {
        ends.is_sorted_by(|a, b| a < b)
            && ends.first().is_none_or(|&first| first > 0)
            && ends.last().is_none_or(|&last| last == state.evaluated)
    };
    // A restore from a checkpoint takes the spans before it whole.
    let ends_a_span =
        |at: &Checkpoint| state.spans.binary_search_by_key(&at.at, |span| span.end).is_ok();
    let may_cut = |at| cut_before(&state.transcript.tokens, at) == at;
    let replies = state.transcript.replies.iter().flat_map(|reply| [reply.start, reply.end]);
    let names = [&state.model_name, &state.fingerprint.layout, &state.fingerprint.cache_type];
    let sampling = state.sampling;
    let numbers = [
        sampling.temperature,
        sampling.top_p,
        sampling.min_p,
        sampling.frequency_penalty,
        sampling.presence_penalty,
        sampling.repetition_penalty,
    ];
    let checks = [
        (
            u64::from(state.evaluated) < tokens.max(1),
            "a state has evaluated more tokens than it may",
        ),
        (
            covers(state.spans.iter().map(|span| span.end).collect()),
            "a state's spans are out of order",
        ),
        (
            covers(state.window.iter().map(|span| span.end).collect()),
            "a state's window is out of order",
        ),
        (
            covers(state.checkpoints.iter().map(|checkpoint| checkpoint.at).collect()),
            "a state's checkpoints are out of order",
        ),
        (
            state.spans.is_empty() || state.checkpoints.iter().all(ends_a_span),
            "a state has a checkpoint inside a span",
        ),
        (
            state
                .checkpoints
                .iter()
                .map(|checkpoint| checkpoint.at)
                .chain([state.evaluated])
                .all(may_cut),
            "a state is cut inside a picture",
        ),
        (state.evaluated == 0 || state.pieces().next().is_some(), "a state has no pieces"),
        (state.pieces().all(|piece| piece.bytes <= MAX_PIECE_BYTES), "a piece is too large"),
        (replies.map(u64::from).chain([tokens]).is_sorted(), "a state's replies are out of range"),
        (names.iter().all(|name| name.len() <= 4096), "a model's name is too long"),
        (numbers.iter().all(|number| number.is_finite()), "a sampling setting is not a number"),
    ];
    checks.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, problem)| Err(problem))
}

pub fn check_names(turn: &Turn) -> Result<(), &'static str> {
    let saves = || turn.names.iter().filter_map(|name| name.save.as_ref());
    let mut labels = saves().filter_map(|save| save.label.as_ref()).chain(&turn.source);
    if labels.any(|label| label.len() > MAX_LABEL_BYTES) {
        return Err("a label is too long");
    }
    let is_object = |json: &String| {
        json.len() <= MAX_METADATA_BYTES
            && matches!(parse_json(json), Ok(serde_json::Value::Object(_)))
    };
    if !saves().filter_map(|save| save.metadata.as_ref()).all(is_object) {
        return Err("a save's metadata is not a short JSON object");
    }
    if !turn.names.is_sorted_by(|a, b| a.selector < b.selector) {
        return Err("its names are out of order");
    }
    Ok(())
}
