//! Bytes that states share. They are cut into chunks where their contents say, so two streams have
//! the same chunks wherever they agree, even after different starts. A long list of chunks is a
//! stream too. So a turn stores what it adds or changes, and a bounded amount besides.

use std::sync::Arc;

use fastcdc::v2020::FastCDC;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::codec::UNPARSED;
use super::{Key, Scope};
use crate::domain::Result;

/// The least, the mean and the most bytes in a chunk.
const CHUNK_BYTES: [usize; 3] = [2 << 10, 4 << 10, 16 << 10];
const LONGEST_UNCUT_LIST: usize = 64;
/// More than a conversation's messages or tokens can take.
const MAX_BYTES: usize = 256 << 20;

/// Gives a manifest, a chunk or a page by its key.
pub type ReadText<'a> = &'a dyn Fn(Key) -> Result<Vec<u8>>;
pub type Chunks = Vec<(Key, Arc<Vec<u8>>)>;

#[derive(Serialize, Deserialize)]
pub struct Stream {
    chunks: Vec<Key>,
    tail: ByteBuf,
    /// For each of these, the bytes so far are the keys of further chunks, and this is their tail.
    #[serde(default)]
    lower_tails: Vec<ByteBuf>,
}

impl Stream {
    /// Adds the chunks that it needs to `files`.
    pub fn cut(mut bytes: Vec<u8>, scope: &Scope, files: &mut Vec<(Key, Vec<u8>)>) -> Self {
        let [least, mean, most] = CHUNK_BYTES;
        let mut lower_tails = Vec::new();
        loop {
            let cuts = FastCDC::new(&bytes, least, mean, most);
            let mut parts = Vec::from_iter(cuts.map(|cut| &bytes[cut.offset..][..cut.length]));
            // The last part ends where the bytes do, so the next turn has another.
            let tail = ByteBuf::from(parts.pop().unwrap_or_default());
            let chunks = Vec::from_iter(parts.iter().map(|part| scope.chunk(part)));
            files.extend(chunks.iter().zip(parts).map(|(&key, part)| (key, part.to_vec())));
            if chunks.len() <= LONGEST_UNCUT_LIST {
                return Self { chunks, tail, lower_tails };
            }
            lower_tails.insert(0, tail);
            bytes = chunks.iter().flat_map(|key| key.0).collect();
        }
    }

    pub fn join(self, read: ReadText) -> Result<Vec<u8>> {
        let malformed = || UNPARSED.about("a state's manifest");
        let gather = |keys: &mut dyn Iterator<Item = Key>, tail: &[u8]| {
            let mut bytes = Vec::new();
            for key in keys {
                bytes.extend(read(key)?);
                if bytes.len() > MAX_BYTES {
                    return Err(malformed());
                }
            }
            bytes.extend_from_slice(tail);
            Ok(bytes)
        };
        let mut bytes = gather(&mut self.chunks.into_iter(), &self.tail)?;
        for tail in self.lower_tails {
            let (keys, []) = bytes.as_chunks() else { return Err(malformed()) };
            bytes = gather(&mut keys.iter().copied().map(Key), &tail)?;
        }
        Ok(bytes)
    }

    /// The keys of all its chunks. Only those that hold lists are read.
    pub fn keys(&self, read: ReadText) -> Result<Vec<Key>> {
        let mut all = self.chunks.clone();
        let mut level = 0..all.len();
        for tail in [&self.tail].into_iter().chain(&self.lower_tails).take(self.lower_tails.len()) {
            let parts: Result<Vec<_>> = all[level].iter().map(|&key| read(key)).collect();
            let list = [parts?.concat(), tail.to_vec()].concat();
            let start = all.len();
            all.extend(list.as_chunks().0.iter().copied().map(Key));
            level = start..all.len();
        }
        Ok(all)
    }
}

#[test]
fn streams_that_start_differently_share_all_but_a_few_chunks_and_lists() {
    let scope = super::Vault::new(None).scope(&Default::default());
    let mut body = vec![0; 4 << 20];
    blake3::Hasher::new().finalize_xof().fill(&mut body);
    let mut stored = std::collections::HashMap::new();
    for start in ["one start", "another, which is longer"] {
        let (bytes, before) = ([start.as_bytes(), &body].concat(), stored.len());
        let mut files = Vec::new();
        let stream = Stream::cut(bytes.clone(), &scope, &mut files);
        let keys = Vec::from_iter(files.iter().map(|(key, _)| *key));
        stored.extend(files);
        assert!(before == 0 || stored.len() - before <= 4, "{before}, then {}", stored.len());
        assert!(super::encode(&stream).len() < 32 << 10 && !stream.lower_tails.is_empty());

        let read = |key| Ok(stored[&key].clone());
        let listed = stream.keys(&read).unwrap();
        assert!(listed.len() == keys.len() && keys.iter().all(|key| listed.contains(key)));
        assert!(stream.join(&read).unwrap() == bytes);
    }
}
