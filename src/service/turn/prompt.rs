//! Turns a request's input, and the stored state that it follows if any, into the whole prompt.

use std::ops::Range;
use std::sync::Arc;

use super::checkpoints::CheckpointPositions;
use super::history;
use super::plan::PromptPlan;
use super::seams::{KnownStart, known_start, seam_before};
use crate::domain::{Chat, ErrorKind, Picture, Result, State, Token, TokenKind, Transcript};
use crate::prompt::Landmarks;
use crate::service::gallery::Gallery;
use crate::service::reuse::{Fit, Resumption, shared_length};
use crate::service::tokenizer::Tokenizer;
use crate::service::{History, Input, ModelInfo, Service, blocking};
use crate::store::PinnedState;

#[derive(Clone)]
pub struct Prompt {
    pub tokens: Vec<Token>,
    /// Where `tokens` were sampled, if they come from a stored state.
    pub replies: Vec<Range<u32>>,
    /// The tokens were made from text, so a stored reply may replace those that spell it.
    pub respell: bool,
    /// Present when the reply is a chat message.
    pub rendered: Option<Rendered>,
    /// The messages, if they tell the whole prompt. They are whole even where it is truncated.
    pub chat: Option<Arc<Chat>>,
    pub gallery: Arc<Gallery>,
    pub checkpoints: CheckpointPositions,
    /// How many messages `tokens` leave out, if they were allowed to.
    pub truncated: Option<u32>,
}

/// What the reply's parser and constraint need.
#[derive(Clone)]
pub struct Rendered {
    pub chat: Arc<Chat>,
    pub text: String,
    /// The reply goes on from the chat's last message.
    pub continues: bool,
}

impl Prompt {
    /// Takes the tokens in which a state's replies were sampled, unless it has more of them already.
    pub fn adopt(&mut self, fit: &Fit) {
        if fit.tokens != self.tokens || fit.replies.len() > self.replies.len() {
            (self.tokens, self.replies) = (fit.tokens.clone(), fit.replies.clone());
        }
    }

    /// Takes the sampled tokens of the state that it starts from.
    pub fn resume(&mut self, resumption: &Resumption) {
        if let Some((candidate, _)) = &resumption.from {
            self.adopt(&candidate.fit);
        }
    }

    fn raw(tokens: Vec<Token>, respell: bool) -> Self {
        // One checkpoint before the last token lets the same prompt be sent again.
        let checkpoints = CheckpointPositions { from_start: None, from_end: vec![1] };
        Self {
            tokens,
            replies: Vec::new(),
            respell,
            rendered: None,
            chat: None,
            gallery: Arc::default(),
            checkpoints,
            truncated: None,
        }
    }
}

pub struct Preparer {
    pub model: Arc<ModelInfo>,
    pub tokenizer: Arc<dyn Tokenizer>,
    /// A chat that ends with part of a reply is left open there.
    pub continues_reply: bool,
}

impl Preparer {
    pub fn new(service: &Service) -> Self {
        let model = service.model().clone();
        Self { model, tokenizer: service.worker.tokenizer(), continues_reply: false }
    }

    /// What a chat has in common with the `known` state is not tokenised again.
    pub async fn prepare(
        &self,
        plan: PromptPlan<PinnedState>,
        known: Option<Arc<State>>,
    ) -> Result<Prompt> {
        match plan {
            PromptPlan::Whole(input) => self.whole(input, known).await,
            PromptPlan::After(state, input) => self.after(&state, input).await,
            PromptPlan::Again(state) => {
                let mut prompt = self.again(&state).await?;
                // Other conversations that are computed again may share its system prompt.
                if let Some(chat) = prompt.chat.clone().filter(|_| self.model.plans_checkpoints())
                    && let Ok(fresh) = self.chat(chat, None).await
                {
                    prompt.checkpoints.from_start = fresh.checkpoints.from_start;
                }
                Ok(prompt)
            }
        }
    }

    async fn whole(&self, input: Input, known: Option<Arc<State>>) -> Result<Prompt> {
        match input {
            Input::Tokens(tokens) => {
                self.model.vocabulary.check(&tokens).map(|()| Prompt::raw(tokens, false))
            }
            Input::Text(text) => Ok(Prompt::raw(self.tokenize(text, true).await?, true)),
            Input::Chat(chat) => self.chat(chat.into(), known).await,
        }
    }

    async fn after(&self, state: &State, input: Input) -> Result<Prompt> {
        let mut prompt = self.again(state).await?;
        let (added, rendered) = match input {
            Input::Chat(chat) => {
                let continues = self.continues(&chat);
                let text = self.model.template()?.render_continuation(&chat, continues)?;
                prompt.gallery = self
                    .gallery(prompt.gallery.pictures.iter().chain(chat.pictures()).collect())
                    .await?;
                let tokens = self.tokenize_rendered(&text, &prompt.gallery).await?;
                (tokens, Some(Rendered { chat: chat.into(), text, continues }))
            }
            Input::Text(text) => (self.tokenize(text, false).await?, None),
            Input::Tokens(tokens) => (self.model.vocabulary.check(&tokens).map(|()| tokens)?, None),
        };
        let ends_turn = |token: &Token| self.model.vocabulary.kind(*token) == TokenKind::EndOfTurn;
        if rendered.is_some() && added.first().is_some_and(ends_turn) {
            prompt.tokens.pop_if(|last| ends_turn(last));
        }
        prompt.tokens.extend(added);
        Ok(Prompt { rendered, chat: None, ..prompt })
    }

