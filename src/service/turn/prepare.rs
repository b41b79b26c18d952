//! Makes a planned request's prompt, and works out how its reply is sampled and read.
//!
//! A chat is rendered whole on every turn, because a template may read any message. Only its new end
//! is tokenised.

use std::iter::zip;
use std::sync::Arc;

use super::plan::{Intent, PromptPlan, TurnPlan};
use super::prompt::{Preparer, Prompt, Rendered};
use super::truncate::truncate;
use crate::domain::{Chat, Digest, ErrorKind, Result, State, Tenant};
use crate::prompt::{Reading, Spelling, Turn};
use crate::protocol::{Decoding, Guide};
use crate::service::gallery::within_limits;
use crate::service::reuse::Base;
use crate::service::{Input, ModelInfo, Service};
use crate::store::PinnedState;
use crate::sys::random_bytes;

/// More than a body can hold, and less than an export can carry of one state.
const MAX_CHAT_BYTES: usize = 48 << 20;

/// A plan whose prompt is made.
pub struct Prepared {
    pub prompt: Prompt,
    pub base: Base<PinnedState>,
    pub intent: Intent,
}

pub async fn prepare(
    service: &Service,
    tenant: &Tenant,
    plan: TurnPlan<PinnedState>,
) -> Result<Prepared> {
    let TurnPlan { mut prompt, base, dated_by, intent } = plan;
    let Intent { output, settings, .. } = &intent;
    let mut known =
        base.state().filter(|state| state.salt == settings.salt).map(PinnedState::state);
    let preparer = Preparer { continues_reply: output.continues_reply, ..Preparer::new(service) };
    if let PromptPlan::Whole(Input::Chat(chat)) = &mut prompt {
        within_limits(chat.pictures())?;
        let earlier = dated_by.as_ref().and_then(|state| state.transcript.chat.as_ref());
        preparer.model.template()?.set_date(chat, earlier);
        if let Base::Search(None) = base {
            known = most_alike(service.worker.residents(tenant), chat, settings.salt);
        }
    }
    let prompt = match prompt {
        PromptPlan::Whole(Input::Chat(chat)) if chat.bytes() > MAX_CHAT_BYTES => {
            return Err(ErrorKind::TooLarge.because(format!(
                "the conversation's messages would be over {} MiB; go on in a new one",
                MAX_CHAT_BYTES >> 20
            )));
        }
        PromptPlan::Whole(Input::Chat(chat)) if output.truncate => {
            truncate(&preparer, chat, output.max_tokens, known).await?
        }
        prompt => preparer.prepare(prompt, known).await?,
    };
    Ok(Prepared { prompt, base, intent })
}

/// The state that a chat most likely goes on from, though its request names none.
fn most_alike(states: Vec<Arc<State>>, chat: &Chat, salt: Option<Digest>) -> Option<Arc<State>> {
    let equal_messages = |state: &Arc<State>| {
        let stored = state.transcript.chat.iter().flat_map(|stored| &stored.messages);
        zip(stored, &chat.messages).filter(|(stored, sent)| stored == sent).count()
    };
    let usable = states.into_iter().filter(|state| state.salt == salt && !state.confined);
    usable.max_by_key(equal_messages)
}

/// How the reply is sampled and read. A bad format is refused even if nothing is sampled.
pub fn decoding(
    model: &ModelInfo,
    Intent { output, settings, .. }: &Intent,
    rendered: Option<&Rendered>,
) -> Result<(Decoding, Option<Guide>)> {
    let (reading, constraint) = match rendered {
        Some(Rendered { chat, text, continues }) => {
            let turn = Turn {
                chat,
                rendered: text,
                begun: chat.open_reply().filter(|_| *continues),
                choice: &output.tool_choice,
                one_call: output.one_call,
                format: &output.format,
            };
            model.template()?.expect(turn, random_bytes())?
        }
        None => (Reading::default(), output.format.constraint()?),
    };
    let parsed_tools = match &reading.spelling {
        Spelling::Foreign(format) => Some(format.tools.clone()),
        Spelling::Plain | Spelling::Own { .. } => None,
    };
    let needs_guide = constraint.is_some() || parsed_tools.is_some();
    let decoding = Decoding {
        max_tokens: output.max_tokens.unwrap_or(u32::MAX),
        sampling: settings.sampling,
        seed: output.seed.unwrap_or_else(|| u64::from_le_bytes(random_bytes())),
        logit_bias: model.generation.logit_bias(output.logit_bias.clone()),
        stop: output.stop.clone(),
        stop_tokens: output.stop_tokens.clone(),
        ignore_eos: output.ignore_eos,
        logprobs: output.logprobs,
        reading,
        guide: None,
        guesses: Vec::new(),
    };
    Ok((decoding, needs_guide.then_some(Guide { constraint, parsed_tools })))
}
