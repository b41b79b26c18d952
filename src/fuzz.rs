//! The fuzz targets, one for each parser. `scripts/fuzz` runs them.
//!
//! An input is a list of parts. A target adds the lengths and checksums around them, so that
//! mutations reach what lies behind those. It panics where a property fails, and tells whether the
//! parser accepted the input.

use crate::{domain, http, layout, model, prompt, protocol, store};

/// Between parts. No text holds it, and one mutation can copy it.
const SEPARATOR: &[u8] = b"\xc1|\xc1";
const MIB: usize = 1 << 20;

pub struct Target {
    seeds: fn() -> Vec<Vec<Vec<u8>>>,
    run: fn(&[&[u8]]) -> bool,
    /// The memory that an input may take however short it is.
    #[cfg_attr(test, expect(dead_code, reason = "the fuzzer's allocator reads it"))]
    pub fixed_bytes: usize,
}

macro_rules! targets {
    ($($name:ident: $($module:ident)::+, $fixed_bytes:expr;)+) => {
        $(pub const $name: Target = {
            use $($module)::+::{run, seeds};
            Target { seeds, run, fixed_bytes: $fixed_bytes }
        };)+
        #[cfg(test)]
        const ALL: &[(&str, Target)] = &[$((stringify!($name), $name)),+];
    };
}

// serde reserves up to 1 MiB on a list's word, at each level of nesting.
targets! {
    PIECES: store::fuzz::pieces, MIB;
    MANIFESTS: store::fuzz::manifests, 4 * MIB;
    IMPORTS: store::fuzz::imports, 12 * MIB;
    BLOBS: layout::fuzz, MIB;
    FRAMES: protocol::fuzz, 4 * MIB;
    TOOL_CALLS: prompt::fuzz::tool_calls, MIB;
    ESCAPES: prompt::fuzz::escapes, MIB;
    PATTERNS: prompt::fuzz::patterns, 8 * MIB;
    SAFETENSORS: model::fuzz::safetensors, 4 * MIB;
    GGUF: model::fuzz::gguf, MIB;
    BODIES: http::fuzz::bodies, MIB;
    MESSAGES: http::fuzz::messages, MIB;
    ITEMS: http::fuzz::items, MIB;
    PICTURES: domain::picture_fuzz, 64 * MIB;
}

impl Target {
    /// Valid inputs, from our own writers where we have them.
    pub fn seeds(&self) -> Vec<Vec<u8>> {
        (self.seeds)().iter().map(|parts| parts.join(SEPARATOR)).collect()
    }

    pub fn run(&self, mut input: &[u8]) -> bool {
        let mut parts = Vec::new();
        while let Some(at) = input.windows(SEPARATOR.len()).position(|it| it == SEPARATOR) {
            parts.push(&input[..at]);
            input = &input[at + SEPARATOR.len()..];
        }
        parts.push(input);
        (self.run)(&parts)
    }
}

#[test]
fn every_target_accepts_its_seeds_and_survives_their_halves() {
    for (name, target) in ALL {
        assert!(!target.run(b"\xff"), "{name} accepts anything");
        for (index, seed) in target.seeds().iter().enumerate() {
            assert!(target.run(seed), "{name} refuses its seed {index}");
            target.run(&seed[..seed.len() / 2]);
        }
    }
}
