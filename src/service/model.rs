//! What the server knows of its model. It is learnt from the first worker and never changes.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;

use crate::config::{Config, ProjectorChoice};
use crate::domain::{
    ChatTraits, Checkpoint, Error, ErrorKind, Fingerprint, Infill, Picture, Pooling, Result, Span,
    StateBody, Token, Vocabulary, is_picture_token,
};
use crate::layout::{Footprint, Layout};
use crate::model::{AddedTokens, GenerationConfig, ModelFile};
use crate::prompt::{Escaper, Template, split_at_mark};
use crate::protocol::Ready;
use crate::service::blocking;
use crate::service::gallery::{Gallery, Projector, within_limits};
use crate::service::tokenizer::Tokenizer;
use crate::supervisor::is_cache_unrotated;
use crate::sys::read_text;

pub struct ModelInfo {
    pub served_name: String,
    pub path: String,
    pub model_type: String,
    pub architectures: Vec<String>,
    pub generation: GenerationConfig,
    pub context_length: u32,
    pub vocabulary: Arc<Vocabulary>,
    pub infill: Option<Infill>,
    /// Present if the model sees.
    pub(super) projector: Option<Projector>,
    /// An error for a model whose embeddings cannot be made here.
    pub(super) pooling: Result<Pooling>,
    pub(super) fingerprint: Fingerprint,
    pub(super) layout: Layout,
    pub(super) footprint: Footprint,
    pub(super) most_checkpoints: usize,
    pub(super) checkpoint_step: u32,
    /// A model without a usable template still serves everything but chat.
    pub(super) template: Result<Template>,
    pub(super) added_tokens: Option<AddedTokens>,
    pub(super) longest_token_bytes: usize,
}

/// The text of `--chat-template`.
pub(super) fn chosen_template(config: &Config) -> anyhow::Result<Option<String>> {
    let read = |path| read_text(path).with_context(|| unusable(path));
    config.model.chat_template.as_deref().map(read).transpose()
}

pub(super) fn template(
    config: &Config,
    source: &str,
    traits: &ChatTraits,
    vocabulary: &Vocabulary,
) -> Result<Template> {
    let mut template = Template::new(source, traits)?;
    if !config.model.trust_special_tokens {
        template.escaper = Escaper::new(vocabulary);
    }
    Ok(template)
}

