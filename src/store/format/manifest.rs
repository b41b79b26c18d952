//! A state's manifest. Whatever grows with a conversation is a stream, whose chunks other states
//! share. So a turn writes a bounded amount of old text, and no manifest depends on another.

use std::cell::RefCell;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::codec::{UNPARSED, check_foreign};
use super::pictures::StoredPictures;
use super::stream::{Chunks, Stream};
use super::{Flaw, Key, ReadText, Scope, StoredOwner, decode, encode};
use crate::domain::{
    Chat, Checkpoint, Digest, Error, Fingerprint, Message, Owner, PieceId, PieceRef, PrefixKey,
    RequestId, Result, Role, Sampling, Span, State, StateBody, StateId, Timestamp, ToolCall,
    Transcript, Written,
};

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
    /// Before version 3 an anonymous request had none.
    owner: Option<StoredOwner>,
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
    #[serde(default)]
    created: Option<Timestamp>,
    #[serde(default)]
    window: Option<Stream>,
    /// When each checkpoint is written. Before version 3 all went with their state.
    #[serde(default)]
    written: Vec<u8>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pictures: Option<StoredPictures>,
}

/// A role's place in `ROLES`, content, name, reasoning, tool calls and the id of the call that it
/// answers. A call is its id, name and arguments.
type StoredMessage<Text> = (u8, Text, Option<Text>, Option<Text>, Vec<[Text; 3]>, Option<Text>);

/// A state's text, as files. Those that were read are copied as they are, never encoded again.
pub struct TextFiles {
    pub manifest: Arc<Vec<u8>>,
    pub chunks: Chunks,
}

impl TextFiles {
    pub fn of(state: &State, scope: &Scope) -> Self {
        let (manifest, chunks) = Manifest::of(state, scope);
        Self { manifest: Arc::new(encode(&manifest)), chunks }
    }

    pub fn chunk_keys(&self) -> Vec<Key> {
        self.chunks.iter().map(|(key, _)| *key).collect()
    }
}

impl Manifest {
    pub fn read(key: Key, text: ReadText) -> Result<(State, TextFiles)> {
        let file = text(key)?;
        let manifest: Self = decode(&file).map_err(|it| it.about("a state's manifest"))?;
        let chunks = RefCell::new(Vec::new());
        let state = manifest.into_state(&|key| {
            text(key).inspect(|bytes| chunks.borrow_mut().push((key, Arc::new(bytes.clone()))))
        })?;
        Ok((state, TextFiles { manifest: Arc::new(file), chunks: chunks.into_inner() }))
    }

    /// With its chunks.
    pub fn of(state: &State, scope: &Scope) -> (Self, Chunks) {
        let mut chunks = Vec::new();
        let pictures = StoredPictures::of(state, scope, &mut chunks);
        let mut cut = Vec::new();
        let manifest = Self::build(state, pictures, |bytes| Stream::cut(bytes, scope, &mut cut));
        chunks.extend(cut.into_iter().map(|(key, bytes)| (key, Arc::new(bytes))));
        (manifest, chunks)
    }

