//! A state's manifest. Whatever grows with a conversation is a stream that only gains a tail from
//! turn to turn, cut into chunks that later turns share. So a turn writes a bounded amount of old
//! text, and no manifest depends on another.
//!
//! A state that was read must encode to the chunks that it came from, in any build: naming it
//! again takes their keys from the encoding, and leaves its manifest as it is.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::codec::{UNPARSED, check_foreign};
use super::{Flaw, Key, Scope, decode, encode};
use crate::domain::{
    Chat, Checkpoint, ConversationId, Digest, Error, Fingerprint, Message, PieceId, PieceRef,
    PrefixKey, Result, Role, Sampling, Span, State, StateBody, StateId, ToolCall, Transcript,
};

/// With its header, a chunk fills one disk block.
const CHUNK_BYTES: usize = 4000;
const PLACED_PIECE_BYTES: usize = 44;
const ROLES: [Role; 4] = [Role::System, Role::User, Role::Assistant, Role::Tool];

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    id: StateId,
    parent: Option<StateId>,
    weights: Digest,
    tokenizer: Digest,
    cache_type: String,
    layout: String,
    model_name: String,
    evaluated: u32,
    /// Temperature, top-p, top-k, min-p, and the frequency, presence and repetition penalties.
    sampling: (f32, f32, u32, f32, f32, f32, f32),
    owner: Option<ConversationId>,
    salt: Option<Digest>,
    confined: bool,
    tokens: Stream,
    replies: Stream,
    spans: Stream,
    checkpoints: Stream,
    keys: Stream,
    /// The messages, then the tools and template arguments. Those are not JSON text, because how a
    /// number is spelt there is up to the library.
    chat: Option<(Stream, Stream)>,
}

#[derive(Serialize, Deserialize)]
struct Stream {
    chunks: Vec<Key>,
    tail: ByteBuf,
}

#[derive(Serialize, Deserialize)]
struct StoredMessage {
    role: u8,
    content: String,
    name: Option<String>,
    reasoning: Option<String>,
    /// Id, name and arguments.
    tool_calls: Vec<(String, String, String)>,
    tool_call_id: Option<String>,
}

/// A state's text, as files.
pub struct Encoded {
    pub manifest: Vec<u8>,
    pub chunks: Vec<(Key, Vec<u8>)>,
}

/// Gives a manifest, a chunk or a page by its key.
pub type ReadText<'a> = &'a dyn Fn(Key) -> Result<Vec<u8>>;

impl Manifest {
    /// A stored state, and the keys of its chunks.
    pub fn read(key: Key, text: ReadText) -> Result<(State, Vec<Key>)> {
        let manifest: Self = decode(&text(key)?).map_err(|it| it.about("a state's manifest"))?;
        let chunks = manifest.chunks();
        Ok((manifest.into_state(text)?, chunks))
    }

    pub fn chunked(state: &State, scope: &Scope) -> Encoded {
        let mut chunks = Vec::new();
        let manifest = Self::build(state, |bytes| {
            let (whole, tail) = bytes.as_chunks::<CHUNK_BYTES>();
            let keys: Vec<Key> = whole.iter().map(|chunk| scope.chunk(chunk)).collect();
            chunks.extend(keys.iter().zip(whole).map(|(&key, chunk)| (key, chunk.to_vec())));
            Stream { chunks: keys, tail: ByteBuf::from(tail) }
        });
        Encoded { manifest: encode(&manifest), chunks }
    }

    /// With nothing in chunks, as an export carries it.
    pub fn whole(state: &State) -> Self {
        Self::build(state, |bytes| Stream { chunks: Vec::new(), tail: ByteBuf::from(bytes) })
    }

    fn build(state: &State, mut stream: impl FnMut(Vec<u8>) -> Stream) -> Self {
        let Transcript { tokens, replies, chat } = &state.transcript;
        let words = |words: &[u32]| {
            Vec::from_iter(words.iter().map(|it| it.to_le_bytes())).into_flattened()
        };
        let sampling = state.sampling;
        Self {
            id: state.id,
            parent: state.parent,
            weights: state.fingerprint.weights,
            tokenizer: state.fingerprint.tokenizer,
            cache_type: state.fingerprint.cache_type.clone(),
            layout: state.fingerprint.layout.clone(),
            model_name: state.model_name.clone(),
            evaluated: state.evaluated,
            sampling: (
                sampling.temperature,
                sampling.top_p,
                sampling.top_k,
                sampling.min_p,
                sampling.frequency_penalty,
                sampling.presence_penalty,
                sampling.repetition_penalty,
            ),
            owner: state.owner.clone(),
            salt: state.salt,
            confined: state.confined,
            tokens: stream(words(tokens)),
            replies: stream(words(&Vec::from_iter(
                replies.iter().flat_map(|it| [it.start, it.end]),
            ))),
            spans: stream(pack(state.spans.iter().map(|span| (span.end, span.piece)))),
            checkpoints: stream(pack(state.checkpoints.iter().map(|at| (at.at, at.piece)))),
            keys: stream(state.keys.iter().flat_map(|key| key.0).collect()),
            chat: chat.as_ref().map(|chat| {
                let mut messages = Vec::new();
                for message in &chat.messages {
                    rmp_serde::encode::write(&mut messages, &store(message))
                        .expect("it is plain data");
                }
                let settings = encode(&(&chat.tools, &chat.template_arguments));
                (stream(messages), stream(settings))
            }),
        }
    }

