//! Where a state's bytes are, as far as this replica goes.

/// ```text
///   put --> Probe --named--+       +--write failed--> Stranded --RAM is short--> (forgotten)
///                          v       |                     |
///   put ----------------> Queued --+ <------retried------+
///                          | written
///                          v
///                        Stored --evicted--> TextOnly --evicted from a cache--> Absent
///                          ^                    |
///                          +---computed again---+         any of them --delete--> Deleted
/// ```
///
/// A state without a name is forgotten where a named one becomes `TextOnly`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    /// In RAM, and written only if it gets a name.
    Probe,
    /// In RAM, and waiting for the disk.
    Queued,
    /// In RAM after its write failed, so it lasts only while RAM has room.
    Stranded,
    /// Its text and its pieces are on disk.
    Stored,
    /// Its messages and tokens remain, but not its pieces.
    TextOnly,
    /// A ledger names it, but this disk cannot give its text.
    Absent,
    /// Requests that still pin it may read it, but nothing can name or find it again.
    Deleted,
}
