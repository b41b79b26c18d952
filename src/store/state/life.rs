//! Where a state's bytes are, as far as this replica goes.

/// ```text
///   put --> Volatile --saved--> Stored, or is forgotten when RAM is short
///
///   put --> Probe --named--+       +--write failed--> Stranded --RAM is short--> (forgotten)
///                          v       |                     |
///   put ----------------> Queued --+ <------retried------+
///                          | written
///                          v
///                        Stored --evicted, as a head--> TextOnly <--a crash before the write--
///                          |                               | evicted, as an earlier turn
///                          +--evicted, as an earlier turn--+--> Evicted, or in a cache Absent
///
///   any of them --delete--> Deleted
/// ```
///
/// A state without a name is forgotten when it is evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    /// In RAM, and written only if it gets a name.
    Probe,
    /// In RAM, and waiting for the disk.
    Queued,
    /// In RAM after its write failed, so it lasts only while RAM has room.
    Stranded,
    /// In RAM for as long as that has room, and written only if it is saved.
    Volatile,
    /// Its text and its pieces are on disk.
    Stored,
    /// Its messages and tokens remain, but not its pieces.
    TextOnly,
    /// An automatic turn that made way. It is not listed, and its text goes once its record has.
    Evicted,
    /// A ledger names it, but this disk cannot give its text.
    Absent,
    /// Requests that still pin it may read it, but nothing can name or find it again.
    Deleted,
}