    /// The prompt that computes `state` again. Its messages are used if it has no tokens, or
    /// those of another tokenizer or projector.
    async fn again(&self, state: &State) -> Result<Prompt> {
        let Transcript { mut tokens, mut replies, chat, .. } = state.transcript.clone();
        let gallery = self.gallery(state.transcript.pictures().iter().collect()).await?;
        let has_stale_pictures = self.model.sees() && chat.is_some() && !gallery.covers(&tokens, 0);
        if tokens.is_empty()
            || has_stale_pictures
            || state.fingerprint.tokenizer != self.model.fingerprint.tokenizer
        {
            let messages = chat.as_ref().ok_or_else(|| {
                ErrorKind::Incompatible.because(
                    "the state holds token ids of another `tokenizer` and no messages, so it \
                     cannot be rebuilt",
                )
            })?;
            tokens = self
                .tokenize_rendered(&self.model.template()?.render(messages, false)?, &gallery)
                .await?;
            replies.clear();
        }
        Ok(Prompt { replies, chat: chat.map(Arc::new), gallery, ..Prompt::raw(tokens, false) })
    }

    /// Whether a request that may be either is the whole history or follows `state`.
    pub async fn guess(&self, state: &State, input: &Input) -> Result<History> {
        let sent = match input {
            Input::Chat(chat) => {
                return Ok(history::guess(state.transcript.chat.as_ref(), &chat.messages));
            }
            raw => self.whole(raw.clone(), None).await?.tokens,
        };
        // The first prompt's last token may merge with the reply's first.
        let first = state.transcript.replies.first();
        let opening = first.map_or(state.evaluated, |reply| reply.start.saturating_sub(1));
        let repeats = shared_length(&sent, &state.transcript.tokens) >= opening.max(1) as usize;
        Ok(if repeats { History::Full } else { History::Append })
    }

    pub async fn chat(&self, chat: Arc<Chat>, known: Option<Arc<State>>) -> Result<Prompt> {
        let (model, continues) = (self.model.clone(), self.continues(&chat));
        let gallery = self.gallery(chat.pictures().collect()).await?;
        let own_gallery = gallery.clone();
        let (chat, text, landmarks, known) = blocking(move || {
            let template = model.template()?;
            let text = template.render_prompt(&chat, continues)?;
            model.check_text_length(&text)?;
            let landmarks = model.plans_checkpoints().then(|| template.landmarks(&chat, &text));
            let known = known
                .filter(|it| it.fingerprint == model.fingerprint && it.transcript.chat.is_some());
            let known = known.and_then(|it| {
                known_start(
                    &it.transcript,
                    &text,
                    &model.vocabulary,
                    &own_gallery,
                    &template.escaper,
                )
            });
            Ok((chat, text, landmarks, known))
        })
        .await?;
        let KnownStart { mut tokens, mut replies, offset } = known.unwrap_or_default();
        let rest = self.tokenize_rendered(&text[offset..], &gallery).await?;
        match tokens.pop() {
            Some(seam) if rest.first() != Some(&seam) => {
                tokens = self.tokenize_rendered(&text, &gallery).await?;
                replies.clear();
            }
            _ => tokens.extend(rest),
        }
        // How many of the tokens the text before `end` shares, if they meet at `(index, start)`.
        let position = async |(index, start): (usize, usize), end: usize| {
            let before =
                self.tokenize_rendered(&text[start..text.floor_char_boundary(end)], &gallery);
            before.await.map(|before| (index + shared_length(&before, &tokens[index..])) as u32)
        };
        let mut checkpoints = CheckpointPositions::default();
        if let Some(Landmarks { system_end, notes_end, last_message_start, last_message_end }) =
            landmarks
        {
            if let Some(offset) = system_end {
                checkpoints.from_start = Some(position((0, 0), offset).await?);
            }
            let end = last_message_end.unwrap_or(text.len());
            for offset in notes_end.into_iter().chain(last_message_start).chain([end]) {
                let seam = seam_before(offset, &text, &tokens, &self.model.vocabulary, &gallery)
                    .unwrap_or_default();
                checkpoints
                    .from_end
                    .push((tokens.len() as u32 - position(seam, offset).await?).max(1));
            }
        }
        let rendered = Some(Rendered { chat: chat.clone(), text, continues });
        Ok(Prompt {
            chat: Some(chat),
            replies,
            rendered,
            gallery,
            checkpoints,
            ..Prompt::raw(tokens, true)
        })
    }

    fn continues(&self, chat: &Chat) -> bool {
        self.continues_reply && chat.open_reply().is_some()
    }

    async fn gallery(&self, shown: Vec<&Picture>) -> Result<Arc<Gallery>> {
        self.model.gallery(&*self.tokenizer, shown).await
    }

    async fn tokenize_rendered(&self, text: &str, gallery: &Gallery) -> Result<Vec<Token>> {
        self.model.check_text_length(text)?;
        self.model.tokenize_rendered(&*self.tokenizer, text, gallery).await
    }

    async fn tokenize(&self, text: String, add_special: bool) -> Result<Vec<Token>> {
        self.model.check_text_length(&text)?;
        self.model.tokenize(&*self.tokenizer, text, add_special).await
    }
}
