//! The pictures of a state's manifest. Each file is one chunk, which all states that show it share.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::codec::UNPARSED;
use super::stream::Chunks;
use super::{Key, ReadText, Scope};
use crate::domain::{
    Digest, Encoding, Message, Picture, PieceId, PieceRef, Result, StateBody, Transcript,
};

#[derive(Serialize, Deserialize)]
pub struct StoredPictures {
    pub files: Vec<Key>,
    /// A message's index, a byte offset in its content, and the index of the file shown there.
    places: Vec<(u32, u32, u32)>,
    /// A picture's key, and its encoding's id and size.
    encodings: Vec<(Digest, PieceId, u64)>,
}

impl StoredPictures {
    /// Nothing for a state without pictures. Adds the chunks that it needs to `chunks`.
    pub fn of(state: &StateBody, scope: &Scope, chunks: &mut Chunks) -> Option<Self> {
        let pictures = state.transcript.pictures();
        if pictures.is_empty() && state.encodings.is_empty() {
            return None;
        }
        let indices: HashMap<_, _> = pictures.iter().map(|picture| picture.id).zip(0..).collect();
        let messages = state.transcript.chat.iter().flat_map(|chat| &chat.messages);
        let mut places = Vec::new();
        for (index, message) in (0..).zip(messages) {
            for (offset, picture) in &message.pictures {
                places.push((index, *offset as u32, indices[&picture.id]));
            }
        }
        let files = Vec::from_iter(pictures.iter().map(|picture| scope.chunk(&picture.file)));
        chunks.extend(files.iter().copied().zip(pictures.into_iter().map(|picture| picture.file)));
        let encodings = state.encodings.iter().map(|it| (it.key, it.piece.id, it.piece.bytes));
        Some(Self { files, places, encodings: encodings.collect() })
    }

    pub fn encodings(&self) -> Vec<Encoding> {
        let encoding = |&(key, id, bytes)| Encoding { key, piece: PieceRef { id, bytes } };
        self.encodings.iter().map(encoding).collect()
    }

    /// Puts them back into a transcript that has its messages.
    pub fn restore(&self, transcript: &mut Transcript, chunk: ReadText) -> Result<()> {
        let malformed = || UNPARSED.about("a state's pictures");
        let count = self.files.len().max(self.places.len());
        let mut pictures = Vec::new();
        let mut bytes = 0;
        for &key in &self.files {
            let file = chunk(key)?;
            bytes += file.len();
            Picture::check_amount(count, bytes).map_err(|_| malformed())?;
            pictures.push(Picture::read(file).map_err(|_| malformed())?);
        }
        let Some(chat) = &mut transcript.chat else {
            transcript.loose_pictures = pictures;
            return Ok(());
        };
        for &(message, offset, file) in &self.places {
            let offset = offset as usize;
            let has_room = |message: &&mut Message| {
                message.content.is_char_boundary(offset)
                    && message.pictures.last().is_none_or(|(last, _)| *last <= offset)
            };
            let message = chat.messages.get_mut(message as usize).filter(has_room);
            let (message, picture) =
                message.zip(pictures.get(file as usize)).ok_or_else(malformed)?;
            message.pictures.push((offset, picture.clone()));
        }
        Ok(())
    }
}