    pub fn chunks(&self) -> Vec<Key> {
        let chat = self.chat.iter().flat_map(|(messages, settings)| [messages, settings]);
        let streams = [&self.tokens, &self.replies, &self.spans, &self.checkpoints, &self.keys];
        streams.into_iter().chain(chat).flat_map(|stream| stream.chunks.iter().copied()).collect()
    }

    /// Reads none of the text.
    pub fn into_pieces(self, chunk: ReadText) -> Result<Vec<PieceRef>> {
        items(&[self.spans.join(chunk)?, self.checkpoints.join(chunk)?].concat(), unpack)
    }

    /// The state of a whole manifest that a caller sent.
    pub fn into_foreign_state(self) -> Result<State, Flaw> {
        if let Some((messages, settings)) = &self.chat {
            check_foreign(&[&messages.tail, &settings.tail])?;
        }
        self.into_state(&|_| Err(malformed())).map_err(|_| UNPARSED)
    }

    pub fn into_state(self, chunk: ReadText) -> Result<State> {
        let join = |stream: Stream| stream.join(chunk);
        let chat = match self.chat {
            Some((messages, settings)) => Some(load_chat(&join(messages)?, &join(settings)?)?),
            None => None,
        };
        let transcript = Transcript {
            tokens: items(&join(self.tokens)?, |&bytes| u32::from_le_bytes(bytes))?,
            replies: items(&join(self.replies)?, |pair: &[u8; 8]| word(pair)..word(&pair[4..]))?,
            chat,
        };
        let (temperature, top_p, top_k, min_p, frequency, presence, repetition) = self.sampling;
        let body = StateBody {
            fingerprint: Fingerprint {
                weights: self.weights,
                tokenizer: self.tokenizer,
                cache_type: self.cache_type,
                layout: self.layout,
            },
            model_name: self.model_name,
            transcript,
            evaluated: self.evaluated,
            sampling: Sampling {
                temperature,
                top_p,
                top_k,
                min_p,
                frequency_penalty: frequency,
                presence_penalty: presence,
                repetition_penalty: repetition,
            },
            spans: items(&join(self.spans)?, |item| Span { end: word(item), piece: unpack(item) })?,
            checkpoints: items(&join(self.checkpoints)?, |item| Checkpoint {
                at: word(item),
                piece: unpack(item),
            })?,
            owner: self.owner,
            salt: self.salt,
            confined: self.confined,
            keys: items(&join(self.keys)?, |&bytes| PrefixKey(bytes))?,
        };
        Ok(State { id: self.id, parent: self.parent, body })
    }
}

impl Stream {
    fn join(self, chunk: ReadText) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for key in self.chunks {
            bytes.extend(chunk(key)?);
        }
        bytes.extend_from_slice(&self.tail);
        Ok(bytes)
    }
}

fn malformed() -> Error {
    UNPARSED.about("a state's manifest")
}

fn items<const N: usize, T>(bytes: &[u8], parse: impl Fn(&[u8; N]) -> T) -> Result<Vec<T>> {
    match bytes.as_chunks() {
        (items, []) => Ok(items.iter().map(parse).collect()),
        _ => Err(malformed()),
    }
}

fn word(bytes: &[u8]) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|i| bytes[i]))
}

fn pack(pieces: impl Iterator<Item = (u32, PieceRef)>) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (at, piece) in pieces {
        bytes.extend(at.to_le_bytes());
        bytes.extend(piece.id.0);
        bytes.extend(piece.bytes.to_le_bytes());
    }
    bytes
}

fn unpack(item: &[u8; PLACED_PIECE_BYTES]) -> PieceRef {
    PieceRef {
        id: PieceId(std::array::from_fn(|i| item[4 + i])),
        bytes: u64::from_le_bytes(std::array::from_fn(|i| item[36 + i])),
    }
}

fn store(message: &Message) -> StoredMessage {
    let call = |call: &ToolCall| (call.id.clone(), call.name.clone(), call.arguments.clone());
    StoredMessage {
        role: match message.role {
            Role::System => 0,
            Role::User => 1,
            Role::Assistant => 2,
            Role::Tool => 3,
        },
        content: message.content.clone(),
        name: message.name.clone(),
        reasoning: message.reasoning.clone(),
        tool_calls: message.tool_calls.iter().map(call).collect(),
        tool_call_id: message.tool_call_id.clone(),
    }
}

fn load_chat(mut stream: &[u8], settings: &[u8]) -> Result<Chat> {
    let mut messages = Vec::new();
    while !stream.is_empty() {
        let stored: StoredMessage = rmp_serde::from_read(&mut stream).map_err(|_| malformed())?;
        let call = |(id, name, arguments)| ToolCall { id, name, arguments };
        messages.push(Message {
            role: *ROLES.get(usize::from(stored.role)).ok_or_else(malformed)?,
            content: stored.content,
            name: stored.name,
            reasoning: stored.reasoning,
            tool_calls: stored.tool_calls.into_iter().map(call).collect(),
            tool_call_id: stored.tool_call_id,
        });
    }
    let (tools, template_arguments) = decode(settings).map_err(|_| malformed())?;
    Ok(Chat { messages, tools, template_arguments })
}