    fn build(
        state: &State,
        pictures: Option<StoredPictures>,
        mut stream: impl FnMut(Vec<u8>) -> Stream,
    ) -> Self {
        let Transcript { tokens, replies, chat, .. } = &state.transcript;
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
            owner: Some(StoredOwner(state.owner.clone())),
            created: Some(state.created),
            salt: state.salt,
            confined: state.confined,
            tokens: stream(words(tokens)),
            replies: stream(words(&Vec::from_iter(
                replies.iter().flat_map(|it| [it.start, it.end]),
            ))),
            spans: stream(pack_spans(&state.spans)),
            window: (!state.window.is_empty()).then(|| stream(pack_spans(&state.window))),
            written: state.checkpoints.iter().map(|checkpoint| checkpoint.written as u8).collect(),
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
            pictures,
        }
    }

    /// The keys of its chunks, and its pieces. None of the text is read.
    pub fn into_files(self, read: ReadText) -> Result<(Vec<Key>, Vec<PieceRef>)> {
        let chat = self.chat.iter().flat_map(|(messages, settings)| [messages, settings]);
        let streams = [&self.tokens, &self.replies, &self.spans, &self.checkpoints, &self.keys];
        let chunks: Result<Vec<_>> =
            streams.into_iter().chain(&self.window).chain(chat).map(|it| it.keys(read)).collect();
        let placed = |stream: Stream| items(&stream.join(read)?, unpack);
        let mut chunks = chunks?.concat();
        let mut pieces = placed(self.spans)?;
        pieces.extend(self.window.map(placed).transpose()?.unwrap_or_default());
        if let Some(pictures) = &self.pictures {
            chunks.extend(&pictures.files);
            pieces.extend(pictures.encodings().iter().map(|encoding| encoding.piece));
        }
        pieces.extend(placed(self.checkpoints)?);
        Ok((chunks, pieces))
    }

    /// The state of a manifest that a caller sent.
    pub fn into_foreign_state(mut self, chunk: ReadText) -> Result<State, Flaw> {
        let join = |stream: Stream| stream.join(chunk).map_err(|_| UNPARSED);
        let mut chat = None;
        if let Some((messages, settings)) = self.chat.take() {
            let runs = [join(messages)?, join(settings)?];
            check_foreign(&[&runs[0], &runs[1]])?;
            chat = Some(load_chat(&runs[0], &runs[1]).map_err(|_| UNPARSED)?);
        }
        // Its file brings every piece that it names.
        self.written.clear();
        self.into_state_with(chat, chunk).map_err(|_| UNPARSED)
    }

    pub fn into_state(mut self, chunk: ReadText) -> Result<State> {
        let chat = match self.chat.take() {
            Some((messages, settings)) => {
                Some(load_chat(&messages.join(chunk)?, &settings.join(chunk)?)?)
            }
            None => None,
        };
        self.into_state_with(chat, chunk)
    }

    fn into_state_with(self, chat: Option<Chat>, chunk: ReadText) -> Result<State> {
        let join = |stream: Stream| stream.join(chunk);
        let unknown_request = || Owner::Request(RequestId::from_random("", self.id.0));
        let mut transcript = Transcript {
            tokens: items(&join(self.tokens)?, |&bytes| u32::from_le_bytes(bytes))?,
            replies: items(&join(self.replies)?, |pair: &[u8; 8]| word(pair)..word(&pair[4..]))?,
            chat,
            loose_pictures: Vec::new(),
        };
        if let Some(pictures) = &self.pictures {
            pictures.restore(&mut transcript, chunk)?;
        }
        let spans =
            |stream| items(&join(stream)?, |item| Span { end: word(item), piece: unpack(item) });
        let mut checkpoints = items(&join(self.checkpoints)?, |item| Checkpoint {
            at: word(item),
            piece: unpack(item),
            written: Written::WithState,
        })?;
        for (checkpoint, written) in checkpoints.iter_mut().zip(self.written) {
            checkpoint.written = Written::from_repr(written).ok_or_else(malformed)?;
        }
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
            spans: spans(self.spans)?,
            window: self.window.map(spans).transpose()?.unwrap_or_default(),
            checkpoints,
            encodings: self.pictures.as_ref().map_or(Vec::new(), StoredPictures::encodings),
            owner: self.owner.map_or_else(unknown_request, |owner| owner.0),
            created: self.created.unwrap_or(Timestamp(0)),
            salt: self.salt,
            confined: self.confined,
            keys: items(&join(self.keys)?, |&bytes| PrefixKey(bytes))?,
        };
        Ok(State { id: self.id, parent: self.parent, body })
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

fn pack_spans(spans: &[Span]) -> Vec<u8> {
    pack(spans.iter().map(|span| (span.end, span.piece)))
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

fn store(message: &Message) -> StoredMessage<&str> {
    let role = ROLES.iter().position(|&role| role == message.role).expect("every role is listed");
    let calls = message.tool_calls.iter().map(|call| [&*call.id, &call.name, &call.arguments]);
    let Message { content, name, reasoning, tool_call_id, .. } = message;
    (
        role as u8,
        content,
        name.as_deref(),
        reasoning.as_deref(),
        calls.collect(),
        tool_call_id.as_deref(),
    )
}

fn load_chat(mut stream: &[u8], settings: &[u8]) -> Result<Chat> {
    let mut messages = Vec::new();
    while !stream.is_empty() {
        let stored: StoredMessage<String> =
            rmp_serde::from_read(&mut stream).map_err(|_| malformed())?;
        let (role, content, name, reasoning, calls, tool_call_id) = stored;
        let role = *ROLES.get(usize::from(role)).ok_or_else(malformed)?;
        let call = |[id, name, arguments]: [String; 3]| ToolCall { id, name, arguments };
        let tool_calls = calls.into_iter().map(call).collect();
        let message = Message::new(role, content);
        messages.push(Message { name, reasoning, tool_calls, tool_call_id, ..message });
    }
    let (tools, template_arguments) = decode(settings).map_err(|_| malformed())?;
    Ok(Chat { messages, tools, template_arguments })
}
