//! Leaves out a chat's oldest turns when it does not fit the context.
//!
//! A cut changes the prompt from its start, so it is made seldom, and far. The places to cut are
//! two thirds of a context apart, and follow from the chat's beginning alone. So every turn finds
//! the same ones, whether or not it has a stored state to tell it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::prompt::{Preparer, Prompt};
use crate::domain::{Chat, ErrorKind, Message, Result, Role, State};
use crate::service::blocking;

/// About the bytes that a template adds to a message.
const FRAME_BYTES: usize = 16;
/// About the text that takes as many tokens as a picture.
const PICTURE_BYTES: usize = 2048;

fn weight(message: &Message) -> usize {
    let calls =
        message.tool_calls.iter().map(|call| call.name.len() + call.arguments.len() + FRAME_BYTES);
    FRAME_BYTES
        + message.content.len()
        + PICTURE_BYTES * message.pictures.len()
        + calls.sum::<usize>()
}

/// Each message before which the chat may be cut, with the weight of all before it.
fn cuts(messages: &[Message]) -> Vec<(usize, usize)> {
    let results = messages.iter().enumerate();
    let last_results: HashMap<_, _> =
        results.filter_map(|(at, message)| Some((message.tool_call_id.as_ref()?, at))).collect();
    // Calls whose result is still to come.
    let mut awaited = HashSet::new();
    let mut before = 0;
    let mut cuts = Vec::new();
    for (at, message) in messages.iter().enumerate() {
        let follows_result = at > 0 && messages[at - 1].role == Role::Tool;
        let begins =
            message.role == Role::User || message.role == Role::Assistant && follows_result;
        if begins && awaited.is_empty() {
            cuts.push((at, before));
        }
        let calls = message.tool_calls.iter().map(|call| &call.id);
        awaited.extend(calls.filter(|id| last_results.get(id).is_some_and(|&result| result > at)));
        if let Some(id) = &message.tool_call_id {
            awaited.remove(id);
        }
        before += weight(message);
    }
    cuts
}

/// The system prompt, and the messages from `cut` on. A cut within a run of tool calls keeps the
/// question that began it.
fn from(chat: &Chat, system: usize, cut: usize) -> Chat {
    let (head, rest) = chat.messages.split_at(system);
    let is_question = |it: &&Message| it.role == Role::User;
    let question = rest[..cut]
        .iter()
        .rfind(is_question)
        .filter(|_| !rest.get(cut).is_some_and(|it| is_question(&it)));
    chat.with_messages(head.iter().chain(question).chain(&rest[cut..]).cloned())
}

/// The prompt of as much of `chat` as fits. Its `chat` is the whole.
pub async fn truncate(
    preparer: &Preparer,
    chat: Chat,
    max_tokens: Option<u32>,
    known: Option<Arc<State>>,
) -> Result<Prompt> {
    let context = preparer.model.context_length as usize;
    let room = context - max_tokens.map_or(context / 8, |it| it as usize).clamp(1, context / 4 + 1);
    let system = chat.messages.iter().take_while(|it| it.role == Role::System).count();
    let chat = Arc::new(chat);
    let whole = chat.clone();
    let all = blocking(move || Ok(cuts(&whole.messages[system..]))).await?;
    let mut step = step(preparer, &chat, system, &all).await?;
    let prepare = async |cut| {
        let whole = chat.clone();
        let kept = blocking(move || Ok(from(&whole, system, cut))).await?;
        let left_out = (chat.messages.len() - kept.messages.len()) as u32;
        let prompt = preparer.chat(kept.into(), known.clone()).await?;
        Ok(Prompt { truncated: Some(left_out), ..prompt })
    };
    let last = all.last().map_or(0, |cut| cut.0);
    let mut best = None;
    // Later text may take more tokens than the opening did, and then needs cuts that lie closer.
    'search: while best.is_none() && step > FRAME_BYTES {
        let far_apart =
            all.windows(2).filter(|pair| pair[0].1 / step < pair[1].1 / step).map(|pair| pair[1].0);
        let latest_first = Vec::from_iter([0].into_iter().chain(far_apart).rev());
        // The cuts before `fitting` fit, and those from `too_long` on do not. Doubling before
        // bisecting keeps each try near the context's size.
        let mut fitting = 0;
        let mut too_long = latest_first.len();
        while fitting < too_long {
            let tried =
                (2 * fitting).saturating_sub(1).max(fitting).min(fitting.midpoint(too_long));
            let outcome: Result<Prompt> = prepare(latest_first[tried]).await;
            match outcome {
                Ok(prompt) if prompt.tokens.len() <= room => {
                    best = Some(prompt);
                    fitting = tried + 1;
                }
                Err(error) if error.kind != ErrorKind::ContextLengthExceeded => return Err(error),
                _ if latest_first[tried] == last => break 'search,
                _ => too_long = tried,
            }
        }
        step /= 2;
    }
    let prompt = match best {
        Some(prompt) => prompt,
        None => prepare(last).await?,
    };
    Ok(Prompt { chat: Some(chat), ..prompt })
}

/// The weight of two thirds of what the system prompt leaves of the context, going by how the
/// chat's first turns tokenise.
async fn step(
    preparer: &Preparer,
    chat: &Chat,
    system: usize,
    cuts: &[(usize, usize)],
) -> Result<usize> {
    let context = preparer.model.context_length as usize;
    let (Some(first), Some(last)) =
        (cuts.first(), cuts.iter().find(|it| it.1 > context / 2).or(cuts.last()))
    else {
        return Ok(usize::MAX);
    };
    let count = async |cut: usize| match preparer
        .chat(chat.with_messages(chat.messages[..=system + cut].to_vec()).into(), None)
        .await
    {
        Err(error) if error.kind == ErrorKind::ContextLengthExceeded => Ok(usize::MAX),
        prompt => prompt.map(|it| it.tokens.len()),
    };
    let weight =
        chat.messages[system + first.0 + 1..=system + last.0].iter().map(weight).sum::<usize>();
    let (opening, sample) = (count(first.0).await?, count(last.0).await?);
    Ok((2 * context.saturating_sub(opening).max(context / 4) * weight
        / 3
        / sample.saturating_sub(opening).max(1))
    .max(1))
}

#[test]
fn no_cut_parts_a_call_from_its_result() {
    let call = |id: &str| crate::domain::ToolCall {
        id: id.into(),
        name: "f".into(),
        arguments: "{}".into(),
    };
    let calling = |ids: &[&str]| Message {
        tool_calls: ids.iter().copied().map(call).collect(),
        ..Message::new(Role::Assistant, "")
    };
    let result =
        |id: &str| Message { tool_call_id: Some(id.into()), ..Message::new(Role::Tool, "") };
    let user = || Message::new(Role::User, "");
    let messages = vec![
        user(),
        calling(&["a", "b"]),
        result("a"),
        user(),
        result("b"),
        calling(&["c"]),
        result("c"),
        calling(&["never"]),
        user(),
    ];
    assert_eq!(Vec::from_iter(cuts(&messages).iter().map(|cut| cut.0)), [0, 5, 7, 8]);
    let chat = Chat { messages, ..Chat::default() };
    assert_eq!(from(&chat, 0, 7).messages, [user(), calling(&["never"]), user()]);
}
