//! Reading back what was said.

use super::catalog::Snapshots;
use crate::domain::{
    Chat, Choice, ConversationId, ErrorKind, FinishReason, Message, RequestId, Result, Role,
    SessionId, Snapshot, State, StateId, Timestamp, is_picture_token,
};
use crate::prompt::Fragment;
use crate::service::reply::Recording;
use crate::service::turn::without_instructions;
use crate::service::{Completion, Delta, Generation, History, ReuseReport};

pub struct StoredResponse {
    /// The settings that it was given, as JSON. Format version 1 has none.
    pub echo: Option<String>,
    pub generation: Generation,
    /// All that it followed, without its instructions.
    pub input: Vec<Message>,
}

impl Snapshots {
    /// A turn's chat, or else its text. With no choice, the head's.
    pub async fn read(
        &self,
        conversation: ConversationId,
        choice: Choice,
    ) -> Result<(Snapshot, Result<Chat, String>)> {
        let choice = if choice.is_empty() { Choice::HEAD } else { choice };
        let (snapshot, state) = self.pin(conversation, choice).await?;
        Ok((snapshot, self.said(&state).await?))
    }

    /// The same of a session's `chosen` state, or else of its longest recent one.
    pub async fn read_session(
        &self,
        id: SessionId,
        chosen: Option<StateId>,
    ) -> Result<(StateId, Result<Chat, String>)> {
        let state = self.in_store(move |store| store.session_state(&id, chosen)).await?;
        Ok((state.id, self.said(&state).await?))
    }

    async fn said(&self, state: &State) -> Result<Result<Chat, String>> {
        let model = self.service.model();
        Ok(match &state.transcript.chat {
            Some(chat) => Ok(chat.clone()),
            None if state.fingerprint.tokenizer == model.fingerprint.tokenizer => {
                let mut tokens = state.transcript.tokens.clone();
                tokens.retain(|&token| !is_picture_token(token));
                Err(self.service.detokenize(tokens, false).await?)
            }
            None => return Err(ErrorKind::Incompatible.because(
                "the state holds token ids of another `tokenizer` and no messages; /get_snapshot_info has the ids",
            )),
        })
    }

    pub async fn response(&self, id: &RequestId) -> Result<StoredResponse> {
        let own_id = id.clone();
        let (state, document) = self.in_store(move |store| store.response(&own_id)).await?;
        let (echo, recording) = match document {
            Some(document) => {
                Recording::decode(&document).map(|(echo, recording)| (Some(echo), recording))?
            }
            None => (None, reconstruct(id, &state)),
        };
        let mut input =
            state.transcript.chat.as_ref().map_or(&[][..], without_instructions).to_vec();
        input.pop_if(|_| !recording.completion.output_ids.is_empty());
        Ok(StoredResponse { echo, generation: recording.play(), input })
    }
}

/// What the state alone tells of the response that made it.
fn reconstruct(id: &RequestId, state: &State) -> Recording {
    let (tokens, last) = (
        &state.transcript.tokens,
        state.transcript.chat.as_ref().and_then(|chat| chat.messages.last()),
    );
    let message = last
        .filter(|it| it.role == Role::Assistant)
        .cloned()
        .unwrap_or(Message::new(Role::Assistant, ""));
    let reply = state
        .transcript
        .replies
        .last()
        .cloned()
        .unwrap_or(tokens.len() as u32..tokens.len() as u32);
    let calls = message.tool_calls.iter().enumerate().flat_map(|(index, call)| {
        [
            Fragment::ToolCall { index, id: call.id.clone(), name: call.name.clone() },
            Fragment::ToolArguments { index, text: call.arguments.clone() },
        ]
    });
    let content = Some(message.content.clone()).filter(|it| !it.is_empty()).map(Fragment::Content);
    let fragments = message
        .reasoning
        .clone()
        .map(Fragment::Reasoning)
        .into_iter()
        .chain(content)
        .chain(calls)
        .collect();
    let completion = Completion {
        rid: id.clone(),
        created: Timestamp(0),
        prompt_tokens: reply.start,
        output_ids: tokens[reply.start as usize..].to_vec(),
        logprobs: Vec::new(),
        text: message.content.clone(),
        message,
        embedding: None,
        finish: tokens
            .get(reply.end as usize)
            .map_or(FinishReason::Length, |&token| FinishReason::StopToken(token)),
        reuse: ReuseReport {
            source: None,
            reused_tokens: 0,
            computed_tokens: reply.start,
            diverged_at: None,
            miss_reason: None,
            history: History::Full,
        },
        timings: None,
        turn: None,
        truncated: None,
        others: Vec::new(),
    };
    Recording {
        deltas: vec![Delta { choice: 0, token: None, logprob: None, fragments }],
        completion,
    }
}
