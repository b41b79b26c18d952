//! What becomes of a state that is in use, as far as this replica goes.

/// ```text
///   put --> Volatile --saved--> Stored, or is forgotten when RAM is short
///
///   put --> Probe --named--+       +--write failed--> Stranded --RAM is short--> (forgotten)
///                          v       |                     |
///   put ----------------> Queued --+ <------retried------+
///                          | written
///                          v
///                        Stored
///
///   any of them --delete--> Deleted
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Life {
    /// In RAM, and written only if it gets a name.
    Probe,
    /// In RAM, and waiting for the disk.
    Queued,
    /// In RAM after its write failed, so it lasts only while RAM has room.
    Stranded,
    /// In RAM for as long as that has room, and written only if it is saved.
    Volatile,
    /// The disk's index says how much of it is there.
    Stored,
    /// Requests that still pin it may read it, but nothing can name or find it again.
    Deleted,
}

impl Life {
    /// The one transition. A delete is final, and a state that was due to be written stays so.
    pub fn then(self, next: Self) -> Self {
        match (self, next) {
            (Self::Deleted, _) => Self::Deleted,
            (Self::Queued | Self::Stranded, Self::Probe | Self::Volatile) => Self::Queued,
            _ => next,
        }
    }
}
