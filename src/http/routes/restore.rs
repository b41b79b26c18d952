//! Restoring a snapshot, alone or to generate from it.

use axum::extract::State;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{apply, json_bytes};
use crate::domain::{ConversationId, RequestId, Vocabulary};
use crate::http::body::{Call, request};
use crate::http::error::{ApiError, ApiResult};
use crate::http::wire::logprobs::{
    ChatLogprobs, LogprobFields, SglangLogprobFields, SglangLogprobs,
};
use crate::http::wire::messages::{AssistantMessage, ChatFields};
use crate::http::wire::parts::Intake;
use crate::http::wire::record::Place;
use crate::http::wire::refused;
use crate::http::wire::report::{Reuse, finish_reason};
use crate::http::wire::sampling::SamplingParams;
use crate::http::wire::timings::Timings;
use crate::http::wire::tools::ToolChoiceFields;
use crate::http::wire::turn::{ChoiceFields, ConversationFields, GuardFields};
use crate::service::{self, Completion, Input, Output, Service, Snapshots};

#[derive(Deserialize, ToSchema)]
struct RestoreFields {
    /// Generate from the snapshot. Otherwise it becomes the head, and waits for the next request.
    create_new_request: Option<bool>,
    /// Recompute an incompatible or damaged state.
    rebuild: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct ContinuationFields {
    /// Tokens that follow the snapshot, used as given. Or give `messages` or `text`, or nothing.
    continuation_ids: Option<Vec<u32>>,
    text: Option<String>,
    /// Absent: until the model stops or the context is full.
    max_new_tokens: Option<u32>,
    /// Temperature and the like are the snapshot's unless given here.
    sampling_params: Option<SamplingParams>,
}

request!(Continuation { own: ContinuationFields, chat: ChatFields, tools: ToolChoiceFields });

request!(RestoreRequest {
    conversation: ConversationFields,
    choice: ChoiceFields, guard: GuardFields,
    own: RestoreFields,
    continuation: Continuation,
    chat_logprobs: LogprobFields,
    sglang_logprobs: SglangLogprobFields,
} refusing refused::GENERATION, refused::NO_SUFFIX, refused::NEW_REPLY, refused::ONE_CHOICE, refused::NO_TRUNCATION, refused::RESTORE);

impl Continuation {
    fn given_inputs(&self) -> Vec<&'static str> {
        let inputs = [
            (
                "continuation_ids",
                self.own.continuation_ids.as_ref().is_some_and(|ids| !ids.is_empty()),
            ),
            ("messages", self.chat.messages.as_ref().is_some_and(|messages| !messages.is_empty())),
            ("text", self.own.text.as_ref().is_some_and(|text| !text.is_empty())),
        ];
        inputs.into_iter().filter_map(|(field, given)| given.then_some(field)).collect()
    }

    fn expect_none(&self) -> ApiResult<()> {
        let limit = self.own.max_new_tokens.map(|_| "max_new_tokens");
        let given = self.given_inputs().first().copied().or(limit);
        let problem = "nothing is generated without `create_new_request: true`";
        given.map_or(Ok(()), |field| Err(ApiError::invalid(field, problem)))
    }

    fn read(self, logprobs: Option<u32>, sees: bool) -> ApiResult<(Input, Output)> {
        let input = match self.given_inputs()[..] {
            [first, second, ..] => {
                return Err(ApiError::invalid(
                    first,
                    format_args!("give this or `{second}`, not both"),
                ));
            }
            ["messages"] => Input::Chat(self.chat.read(&mut Intake::new(sees))?),
            ["text"] => Input::Text(self.own.text.unwrap_or_default()),
            _ => Input::Tokens(self.own.continuation_ids.unwrap_or_default()),
        };
        let one_call = self.tools.one_call();
        let tool_choice =
            self.tools.choice(if let Input::Chat(chat) = &input { &chat.tools } else { &[] })?;
        let output = self.own.sampling_params.unwrap_or_default().output()?;
        let max_tokens = self.own.max_new_tokens.or(output.max_tokens);
        Ok((input, Output { max_tokens, logprobs, tool_choice, one_call, ..output }))
    }
}

