//! One error type, whose kind says what the caller should do next.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr, VariantNames,
)]
#[strum(serialize_all = "snake_case")]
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
    /// Report it: the server has a fault, and a retry would meet it again.
    Internal,
}

impl ErrorKind {
    /// The stable name that clients match on.
    pub fn code(self) -> &'static str {
        self.into()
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

impl Error {
    /// What is stored cannot be read now, though it may well exist.
    pub fn is_damage_or_outage(&self) -> bool {
        matches!(self.kind, ErrorKind::Corrupt | ErrorKind::Unavailable)
    }

    /// For a panic, whose message may hold what the caller must not see.
    pub fn internal() -> Self {
        ErrorKind::Internal.because("the server failed on this request; its log has the cause")
    }
}
