//! One error type, whose kind says what the caller should do next.

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// Change the request.
    InvalidRequest,
    /// Shorten the prompt, or serve a longer context.
    ContextLengthExceeded,
    /// Send the right key.
    Unauthorized,
    /// Name something that exists.
    NotFound,
    /// Rebuild the state, or serve the model that made it.
    Incompatible,
    /// Read the current state, then decide again.
    Conflict,
    /// Allow a cold start.
    ReuseUnavailable,
    /// Launch with the memory saver.
    MemorySaverDisabled,
    /// Send less.
    TooLarge,
    /// Retry after a pause: the queue is full.
    Overloaded,
    /// Rebuild or delete the state: its bytes failed their check.
    Corrupt,
    /// Use another worker, model or launch setting.
    Unsupported,
    /// Retry after a pause: something that the call needs is away.
    Unavailable,
    /// Delete something, or raise the budget.
    StorageFull,
}

impl ErrorKind {
    /// The stable name that clients match on.
    pub fn code(self) -> &'static str {
        match self {
            Self::InvalidRequest => "invalid_request",
            Self::ContextLengthExceeded => "context_length_exceeded",
            Self::Unauthorized => "unauthorized",
            Self::NotFound => "not_found",
            Self::Incompatible => "incompatible",
            Self::Conflict => "conflict",
            Self::ReuseUnavailable => "reuse_unavailable",
            Self::MemorySaverDisabled => "memory_saver_disabled",
            Self::TooLarge => "too_large",
            Self::Overloaded => "overloaded",
            Self::Corrupt => "corrupt",
            Self::Unsupported => "unsupported",
            Self::Unavailable => "unavailable",
            Self::StorageFull => "storage_full",
        }
    }

    /// An error of this kind. The message names the cause and the way out.
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}
