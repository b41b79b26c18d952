use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::domain::{Checkpoint, Digest, Fingerprint, Piece, Sampling, TokenKind};
use crate::service::reuse::keys::Prefixes;

const END: Token = 0;
const HIDDEN: Token = 1;

/// Few letters and many merges, so that most replies tokenise differently when sent back.
fn vocabulary() -> Vocabulary {
    let mut vocabulary = Vocabulary::default();
    vocabulary.push(b"$", TokenKind::EndOfTurn);
    vocabulary.push(b"#", TokenKind::Control);
    let pieces: [&[u8]; 9] =
        [b"a", b"b", b" ", b"ab", b"aa", b"a ", b"bab", b"\xFF", "\u{FFFD}".as_bytes()];
    for piece in pieces {
        vocabulary.push(piece, TokenKind::Text);
    }
    vocabulary
}

fn tokenize(text: &str) -> Vec<Token> {
    let parts: Vec<_> = text
        .split('$')
        .map(|part| vocabulary().tokens_spelling(part.as_bytes()).unwrap())
        .collect();
    parts.join(&END)
}

pub fn state(tokens: Vec<Token>, replies: Vec<Range<u32>>, checkpoints: &[u32]) -> StateBody {
    let (digest, piece) = (Digest([0; 32]), Piece::new(Vec::new()).reference());
    StateBody {
        fingerprint: Fingerprint {
            weights: digest,
            tokenizer: digest,
            cache_type: "".into(),
            layout: "".into(),
        },
        model_name: String::new(),
        evaluated: tokens.len() as u32 - 1,
        transcript: Transcript { tokens, replies, ..Transcript::default() },
        encodings: Vec::new(),
        sampling: Sampling::default(),
        spans: Vec::new(),
        window: Vec::new(),
        checkpoints: checkpoints
            .iter()
            .map(|&at| Checkpoint { at, piece, written: Default::default() })
            .collect(),
        owner: crate::domain::Owner::Request("r".parse().unwrap()),
        created: crate::domain::Timestamp(0),
        salt: None,
        confined: false,
        keys: Vec::new(),
    }
}

fn answered(prompt: &str, reply: &[Token], checkpoints: &[u32]) -> StateBody {
    let prompt = tokenize(prompt);
    let range = prompt.len() as u32..(prompt.len() + reply.len()) as u32;
    state([&prompt, reply, &[END]].concat(), vec![range], checkpoints)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_replies_sent_back_as_text_are_found_and_reused_whole(replies in vec(vec(HIDDEN..11, 1..8), 1..5)) {
        let vocabulary = vocabulary();
        let mut text = "b$a".to_owned();
        let (mut tokens, mut ranges) = (tokenize(&text), Vec::new());
        for reply in replies {
            ranges.push(tokens.len() as u32..(tokens.len() + reply.len()) as u32);
            tokens.extend(reply.iter().chain(&[END]));
            let stored = state(tokens.clone(), ranges.clone(), &[tokens.len() as u32 - 1]);
            text += &format!("{}$bb$a", vocabulary.reply_text(&reply));

            let prompt = tokenize(&text);
            let fit = fit(&stored, &prompt, true, &vocabulary);
            prop_assert_eq!((fit.at, fit.miss, &fit.replies), (stored.evaluated, None, &ranges));

            let prefixes = Prefixes::new(vocabulary.spell(&prompt), &stored.fingerprint, None);
            let keys = crate::service::reuse::keys::keys(&stored, &vocabulary);
            prop_assert!((0..=prefixes.len()).any(|length| keys.contains(&prefixes.key(length))));
            tokens = fit.tokens;
        }
    }
}

#[test]
fn token_ids_are_never_respelled() {
    let (stored, prompt) = (answered("b$", &[2, 3], &[]), tokenize("b$ab$b"));
    assert_eq!(fit(&stored, &prompt, true, &vocabulary()).at, 4);
    let as_given = fit(&stored, &prompt, false, &vocabulary());
    assert_eq!((as_given.tokens, as_given.diverged_at), (prompt, Some(2)));
}

#[test]
fn a_word_that_merely_starts_like_a_reply_keeps_its_own_tokens() {
    let stored = answered("b$", &[2], &[]);
    assert_eq!(fit(&stored, &tokenize("b$ab"), true, &vocabulary()).tokens, tokenize("b$ab"));
    assert_eq!(fit(&stored, &tokenize("b$a b"), true, &vocabulary()).tokens, [3, END, 2, 4, 3]);
}

#[test]
fn a_model_that_cannot_rewind_goes_back_to_a_checkpoint() {
    let stored = answered("b$b$b$", &[2, 3], &[2, 4, 8]);
    let regenerate = fit(&stored, &tokenize("b$b$b$"), true, &vocabulary());
    assert_eq!((regenerate.at, regenerate.miss), (4, Some(MissReason::NoCheckpoint)));
    let edit = fit(&stored, &tokenize("b$b b$"), true, &vocabulary());
    assert_eq!((edit.at, edit.diverged_at), (2, Some(3)));
}
