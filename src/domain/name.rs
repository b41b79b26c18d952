//! Names that callers choose. They are checked once, here, and never become paths.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Error, ErrorKind, Result, StateId};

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
    /// A line of a conversation, other than its head.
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

impl From<&RequestId> for ConversationId {
    fn from(rid: &RequestId) -> Self {
        Self(rid.0.clone())
    }
}

impl From<&ConversationId> for RequestId {
    fn from(conversation: &ConversationId) -> Self {
        Self(conversation.0.clone())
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
    pub fn left_at(&self, turn: StateId) -> Self {
        let start = &self.0[..self.0.floor_char_boundary(MAX_BYTES - 9)];
        Self(format!("{start}@{:.8}", turn.to_string()).into())
    }

    /// The name of a turn that arrived from elsewhere, and could not have its line.
    pub fn aside(why: &str, turn: StateId) -> Self {
        Self(format!("{why}-{:.8}", turn.to_string()).into())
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
