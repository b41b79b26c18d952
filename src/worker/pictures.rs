//! The work on a picture that needs no slot, and is done beside the engine's thread.

use crate::domain::{Error, ErrorKind, Picture, Result, Stretch};
use crate::engine::{Model, Prepared, Projector};
use crate::protocol::{Arrange, Encode};

pub fn projector(model: &Model) -> Result<&Projector> {
    model.projector().ok_or_else(Error::internal)
}

pub fn arrange(model: &Model, Arrange { width, height }: Arrange) -> Result<Vec<Stretch>> {
    projector(model)?.arrange(width, height).map_err(refusal)
}

pub fn prepare(model: &Model, Encode { file }: Encode) -> Result<Prepared> {
    let picture = Picture::read(file.into_vec())?;
    projector(model)?.prepare(picture.width, picture.height, &picture.pixels()?).map_err(refusal)
}

fn refusal(error: anyhow::Error) -> Error {
    ErrorKind::InvalidRequest.because(format!("the projector cannot take the picture: {error:#}"))
}
