//! Misses in words, and ranked by the tokens that they cost. Pure.

use std::cmp::Reverse;
use std::collections::HashSet;

use hashlink::LinkedHashMap;

use super::change::{Blame, Change, Part};
use super::list::RecentRequest;
use crate::domain::{RequestId, Role};
use crate::service::MissReason;

/// Any two chats share about this many tokens of their template, so losing fewer is no cause.
const TEMPLATE_TOKENS: u32 = 64;
const TRUNCATION: &str = "truncation: the oldest messages were left out, which moved the rest";

/// The misses that one fix would end.
pub struct Cause {
    /// The words for the latest of them.
    pub description: String,
    pub latest: RequestId,
    pub requests: u64,
    pub tokens: u64,
    /// How many different changes were made in this place.
    pub variants: usize,
}

/// Why a request reused no more. Nothing, if it reused a whole state.
pub fn describe(request: &RecentRequest) -> Option<String> {
    let Change { part, excerpts, .. } = match blame(request) {
        Some(Blame::Change(change)) => change,
        Some(Blame::Truncation { .. }) => return Some(TRUNCATION.to_owned()),
        None => return request.reuse.miss_reason.map(|reason| explain(reason).to_owned()),
    };
    let place = name(*part);
    let quoted = |text: &str| format!("`{}`", text.replace('\n', "\\n"));
    Some(match excerpts.as_ref().map(|it| (&*it.was, &*it.now)) {
        None => format!("{place} changed"),
        Some(("", "")) => format!("{place}: the same text came as other tokens"),
        Some(("", now)) => format!("{place}: {} was added", quoted(now)),
        Some((was, "")) => format!("{place}: {} was removed", quoted(was)),
        Some((was, now)) => format!("{place}: {} became {}", quoted(was), quoted(now)),
    })
}

/// The costliest first. Text that the server had never seen is no cause.
pub fn rank(newest_first: &[RecentRequest]) -> Vec<Cause> {
    let mut groups = LinkedHashMap::<_, Vec<_>>::new();
    for request in newest_first.iter().filter(|it| cost(it) > 0) {
        groups.entry(place(request)).or_insert_with(Vec::new).push(request);
    }
    let cause = |requests: Vec<&RecentRequest>| Cause {
        description: describe(requests[0]).unwrap_or_default(),
        latest: requests[0].rid.clone(),
        requests: requests.len() as u64,
        tokens: requests.iter().map(|it| u64::from(cost(it))).sum(),
        variants: requests.iter().map(|it| describe(it)).collect::<HashSet<_>>().len(),
    };
    let mut causes = Vec::from_iter(groups.into_iter().map(|(_, requests)| cause(requests)));
    causes.sort_by_key(|it| Reverse(it.tokens));
    causes
}

/// A request that keeps nothing differs from whatever others left, and that is not why it missed.
fn blame(request: &RecentRequest) -> Option<&Blame> {
    request.blame.as_ref().filter(|_| request.reuse.miss_reason != Some(MissReason::NotStored))
}

fn cost(request: &RecentRequest) -> u32 {
    let reuse = request.reuse;
    match (blame(request), reuse.miss_reason) {
        (Some(Blame::Change(change)), _) => change.recomputed_tokens,
        (Some(Blame::Truncation { moved_tokens }), _) => *moved_tokens,
        (None, Some(MissReason::NoCheckpoint)) => {
            let shared = reuse.diverged_at.unwrap_or(reuse.reused_tokens + reuse.computed_tokens);
            let lost = shared.saturating_sub(reuse.reused_tokens);
            if lost > TEMPLATE_TOKENS { lost } else { 0 }
        }
        (None, None | Some(MissReason::NoState | MissReason::Diverged)) => 0,
        (None, Some(_)) => reuse.computed_tokens,
    }
}

/// What misses of one cause share. A clock in a system prompt changes to another text each time,
/// but always after the same words. Other messages differ anew in each turn, and count as one place.
fn place(request: &RecentRequest) -> (&'static str, Option<&str>) {
    match blame(request) {
        None => (request.reuse.miss_reason.map_or("", explain), None),
        Some(Blame::Truncation { .. }) => (TRUNCATION, None),
        Some(Blame::Change(Change { part, excerpts, .. })) => {
            let is_fixed = matches!(part, Part::Tools | Part::Message { role: Role::System, .. });
            (name(*part), excerpts.as_ref().filter(|_| is_fixed).map(|it| &*it.before))
        }
    }
}

fn name(part: Part) -> &'static str {
    match part {
        Part::Message { role: Role::System, .. } => "system prompt",
        Part::Message { role: Role::User, .. } => "user message",
        Part::Message { role: Role::Assistant, .. } => "assistant message",
        Part::Message { role: Role::Tool, .. } => "tool result",
        Part::Tools => "tools",
        Part::Template => "rendered chat",
        Part::Prompt => "prompt",
    }
}

fn explain(reason: MissReason) -> &'static str {
    match reason {
        MissReason::NoState => "nothing stored starts as this prompt does",
        MissReason::Diverged => "the rest of the prompt is new",
        MissReason::NoCheckpoint => "the model cannot rewind, and had no nearer checkpoint",
        MissReason::Evicted => "the state was evicted, had expired, or was lost in a crash",
        MissReason::Incompatible => "the stored state is another model's",
        MissReason::Damaged => "the stored state failed its checksum",
        MissReason::Unreachable => "the bucket did not answer",
        MissReason::NotStored => "requests with `store: false` leave nothing to reuse",
        MissReason::Disabled => "reuse was turned off",
        MissReason::Rebuilt => "the state was rebuilt from its messages",
    }
}
