//! A model's state after some tokens. It never changes, and it names its bytes without holding them.

use std::ops::{Deref, Range};

use super::{
    Chat, Digest, ErrorKind, Owner, Picture, PieceId, PrefixKey, Result, Sampling, StateId,
    Timestamp, Token,
};

/// Whatever gives a state's bytes their meaning. A path or a name is no part of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    /// The model file's contents, and so its RoPE settings too.
    pub weights: Digest,
    pub tokenizer: Digest,
    pub cache_type: String,
    /// The engine's state version, the shape of a piece, and any RoPE factors that the context's
    /// length has chosen.
    pub layout: String,
}

impl Fingerprint {
    /// Refuses a state that this model did not make, naming the first field that differs.
    pub fn accept(&self, stored: &Self) -> Result<()> {
        let fields = |of: &Self| {
            [
                ("tokenizer", of.tokenizer.to_string()),
                ("weights", of.weights.to_string()),
                ("cache_type", of.cache_type.clone()),
                ("layout", of.layout.clone()),
            ]
        };
        match fields(self).into_iter().zip(fields(stored)).find(|(ours, theirs)| ours != theirs) {
            None => Ok(()),
            Some(((field, ours), (_, theirs))) => Err(ErrorKind::Incompatible.because(format!(
                "the state was made with another model: `{field}` is {theirs} there and {ours} here; \
                 serve the model that made it, or send `rebuild: true` to recompute it"
            ))),
        }
    }
}

/// Engine bytes that are not in the store yet.
#[derive(Clone, Debug)]
pub struct Piece {
    id: PieceId,
    bytes: Vec<u8>,
}

impl Piece {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { id: blake3::hash(&bytes).into(), bytes }
    }

    pub fn reference(&self) -> PieceRef {
        PieceRef { id: self.id, bytes: self.bytes.len() as u64 }
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PieceRef {
    pub id: PieceId,
    pub bytes: u64,
}

/// A cache's rows for the tokens up to `end`. The piece's size tells how many.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub end: u32,
    pub piece: PieceRef,
}

/// What a projector's encoder made of a picture: the rows of its tiles, as little-endian floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    /// The picture's key, which covers the projector too.
    pub key: Digest,
    pub piece: PieceRef,
}

/// A place that a model which cannot rewind can go back to, after exactly `at` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pub at: u32,
    /// The recurrent state, which may be empty. Before format 3 a window's rows came ahead of it.
    pub piece: PieceRef,
    pub written: Written,
}

/// When a checkpoint goes to the disk. Any that does not go with its state is *spare*: the state
/// may lose it, and is then replayed from an earlier one. A state *rests* when its spare
/// checkpoints leave RAM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Written {
    #[default]
    WithState = 0,
    /// Other conversations may part there.
    AtRest = 1,
    /// At rest, if it is of the last turn and no later state has gone on from that.
    IfLatest = 2,
}

impl Checkpoint {
    pub fn is_spare(&self) -> bool {
        self.written != Written::WithState
    }
}

/// What was said: enough to compute a state again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transcript {
    /// Every token, the replies' included. None once a message has been erased from `chat`.
    pub tokens: Vec<Token>,
    /// The stretches of `tokens` that were sampled, in order, each without its end-of-turn token.
    pub replies: Vec<Range<u32>>,
    /// Absent once raw text or token ids have been added, since messages no longer tell it all.
    pub chat: Option<Chat>,
    /// Without a `chat`, the pictures that `tokens` show.
    pub loose_pictures: Vec<Picture>,
}

impl Transcript {
    /// Each of its pictures once.
    pub fn pictures(&self) -> Vec<Picture> {
        Picture::distinct(self.chat.iter().flat_map(Chat::pictures).chain(&self.loose_pictures))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct StateBody {
    pub fingerprint: Fingerprint,
    pub model_name: String,
    pub transcript: Transcript,
    /// How many tokens the engine has evaluated. The last one never is: a state holds no logits.
    pub evaluated: u32,
    pub sampling: Sampling,
    /// Covers the evaluated tokens, without gaps. Empty for a model without attention.
    pub spans: Vec<Span>,
    /// Ascending. Covers the sliding window that ends at each checkpoint, if the model has one.
    pub window: Vec<Span>,
    /// Ascending; the last is at `evaluated`. Empty for a model that can rewind.
    pub checkpoints: Vec<Checkpoint>,
    /// Of its pictures, as far as they could be kept. Continuing the state needs none.
    pub encodings: Vec<Encoding>,
    pub owner: Owner,
    /// When its request arrived.
    pub created: Timestamp,
    pub salt: Option<Digest>,
    /// Imported, or computed from an import: only its own conversation may build on it.
    pub confined: bool,
    /// Where a search by prefix finds it. Empty when confined.
    pub keys: Vec<PrefixKey>,
}

impl StateBody {
    pub fn pieces(&self) -> impl Iterator<Item = PieceRef> + '_ {
        self.rows().chain(self.checkpoints.iter().map(|checkpoint| checkpoint.piece))
    }

    /// All but its spare checkpoints.
    pub fn essential_pieces(&self) -> impl Iterator<Item = PieceRef> + '_ {
        let checkpoints = self.checkpoints.iter().filter(|checkpoint| !checkpoint.is_spare());
        self.rows().chain(checkpoints.map(|checkpoint| checkpoint.piece))
    }

    pub fn spare_pieces(&self) -> impl DoubleEndedIterator<Item = PieceRef> + '_ {
        let checkpoints = self.checkpoints.iter().filter(|checkpoint| checkpoint.is_spare());
        checkpoints.map(|checkpoint| checkpoint.piece)
    }

    /// The checkpoint at `evaluated`, if that is spare.
    pub fn spare_end(&self) -> Option<PieceRef> {
        self.checkpoints.last().filter(|end| end.is_spare()).map(|end| end.piece)
    }

    fn rows(&self) -> impl Iterator<Item = PieceRef> + '_ {
        let cached = self.spans.iter().chain(&self.window).map(|span| span.piece);
        cached.chain(self.encodings.iter().map(|encoding| encoding.piece))
    }

    /// It is only what was said. A state of one token needs no pieces to be whole.
    pub fn lacks_pieces(&self) -> bool {
        self.evaluated == 0 && self.transcript.tokens.len() != 1
    }

    pub fn without_pieces(self) -> Self {
        let (spans, window, checkpoints, encodings, keys) = Default::default();
        Self { evaluated: 0, spans, window, checkpoints, encodings, keys, ..self }
    }

    /// With only these of its checkpoints, and computed as far as the last of them.
    pub fn with_checkpoints(mut self, is_kept: impl Fn(&Checkpoint) -> bool) -> Self {
        let keeps_end = self.checkpoints.last().is_none_or(&is_kept);
        self.checkpoints.retain(is_kept);
        if keeps_end {
            return self;
        }
        let end = self.checkpoints.last().map_or(0, |last| last.at);
        self.evaluated = end;
        self.spans.retain(|span| span.end <= end);
        self.window.retain(|span| span.end <= end);
        // A checkpoint that holds its own window needs no spans.
        if self.window.last().is_some_and(|last| last.end < end) {
            self.window.clear();
        }
        self
    }

    /// The engine bytes that it uses, shared or not.
    pub fn size_bytes(&self) -> u64 {
        self.pieces().map(|piece| piece.bytes).sum()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct State {
    pub id: StateId,
    /// The state that it was computed from.
    pub parent: Option<StateId>,
    pub body: StateBody,
}

impl Deref for State {
    type Target = StateBody;

    fn deref(&self) -> &StateBody {
        &self.body
    }
}
