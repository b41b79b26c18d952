//! A state on its way into a tree: what the tree keeps of it, and which turn it continues.

use std::hash::Hasher;

use twox_hash::XxHash3_64;

use super::{Content, Extent, Tree, Turn};
use crate::domain::{Message, Owner, Role, State, StateId, Token, Transcript};

const EXCERPT_CHARS: usize = 80;

#[derive(Clone)]
pub struct Draft<'a> {
    pub id: StateId,
    pub content: Content,
    /// See `Turn::request`.
    pub request: Option<Owner>,
    /// For a chat, the hash of each start of its prompt, by the number of messages.
    message_hashes: Option<Vec<u64>>,
    prompt_tokens: &'a [Token],
}

impl<'a> Draft<'a> {
    /// With `has_reply`, its last message or stretch of tokens was generated, and is no part of its prompt.
    pub fn of(state: &'a State, has_reply: bool) -> Self {
        let Transcript { tokens, replies, chat, .. } = &state.transcript;
        let last_reply = replies.last().filter(|reply| {
            tokens.len().checked_sub(reply.end as usize).is_some_and(|after| after <= 1)
        });
        let said = &tokens[..last_reply.map_or(tokens.len(), |reply| reply.end as usize)];
        let prompt_end = match last_reply {
            Some(reply) if has_reply => reply.start as usize,
            _ => tokens.len().saturating_sub(has_reply.into()),
        };
        let mut message_hashes = chat.as_ref().map(|chat| hash_starts(&chat.messages));
        let messages = message_hashes.as_mut().map(|hashes| {
            let count = hashes.len() - 1;
            let whole = Extent { count: count as u32, hash: hashes[count] };
            hashes.truncate(hashes.len() - usize::from(has_reply));
            whole
        });
        let content = Content {
            state: state.id,
            is_whole_in_bucket: false,
            messages,
            tokens: Extent { count: said.len() as u32, hash: hash_tokens(said) },
            token_count: tokens.len() as u32,
            size_bytes: state.size_bytes(),
            model_name: state.model_name.clone(),
            layout: state.fingerprint.layout.clone(),
            excerpt: Some(Self::excerpt(state)),
        };
        let prompt_tokens = &tokens[..prompt_end];
        Self { id: state.id, content, request: None, message_hashes, prompt_tokens }
    }

    /// The start of the last message that is no reply, on one line. A raw prompt has none.
    pub fn excerpt(state: &State) -> String {
        let messages = state.transcript.chat.iter().flat_map(|chat| &chat.messages);
        let asked = messages.rev().find(|message| message.role != Role::Assistant);
        let words = asked.into_iter().flat_map(|message| message.content.split_whitespace());
        let spaced = words.flat_map(|word| [' '].into_iter().chain(word.chars()));
        spaced.skip(1).take(EXCERPT_CHARS).collect()
    }

    /// The deepest turn that the prompt begins with. Of equals, one that `tip` descends from, or
    /// else the latest.
    pub fn parent_in<'t>(&self, tree: &'t Tree, tip: Option<StateId>) -> Option<&'t Turn> {
        let mut matches = Vec::new();
        let mut by_tokens = Vec::new();
        for turn in tree.turns.iter() {
            match (&self.message_hashes, turn.content.messages) {
                (Some(hashes), Some(Extent { count, hash })) => {
                    if count > 0 && hashes.get(count as usize) == Some(&hash) {
                        matches.push(((count, 0), turn));
                    }
                }
                _ => by_tokens.push(turn),
            }
        }
        let depth = |turn: &'t Turn| ((0, turn.content.tokens.count), turn);
        matches.extend(self.matching_tokens(by_tokens).map(depth));

        let deepest = matches.iter().map(|(depth, _)| *depth).max()?;
        matches.retain(|(depth, _)| *depth == deepest);
        let is_match = |turn: &&Turn| matches.iter().any(|(_, found)| found.id == turn.id);
        let on_line = tip.and_then(|tip| tree.ancestry(tip).find(is_match));
        on_line.or(matches.last().map(|(_, turn)| *turn))
    }

    /// The shortest first, so that the prompt is hashed once.
    fn matching_tokens<'t>(&self, mut turns: Vec<&'t Turn>) -> impl Iterator<Item = &'t Turn> {
        let lengths = 1..=self.prompt_tokens.len() as u32;
        turns.retain(|turn| lengths.contains(&turn.content.tokens.count));
        turns.sort_by_key(|turn| turn.content.tokens.count);
        let mut hasher = XxHash3_64::new();
        let mut hashed = 0;
        turns.into_iter().filter(move |turn| {
            let Extent { count, hash } = turn.content.tokens;
            hasher.write(&token_bytes(&self.prompt_tokens[hashed..count as usize]));
            hashed = count as usize;
            hasher.finish() == hash
        })
    }
}

fn token_bytes(tokens: &[Token]) -> Vec<u8> {
    Vec::from_iter(tokens.iter().map(|token| token.to_le_bytes())).into_flattened()
}

fn hash_tokens(tokens: &[Token]) -> u64 {
    XxHash3_64::oneshot(&token_bytes(tokens))
}

/// The hash of no message, of the first, of the first two, and so on. It is stored, and leaves out
/// what clients drop or change when they send a reply back: reasoning, ids and spacing.
fn hash_starts(messages: &[Message]) -> Vec<u64> {
    let mut hashes = vec![0];
    let mut hash = 0;
    for message in messages {
        let mut add = |text: &str| hash = XxHash3_64::oneshot_with_seed(hash, text.as_bytes());
        add(message.role.into());
        add(message.content.trim());
        for (_, picture) in &message.pictures {
            add(&picture.id.to_string());
        }
        for call in &message.tool_calls {
            add(&call.name);
            add(&call.arguments.split_whitespace().collect::<String>());
        }
        hashes.push(hash);
    }
    hashes
}
