//! The context that a launch gets when it asks for none. Pure.

/// What is given where memory cannot be weighed, and is not undercut while the slots alone fit.
const USUAL: u32 = 8192;
const LEAST: u32 = 1024;
/// For the engine's compute buffers, and the server.
const RESERVE: u64 = 512 << 20;

/// The tokens, and why. `spare` is the memory beside the weights, and `token_bytes` what one more
/// token of context takes in all slots together.
pub fn choose(trained: u32, spare: Option<u64>, token_bytes: u64) -> (u32, String) {
    let (length, limit) = match spare.map(|bytes| bytes.saturating_sub(RESERVE)) {
        None => (USUAL, "the memory that holds the slots is not known".to_owned()),
        Some(spare) => {
            let fits = spare
                .checked_div(token_bytes)
                .map_or(u32::MAX, |it| it.try_into().unwrap_or(u32::MAX));
            // A slot in use is held again in its lane.
            let length = (fits / 2).max(fits.min(USUAL)).max(LEAST) / 256 * 256;
            (length, format!("{} MiB are left beside the weights and the RAM tier", spare >> 20))
        }
    };
    if trained <= length {
        return (trained, "the length that the model was trained for".to_owned());
    }
    let more = "for more, lower --max-running-requests or set --context-length";
    (length, format!("the model was trained for {trained}, but {limit}; {more}"))
}

#[test]
fn the_trained_length_is_cut_to_what_memory_holds() {
    let length = |trained, gib: u64, token_bytes| {
        choose(trained, Some(RESERVE + (gib << 30)), token_bytes).0
    };
    assert_eq!(
        [64, 16, 6, 2, 0].map(|gib| length(40_960, gib, 512 << 10)),
        [40_960, 16_384, 8192, 4096, 1024]
    );
    assert_eq!(
        [length(1 << 20, 0, 0), length(512, 0, 1), choose(40_960, None, 1).0],
        [1 << 20, 512, 8192]
    );
}
