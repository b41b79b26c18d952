//! Names that callers choose. They are checked once, here, and never become paths.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Error, ErrorKind, KeyId, Result, StateId};

const MAX_BYTES: usize = 255;

fn check(field: &str, text: &str) -> Result<()> {
    let problem = if text.is_empty() {
        "is empty".to_owned()
    } else if text.len() > MAX_BYTES {
        format!("has {} bytes", text.len())
    } else if let Some(control) = text.chars().find(|c| c.is_control()) {
        format!("holds the control character U+{:04X}", u32::from(control))
    } else {
        return Ok(());
    };
    Err(ErrorKind::InvalidRequest.because(format!(
        "{field} {problem}; use 1 to {MAX_BYTES} bytes of text without control characters"
    )))
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $field:literal) => {
        $(#[$doc])*
        ///
        /// Outside input comes in through `parse`; serde is for what this program wrote.
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                check($field, text).map(|()| Self(text.into()))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

name!(
    /// A conversation, unique within its tenant.
    ConversationId, "conversation_id"
);
name!(
    /// A named slot beside a conversation's numbered turns.
    BranchName, "branch_name"
);
name!(
    /// One request, from its admission until its state may no longer be saved.
    RequestId, "rid"
);
name!(
    /// The boundary that no state crosses. The default is the server's own, which has no name.
    Tenant, "tenant"
);

name!(
    /// What a client calls a run of its requests. It labels their states, and orders nothing.
    SessionId,
    "session_id"
);

impl ConversationId {
    /// No caller's name can hold a control character, so the two kinds never meet.
    const HIDDEN_MARK: char = '\u{1}';
    const SESSION_MARK: &str = "\u{1}\u{2}";

    /// The hidden conversation whose head is a stored response.
    pub fn of_response(id: &RequestId) -> Self {
        Self(format!("{}{id}", Self::HIDDEN_MARK).into())
    }

    /// The hidden conversation that holds the receipt of an idempotency key.
    pub fn of_key(key: KeyId) -> Self {
        Self(format!("{0}{0}{key}", Self::HIDDEN_MARK).into())
    }

    /// The owner of a session's states. It has no ledger.
    pub fn of_session(id: &SessionId) -> Self {
        Self(format!("{}{id}", Self::SESSION_MARK).into())
    }

    pub fn session(&self) -> Option<SessionId> {
        self.0.strip_prefix(Self::SESSION_MARK).map(|name| SessionId(name.into()))
    }

    pub fn is_of_key(&self) -> bool {
        self.0.chars().nth(1) == Some(Self::HIDDEN_MARK)
    }

    pub fn is_hidden(&self) -> bool {
        self.0.starts_with(Self::HIDDEN_MARK)
    }
}

impl From<&RequestId> for ConversationId {
    fn from(rid: &RequestId) -> Self {
        Self(rid.0.clone())
    }
}

impl SessionId {
    /// Clients choose these for other servers too, so one that is no valid name goes by its hash.
    pub fn of(label: &str) -> Self {
        label
            .parse()
            .unwrap_or_else(|_| Self(blake3::hash(label.as_bytes()).to_hex().as_str().into()))
    }
}

impl BranchName {
    /// The name of a save that this branch has moved on from.
    pub fn left_at(&self, state: StateId) -> Self {
        let start = &self.0[..self.0.floor_char_boundary(MAX_BYTES - 9)];
        Self(format!("{start}@{:.8}", state.to_string()).into())
    }
}

impl RequestId {
    pub fn from_random(prefix: &str, random: [u8; 16]) -> Self {
        Self(format!("{prefix}{:032x}", u128::from_le_bytes(random)).into())
    }
}

impl Default for Tenant {
    fn default() -> Self {
        Self("".into())
    }
}
