//! The keys under which a state can be found by the start of a prompt. Pure, and part of the stored format.
//!
//! A key hashes a prefix of the *text*, since a reply comes back in other tokens. A state has few
//! keys, and a prompt tries each of its own lengths, so a search costs the same in any size of store.

use std::ops::Range;

use crate::domain::{Digest, Fingerprint, PrefixKey, StateBody, Token, Vocabulary};

const BLOCK: usize = 64;
/// A shorter prefix is not worth reading a piece for.
const SHORTEST_SHARED: usize = 32;

/// Gives the key of any prefix of some bytes in constant time.
pub struct Prefixes {
    bytes: Vec<u8>,
    /// The hash of everything before each block.
    chain: Vec<[u8; 32]>,
}

impl Prefixes {
    pub fn new(bytes: Vec<u8>, fingerprint: &Fingerprint, salt: Option<Digest>) -> Self {
        let Fingerprint { weights, tokenizer, cache_type, layout } = fingerprint;
        let salt = salt.map(|salt| salt.to_string()).unwrap_or_default();
        let scope = format!("{weights} {tokenizer} {cache_type} {layout} {salt}");
        let mut chain = vec![*blake3::hash(scope.as_bytes()).as_bytes()];
        for (index, block) in bytes.chunks_exact(BLOCK).enumerate() {
            chain.push(*blake3::keyed_hash(&chain[index], block).as_bytes());
        }
        Self { bytes, chain }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn key(&self, length: usize) -> PrefixKey {
        let block = length / BLOCK;
        blake3::keyed_hash(&self.chain[block], &self.bytes[block * BLOCK..length]).into()
    }
}

/// A state's keys lie where prompts usually leave it: at its checkpoints, or else around its last
/// replies. More lie at lengths that grow by halves, so that any shared beginning is noticed.
pub fn keys(state: &StateBody, vocabulary: &Vocabulary) -> Vec<PrefixKey> {
    let (text, offsets) = spell(&state.transcript.tokens, &state.transcript.replies, vocabulary);
    let mut positions: Vec<u32> =
        state.checkpoints.iter().map(|checkpoint| checkpoint.at).collect();
    if positions.is_empty() {
        let last_replies = state.transcript.replies.iter().rev().take(2);
        positions.extend(
            last_replies.flat_map(|reply| [reply.start, reply.end]).chain([state.evaluated]),
        );
    }
    let growing = std::iter::successors(Some(SHORTEST_SHARED), |length| Some(length + length / 2));
    let mut lengths: Vec<_> = growing.take_while(|&length| length < text.len()).collect();
    lengths.extend(
        positions.iter().map(|&position| offsets[position as usize]).filter(|&length| length > 0),
    );
    lengths.sort_unstable();
    lengths.dedup();
    let prefixes = Prefixes::new(text, &state.fingerprint, state.salt);
    let of_encodings = state.encodings.iter().map(|it| encoding_key(it.key, state.salt));
    lengths.into_iter().map(|length| prefixes.key(length)).chain(of_encodings).collect()
}

/// Finds the states that have an encoding of the picture with this key, after whatever text.
pub fn encoding_key(picture: Digest, salt: Option<Digest>) -> PrefixKey {
    let salt = salt.map(|salt| salt.to_string()).unwrap_or_default();
    blake3::hash(format!("encoding {picture} {salt}").as_bytes()).into()
}

/// The tokens as a client would send them back, and the length of that text before each token.
/// A reply matches whole or not at all, so a position inside one counts as its end.
pub fn spell(
    tokens: &[Token],
    replies: &[Range<u32>],
    vocabulary: &Vocabulary,
) -> (Vec<u8>, Vec<usize>) {
    let (mut text, mut offsets) = (Vec::new(), vec![0]);
    let mut replies = replies.iter().peekable();
    while let position = offsets.len() - 1
        && position < tokens.len()
    {
        let end = match replies.next_if(|reply| reply.start as usize == position) {
            Some(reply) => {
                text.extend(vocabulary.reply_text(&tokens[position..reply.end as usize]).bytes());
                reply.end as usize
            }
            None => {
                text.extend_from_slice(vocabulary.spelling(tokens[position]));
                position + 1
            }
        };
        offsets.resize(end + 1, text.len());
    }
    (text, offsets)
}