/// One that was only found must not keep a model from being served.
fn projector(
    config: &Config,
    file: &ModelFile,
    ready: &Ready,
) -> anyhow::Result<Option<Projector>> {
    let Some((file, row_bytes)) = file.projector.as_ref().zip(ready.encoded_row_bytes.clone())
    else {
        return Ok(None);
    };
    let row_bytes =
        row_bytes.with_context(|| format!("cannot use the projector {}", file.path.display()));
    match row_bytes {
        Ok(row_bytes) => {
            tracing::info!(projector = ?file.path, "the model sees pictures");
            Ok(Some(Projector { digest: file.digest, row_bytes }))
        }
        Err(error) if config.model.projector == ProjectorChoice::Find => {
            tracing::warn!("the model is served without pictures: {error:#}");
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

fn unusable(template: &Path) -> String {
    format!("cannot use --chat-template {}", template.display())
}

impl ModelInfo {
    pub(super) fn new(config: &Config, file: ModelFile, ready: Ready) -> anyhow::Result<Self> {
        let projector = projector(config, &file, &ready)?;
        let source = ready.chat_template.unwrap_or_default();
        let template = template(config, &source, &ready.chat_traits, &ready.vocabulary);
        if let (Err(error), Some(path)) = (&template, &config.model.chat_template) {
            return Err(error.clone()).with_context(|| unusable(path));
        }
        if let Some(AddedTokens { before, after }) = &file.added_tokens {
            ready
                .vocabulary
                .check(&[&before[..], after].concat())
                .context("the tokenizer adds a token that the model lacks")?;
        }
        Ok(Self {
            served_name: config.model.served_name.clone(),
            path: config.model.path.clone(),
            model_type: file.model_type,
            architectures: file.architectures,
            generation: file.generation,
            infill: ready.infill,
            projector,
            pooling: file.pooling,
            added_tokens: file.added_tokens,
            context_length: ready.sizes.context_length,
            longest_token_bytes: ready.vocabulary.longest_spelling(),
            vocabulary: Arc::new(ready.vocabulary),
            fingerprint: Fingerprint {
                weights: file.weights,
                tokenizer: file.tokenizer,
                cache_type: match config.engine.cache_type.name() {
                    quantised if quantised.starts_with('q') && is_cache_unrotated() => {
                        format!("{quantised} unrotated")
                    }
                    name => name.to_owned(),
                },
                layout: match &ready.rope_factors {
                    Some(factors) => format!("{} {factors}", ready.layout.describe()),
                    None => ready.layout.describe(),
                },
            },
            layout: ready.layout,
            footprint: ready.footprint,
            most_checkpoints: ready.sizes.most_checkpoints,
            checkpoint_step: ready.sizes.checkpoint_step,
            template,
        })
    }

    /// Whether a chat may have pictures.
    pub fn sees(&self) -> bool {
        self.projector.is_some()
    }

    pub(super) fn template(&self) -> Result<&Template> {
        self.template.as_ref().map_err(Clone::clone)
    }

    /// Whether the server says where in a prompt checkpoints are taken. SGLang chooses by itself.
    pub(super) fn plans_checkpoints(&self) -> bool {
        !self.layout.rewinds() && self.most_checkpoints > 0
    }

    /// The tokens of a text that is no chat.
    pub(super) async fn tokenize(
        &self,
        tokenizer: &dyn Tokenizer,
        text: String,
        add_special: bool,
    ) -> Result<Vec<Token>> {
        match self.added_tokens.as_ref().filter(|_| add_special) {
            Some(AddedTokens { before, after }) => {
                Ok([&before[..], &tokenizer.tokenize(text, false).await?, after].concat())
            }
            None => tokenizer.tokenize(text, add_special).await,
        }
    }

    /// `shown` has each picture as often as the conversation shows it.
    pub(super) async fn gallery(
        &self,
        tokenizer: &dyn Tokenizer,
        shown: Vec<&Picture>,
    ) -> Result<Arc<Gallery>> {
        Gallery::new(within_limits(shown)?, self.projector, tokenizer).await.map(Arc::new)
    }

    /// The tokens of what the template printed.
    pub(super) async fn tokenize_rendered(
        self: &Arc<Self>,
        tokenizer: &dyn Tokenizer,
        mut text: &str,
        gallery: &Gallery,
    ) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        while let Some((before, id, after)) = split_at_mark(text) {
            tokens.extend(self.tokenize_escaped(tokenizer, before).await?);
            tokens.extend(gallery.tokens_of(id)?);
            text = after;
        }
        tokens.extend(self.tokenize_escaped(tokenizer, text).await?);
        Ok(tokens)
    }

    async fn tokenize_escaped(
        self: &Arc<Self>,
        tokenizer: &dyn Tokenizer,
        text: &str,
    ) -> Result<Vec<Token>> {
        let (model, has_escapes) = (self.clone(), Escaper::has_escapes(text));
        let tokens = tokenizer.tokenize(text.to_owned(), false).await?;
        if !has_escapes {
            return Ok(tokens);
        }
        blocking(move || Ok(model.template()?.escaper.unescape(tokens, &model.vocabulary))).await
    }

    /// Refuses at once what would take long to tokenise and then be refused.
    pub(super) fn check_text_length(&self, text: &str) -> Result<()> {
        if text.len() > self.longest_token_bytes * self.context_length as usize {
            return Err(self.too_long(
                text.len().div_ceil(self.longest_token_bytes),
                0,
                ", going by its bytes alone",
            ));
        }
        Ok(())
    }

    /// `room` is the number of tokens that must fit after the prompt.
    pub(super) fn check_prompt_length(&self, tokens: usize, room: u32) -> Result<()> {
        let empty = "the prompt is empty; send at least one token";
        match tokens {
            0 => Err(ErrorKind::InvalidRequest.because(empty)),
            _ if tokens + room as usize <= self.context_length as usize => Ok(()),
            _ => Err(self.too_long(tokens, room, "")),
        }
    }

    /// Agents and frameworks know an overflow by how this begins, and then shorten their history.
    fn too_long(&self, tokens: usize, room: u32, note: &str) -> Error {
        let context = self.context_length;
        ErrorKind::ContextLengthExceeded.because(format!(
            "prompt is too long: {tokens} tokens > {} maximum{note}; the context holds {context} \
             tokens of prompt and reply; shorten it, or raise --context-length",
            context - room
        ))
    }

    /// Checks an imported state, and says whether to take its pieces. With `rebuild`, another
    /// model's are left out, where they would be refused.
    pub(super) fn accept_import(
        &self,
        state: &StateBody,
        has_pieces: bool,
        rebuild: bool,
    ) -> Result<bool> {
        if state.fingerprint.tokenizer == self.fingerprint.tokenizer {
            let mut tokens = state.transcript.tokens.clone();
            tokens.retain(|&token| !is_picture_token(token));
            self.vocabulary.check(&tokens)?;
        }
        match has_pieces.then(|| self.check_pieces(state)) {
            Some(Err(error)) if rebuild && error.kind != ErrorKind::InvalidRequest => Ok(false),
            checked => checked.transpose().map(|_| has_pieces),
        }
    }

    /// The spans of the window that ends at a checkpoint, and the rows of it that the checkpoint
    /// holds instead. Nothing, if this model could not have made them.
    pub(super) fn window_of<'a>(
        &self,
        state: &'a StateBody,
        checkpoint: &Checkpoint,
    ) -> Option<(&'a [Span], u32)> {
        match self.layout.window_cells(checkpoint.at, checkpoint.piece.bytes as usize)? {
            0 => Some((self.footprint.window.spans_at(&state.window, checkpoint.at)?, 0)),
            rows => Some((&[], rows)),
        }
    }

    /// Whether this model could have made a state. Its pieces are then pure payload of the right
    /// sizes, which the engine can take whatever their bits.
    pub(super) fn check_pieces(&self, state: &StateBody) -> Result<()> {
        self.fingerprint.accept(&state.fingerprint)?;
        if !self.layout.is_understood() {
            return Err(ErrorKind::Unsupported
                .because("this model's state cannot be validated, so none is imported"));
        }
        let row = self.layout.token_bytes() as u64;
        let covered = state.spans.iter().try_fold(0, |start, span| {
            (span.end > start && span.piece.bytes == u64::from(span.end - start) * row)
                .then_some(span.end)
        });
        let last_checkpoint = state.checkpoints.last().map_or(0, |checkpoint| checkpoint.at);
        let fits = (state.evaluated as usize) < state.transcript.tokens.len()
            && covered == Some(if row == 0 { 0 } else { state.evaluated })
            && last_checkpoint == if self.layout.rewinds() { 0 } else { state.evaluated }
            && state.window.iter().all(|span| self.footprint.window.rows_of(span).is_some())
            && state.checkpoints.iter().all(|it| it.at > 0 && self.window_of(state, it).is_some());
        let misfit = "the file's pieces do not have the sizes of this model's state";
        fits.then_some(()).ok_or_else(|| ErrorKind::InvalidRequest.because(misfit))
    }
}
