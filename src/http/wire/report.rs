//! What every generation says of itself: why it ended, what it used and what it reused.

use serde::Serialize;
use utoipa::ToSchema;

use super::timings::Timings;
use crate::domain::{FinishReason, Tier};
use crate::service::{Completion, ReuseReport};

#[derive(Clone, Serialize, ToSchema)]
pub struct Report {
    reuse: Reuse,
    /// Absent for a list of prompts.
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Timings>,
    #[serde(skip_serializing_if = "Option::is_none")]
    conversation_id: Option<String>,
    /// The state that this turn ended with, for `if_state`.
    #[serde(skip_serializing_if = "Option::is_none")]
    state_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    turn_number: Option<u32>,
    /// With `truncation: "auto"`: how many of the oldest messages the prompt left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    truncated_messages: Option<u32>,
}

impl Report {
    pub fn of(completion: &Completion) -> Self {
        let turn = completion.turn.as_ref();
        Self {
            reuse: completion.reuse.into(),
            timings: Timings::of(completion),
            conversation_id: turn.map(|turn| turn.conversation.to_string()),
            state_id: turn.map(|turn| turn.state_id.to_string()),
            turn_number: turn.map(|turn| turn.turn_number),
            truncated_messages: completion.truncated,
        }
    }

    /// One report for several prompts: their sums, the slowest source and the first miss.
    pub fn of_batch(completions: &[Completion]) -> Option<Self> {
        if let [only] = completions {
            return Some(Self::of(only));
        }
        let reuse = completions.iter().map(|completion| completion.reuse).reduce(|sum, next| {
            ReuseReport {
                source: sum.source.max(next.source),
                reused_tokens: sum.reused_tokens + next.reused_tokens,
                computed_tokens: sum.computed_tokens + next.computed_tokens,
                diverged_at: None,
                miss_reason: sum.miss_reason.or(next.miss_reason),
                history: sum.history,
            }
        })?;
        Some(Self {
            reuse: reuse.into(),
            timings: None,
            conversation_id: None,
            state_id: None,
            turn_number: None,
            truncated_messages: None,
        })
    }
}

/// How much of the prompt came from a stored state, and why not more.
#[derive(Clone, Serialize, ToSchema)]
pub struct Reuse {
    /// `resident`, `ram`, `disk`, `remote` or `none`.
    source: &'static str,
    reused_tokens: u32,
    computed_tokens: u32,
    /// The first prompt token that differs from the closest stored state.
    diverged_at: Option<u32>,
    /// `no_state`, `diverged`, `no_checkpoint`, `evicted`, `incompatible`, `damaged`, `unreachable`,
    /// `not_stored`, `disabled` or `rebuilt`. Null when a whole state was reused.
    miss_reason: Option<&'static str>,
    /// `full` or `append`: how the request was read.
    history: &'static str,
}

impl From<ReuseReport> for Reuse {
    fn from(report: ReuseReport) -> Self {
        Self {
            source: report.source.map_or("none", Tier::name),
            reused_tokens: report.reused_tokens,
            computed_tokens: report.computed_tokens,
            diverged_at: report.diverged_at,
            miss_reason: report.miss_reason.map(Into::into),
            history: report.history.into(),
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Usage {
    prompt_tokens: u32,
    completion_tokens: u32,
    total_tokens: u32,
    prompt_tokens_details: CachedTokens,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct CachedTokens {
    pub cached_tokens: u32,
}

impl Usage {
    pub fn of<'a>(completions: impl IntoIterator<Item = &'a Completion>) -> Self {
        let (mut prompt_tokens, mut completion_tokens, mut cached_tokens) = (0, 0, 0);
        for completion in completions {
            prompt_tokens += completion.prompt_tokens;
            completion_tokens +=
                completion.choices().map(|it| it.output_ids.len() as u32).sum::<u32>();
            cached_tokens += completion.reuse.reused_tokens;
        }
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: CachedTokens { cached_tokens },
        }
    }
}

/// OpenAI's name for it, and SGLang's where OpenAI has none.
pub fn finish_reason(completion: &Completion) -> &'static str {
    match completion.finish {
        FinishReason::StopToken(_) if !completion.message.tool_calls.is_empty() => "tool_calls",
        FinishReason::StopToken(_) | FinishReason::StopString(_) => "stop",
        FinishReason::Length => "length",
        FinishReason::Aborted => "abort",
    }
}
