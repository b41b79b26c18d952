//! The words that every layer shares. Nothing here does I/O.

mod chat;
mod digest;
mod error;
mod json;
mod name;
mod owner;
mod picture;
mod reply;
mod sampling;
mod snapshot;
mod state;
mod tiles;
mod time;
mod usage;
mod vocabulary;

pub use chat::{Chat, Message, Role, Segment, ToolCall};
pub use digest::{Digest, KeyId, PieceId, PrefixKey, StateId};
pub use error::{Error, ErrorKind, Result};
pub use json::{RESERVED_KEY, parse_json};
pub use name::{BranchName, ConversationId, RequestId, SessionId, Tenant};
pub use owner::{Owner, OwnerKind};
pub use picture::Picture;
#[cfg(any(test, fuzzing))]
pub use picture::fuzz as picture_fuzz;
pub use reply::{
    Arguments, CallSyntax, ChatTraits, Constraint, Form, Onset, Part, ReplyFormat, Strings, Tag,
    Tags,
};
pub use sampling::{DraftCounts, FinishReason, Pooling, Sampling, TokenLogprob};
pub use snapshot::{Choice, Line, MAX_METADATA_BYTES, Selector, Snapshot, Tier, TurnSummary};
pub use state::{
    Checkpoint, Encoding, Fingerprint, Piece, PieceRef, Span, State, StateBody, Transcript, Written,
};
pub use tiles::{Position, Stretch, Tiles, cut_before, is_picture_token, picture_tokens};
pub use time::{Clock, Timestamp};
pub use usage::{Holding, Usage};
pub use vocabulary::{Infill, Token, TokenKind, Vocabulary};
