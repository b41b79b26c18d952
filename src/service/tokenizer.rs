//! Text to tokens and back, which each worker does for its own model.

use async_trait::async_trait;

use crate::domain::{Error, ErrorKind, Picture, Result, Stretch, Token};

#[async_trait]
pub trait Tokenizer: Send + Sync {
    /// Special tokens in the text are recognised, as templates need.
    async fn tokenize(&self, text: String, add_special: bool) -> Result<Vec<Token>>;
    async fn detokenize(&self, tokens: Vec<Token>, skip_special: bool) -> Result<String>;

    /// What the model's projector makes of a picture.
    async fn arrange(&self, _: &Picture) -> Result<Vec<Stretch>> {
        Err(blind())
    }
}

pub fn blind() -> Error {
    ErrorKind::Incompatible.because(
        "the conversation has pictures, and this model does not see; serve it with a projector, or \
         send the whole history without them",
    )
}
