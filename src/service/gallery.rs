//! The pictures that a prompt may show, and the tokens that the model's projector gives each.

use std::ops::Range;
use std::sync::Arc;

use super::tokenizer::{Tokenizer, blind};
use crate::domain::{
    Digest, Error, Picture, Result, Tiles, Token, is_picture_token, picture_tokens,
};

/// What the server knows of the model's projector.
#[derive(Clone, Copy)]
pub struct Projector {
    /// Covers its weights and its settings.
    pub digest: Digest,
    /// What each picture token adds to an encoding.
    pub row_bytes: usize,
}

#[derive(Default)]
pub struct Gallery {
    /// Each once.
    pub pictures: Vec<Picture>,
    /// Empty if the model does not see.
    tokenised: Vec<Arc<Tokenised>>,
}

pub struct Tokenised {
    pub picture: Picture,
    /// Covers all that the bits of its encoding depend on.
    pub key: Digest,
    pub tokens: Vec<Token>,
    /// The ordinary tokens before its first tile.
    lead: usize,
}

/// One place at which a prompt shows a picture.
#[derive(Clone)]
pub struct Sighting {
    pub range: Range<usize>,
    pub of: Arc<Tokenised>,
}

/// Refuses a conversation that shows too many pictures, and else gives each of them once.
pub fn within_limits<'a>(shown: impl IntoIterator<Item = &'a Picture>) -> Result<Vec<Picture>> {
    let shown = Vec::from_iter(shown);
    let pictures = Picture::distinct(shown.iter().copied());
    Picture::check_amount(shown.len(), pictures.iter().map(|picture| picture.file.len()).sum())?;
    Ok(pictures)
}

impl Gallery {
    pub async fn new(
        pictures: Vec<Picture>,
        projector: Option<Projector>,
        tokenizer: &dyn Tokenizer,
    ) -> Result<Self> {
        let mut tokenised = Vec::new();
        let Some(projector) = projector else { return Ok(Self { pictures, tokenised }) };
        for picture in pictures.iter().cloned() {
            let mut hasher = blake3::Hasher::new_keyed(&projector.digest.0);
            hasher.update(&Picture::DECODER_VERSION.to_le_bytes()).update(&picture.id.0);
            let key = hasher.finalize().into();
            let tokens = picture_tokens(key, &tokenizer.arrange(&picture).await?);
            let lead = tokens.iter().position(|&token| is_picture_token(token));
            let lead = lead.ok_or_else(Error::internal)?;
            tokenised.push(Arc::new(Tokenised { picture, key, tokens, lead }));
        }
        Ok(Self { pictures, tokenised })
    }

    pub fn tokens_of(&self, id: Digest) -> Result<&[Token]> {
        let found = self.tokenised.iter().find(|tokenised| tokenised.picture.id == id);
        found.map(|tokenised| &tokenised.tokens[..]).ok_or_else(blind)
    }

    /// Where `tokens` show the whole of one of its pictures, in order.
    pub fn sightings(&self, tokens: &[Token]) -> Vec<Sighting> {
        let mut sightings = Vec::new();
        if self.tokenised.is_empty() {
            return sightings;
        }
        let tiles = Tiles::of(tokens);
        let mut searched = 0;
        while let Some(tile) = tiles.from(searched) {
            let sighting = self.tokenised.iter().find_map(|of| {
                let start = (tile.start as usize).checked_sub(of.lead)?;
                let range = start..start + of.tokens.len();
                (tokens.get(range.clone())? == of.tokens)
                    .then(|| Sighting { range, of: of.clone() })
            });
            searched = sighting.as_ref().map_or(tile.end, |it| it.range.end as u32);
            sightings.extend(sighting);
        }
        sightings
    }

    /// Whether it can supply every picture token from `start` on.
    pub fn covers(&self, tokens: &[Token], start: usize) -> bool {
        let sightings = self.sightings(tokens);
        let sighted = sightings.iter().map(|sighting| {
            count_rows(&tokens[sighting.range.start.max(start)..sighting.range.end.max(start)])
        });
        sighted.sum::<usize>() == count_rows(&tokens[start..])
    }
}

/// The picture tokens among these.
pub fn count_rows(tokens: &[Token]) -> usize {
    tokens.iter().filter(|&&token| is_picture_token(token)).count()
}
