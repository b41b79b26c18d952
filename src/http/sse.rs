//! Server-sent events. The stream owns its generation, so a client that leaves stops the work.

use std::convert::Infallible;

use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Serialize;

use super::error::{ApiError, ApiResult, OpenAiFailure};
use crate::service::{Event, Generation};

pub type Frame = sse::Event;

pub fn frame(data: &impl Serialize) -> Frame {
    Frame::default().json_data(data).expect("a reply is plain data")
}

pub fn named_frame(name: &str, data: &impl Serialize) -> Frame {
    Frame::default().event(name).json_data(data).expect("a reply is plain data")
}

/// Sends `opening`, then the frames that `translate` makes of each event, up to the last one.
pub fn events(
    generation: Generation,
    opening: Vec<Frame>,
    translate: impl FnMut(ApiResult<Event>) -> Vec<Frame> + Send + 'static,
) -> Response {
    let steps = stream::unfold(Some((generation, translate)), |running| async move {
        let (mut generation, mut translate) = running?;
        let event = generation.next().await.map_err(ApiError::from);
        let goes_on = matches!(event, Ok(Event::Delta(_)));
        Some((stream::iter(translate(event)), goes_on.then_some((generation, translate))))
    });
    let frames = stream::iter(opening).chain(steps.flatten()).map(Ok::<_, Infallible>);
    // The header asks nginx not to buffer; comments keep proxies waiting through a long prefill.
    ([("x-accel-buffering", "no")], Sse::new(frames).keep_alive(KeepAlive::default()))
        .into_response()
}

/// The same in the style of OpenAI's completions: a failure is a chunk, and `[DONE]` ends it all.
pub fn chunks(
    generation: Generation,
    opening: Vec<Frame>,
    mut translate: impl FnMut(Event) -> Vec<Frame> + Send + 'static,
) -> Response {
    events(generation, opening, move |event| {
        let last = !matches!(event, Ok(Event::Delta(_)));
        let mut frames =
            event.map_or_else(|error| vec![frame(&OpenAiFailure::from(error))], &mut translate);
        frames.extend(last.then(|| Frame::default().data("[DONE]")));
        frames
    })
}
