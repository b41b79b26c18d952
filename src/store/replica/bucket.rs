//! What the store asks of an object store. Every call blocks, and fails if it stalls. A call
//! that fails may still have taken effect.

use crate::domain::{Result, Timestamp};

/// An object's version: its ETag.
pub type Tag = String;

#[derive(Clone, Copy, Debug)]
pub enum Condition<'a> {
    Always,
    /// The object has this version, or with none is absent.
    Is(Option<&'a Tag>),
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub path: String,
    pub bytes: u64,
    pub tag: Tag,
    /// By the bucket's clock, which may count whole seconds.
    pub written: Timestamp,
}

pub trait Bucket: Send + Sync {
    fn get(&self, path: &str) -> Result<Option<(Vec<u8>, Tag)>>;
    fn head(&self, path: &str) -> Result<Option<Tag>>;
    /// Says whether the condition held.
    fn put(&self, path: &str, bytes: Vec<u8>, condition: Condition) -> Result<bool>;
    /// Up to `limit` entries of a folder that come after the path `after`, in order.
    fn list(&self, folder: &str, after: &str, limit: usize) -> Result<Vec<Entry>>;
    fn delete(&self, paths: &[String]) -> Result<()>;
    /// Drops every connection and thread.
    fn close(&self);
}
