//! Everything stored has one owner, so that a delete is one walk and can miss nothing.

use strum::{EnumDiscriminants, FromRepr, VariantArray};

use super::{ConversationId, KeyId, RequestId, SessionId};

/// A request's owner is the first of these that it has. Its extra choices, its abandoned prefix,
/// its stored response and its receipt all go when that owner is deleted.
#[derive(Clone, Debug, PartialEq, Eq, Hash, EnumDiscriminants)]
#[strum_discriminants(name(OwnerKind), derive(Hash, FromRepr, VariantArray), repr(u8))]
pub enum Owner {
    Conversation(ConversationId),
    Session(SessionId),
    Response(RequestId),
    Request(RequestId),
    /// The reply that is kept for repeats of an idempotency key. It has no states.
    Receipt(KeyId),
}

impl Owner {
    pub fn kind(&self) -> OwnerKind {
        self.into()
    }

    pub fn conversation(&self) -> Option<&ConversationId> {
        if let Self::Conversation(id) = self { Some(id) } else { None }
    }

    pub fn session(&self) -> Option<&SessionId> {
        if let Self::Session(id) = self { Some(id) } else { None }
    }
}

impl From<&ConversationId> for Owner {
    fn from(id: &ConversationId) -> Self {
        Self::Conversation(id.clone())
    }
}