/// Restore a snapshot
///
/// With `create_new_request`, generates from it and leaves it unchanged. Without, loads and checks
/// it, makes it the head, and stages it for the next request with this `rid` or conversation.
/// That request's repeated system prompt is dropped. After a minute, a `rid` works only if it is the
/// conversation's name, on a replica that has seen the restore.
#[utoipa::path(
    post, path = "/restore_snapshot", tag = "Snapshots",
    request_body(content = RestoreRequest, example = json!({
        "conversation_id": "demo", "create_new_request": true,
        "messages": [{"role": "user", "content": "What is my name?"}], "max_new_tokens": 16
    })),
    responses((status = 200, description = "The state was loaded.", body = Restored))
)]
pub async fn restore(
    State(service): State<Service>,
    Call(caller, body): Call<RestoreRequest>,
) -> ApiResult<Response> {
    let (snapshots, first) = Snapshots::claim(&service, caller.tenant, caller.key).await?;
    if let Some(first) = first {
        if let (Ok(Staged { conversation_id, state_id, rid }), false) =
            (serde_json::from_slice(&first), body.own.create_new_request == Some(true))
        {
            snapshots.stage_again(conversation_id, state_id.parse()?, &rid).await?;
        }
        return Ok(json_bytes(first));
    }
    apply(snapshots, async move |snapshots| {
        let (conversation, rid) = body.conversation.names()?;
        let chat_logprobs = body.chat_logprobs.wanted()?;
        let continuation = match body.own.create_new_request {
            Some(true) => {
                let logprobs = chat_logprobs.max(body.sglang_logprobs.wanted()?);
                let (input, output) = body.continuation.read(logprobs, service.model().sees())?;
                Some((input, Output { memory: caller.reply_memory, ..output }))
            }
            _ => body.continuation.expect_none().map(|()| None)?,
        };
        let (choice, if_state, rebuild) =
            (body.choice.choice()?, body.guard.state()?, body.own.rebuild);
        let request =
            service::RestoreRequest { rid, conversation, choice, if_state, rebuild, continuation };
        let restored = snapshots.restore(request).await?;

        let snapshot = restored.snapshot;
        let state_id = restored.head.to_string();
        let rebuilt = restored.reuse.miss_reason == Some(service::MissReason::Rebuilt);
        let vocabulary = &snapshots.service.model().vocabulary;
        let generated =
            |done| Continued::of(done, vocabulary, chat_logprobs.is_some(), &body.sglang_logprobs);
        Ok(Restored {
            success: true,
            rid: restored.rid.to_string(),
            place: Place::new(&snapshot.conversation, &snapshot.selector),
            snapshot_id: snapshot.snapshot_id,
            state_id,
            token_count: snapshot.token_count,
            generated: restored.completion.map(generated).unwrap_or_default(),
            reuse: restored.reuse.into(),
            restore_time_ms: restored.restore_time.as_secs_f64() * 1e3,
            mamba_pool_idx: None,
            message: format!(
                "{} {}",
                if rebuilt { "rebuilt" } else { "restored" },
                snapshot.selector
            ),
        })
    })
    .await
}

/// What a repeat reads of the first reply.
#[derive(Deserialize)]
struct Staged {
    conversation_id: ConversationId,
    state_id: String,
    rid: RequestId,
}

#[derive(Serialize, ToSchema)]
pub struct Restored {
    success: bool,
    rid: String,
    /// The snapshot that was restored.
    #[serde(flatten)]
    place: Place,
    snapshot_id: String,
    /// The conversation's head after this call.
    state_id: String,
    /// The restored length.
    token_count: u32,
    #[serde(flatten)]
    generated: Continued,
    reuse: Reuse,
    restore_time_ms: f64,
    /// Always null. Engram's clients expect the field.
    mamba_pool_idx: Option<u32>,
    message: String,
}

/// Null or absent unless `create_new_request` was set.
#[derive(Default, Serialize, ToSchema)]
struct Continued {
    output_ids: Option<Vec<u32>>,
    /// The reply as the model wrote it.
    output_text: Option<String>,
    /// The same, with reasoning and tool calls set apart.
    #[serde(skip_serializing_if = "Option::is_none")]
    output_message: Option<AssistantMessage>,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<ChatLogprobs>,
    #[serde(flatten)]
    sglang_logprobs: Option<SglangLogprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
}

impl Continued {
    fn of(
        completion: Completion,
        vocabulary: &Vocabulary,
        chat_logprobs: bool,
        sglang: &SglangLogprobFields,
    ) -> Self {
        Self {
            finish_reason: Some(finish_reason(&completion)),
            logprobs: chat_logprobs.then(|| ChatLogprobs::new(vocabulary, &completion.logprobs)),
            sglang_logprobs: sglang.report(vocabulary, &completion.logprobs),
            timings: Timings::of(&completion),
            output_ids: Some(completion.output_ids),
            output_text: Some(completion.text),
            output_message: Some(completion.message.into()),
        }
    }
}
