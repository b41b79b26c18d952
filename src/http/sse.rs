//! Server-sent events. The stream owns its generation, so a client that leaves stops the work.

use std::convert::Infallible;
use std::time::Duration;

use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::time::{Instant, timeout_at};

use super::error::{ApiResult, OpenAiFailure};
use crate::service::{Event, Generation};

const SILENCE: Duration = Duration::from_secs(5);

pub type Frame = sse::Event;

pub fn frame(data: &impl Serialize) -> Frame {
    Frame::default().json_data(data).expect("a reply is plain data")
}

pub fn named_frame(name: &str, data: &impl Serialize) -> Frame {
    Frame::default().event(name).json_data(data).expect("a reply is plain data")
}

pub fn all(frames: Vec<Frame>) -> Response {
    Sse::new(stream::iter(frames).map(Ok::<_, Infallible>)).into_response()
}

/// Sends `opening`, then the frames that `translate` makes of each event, up to the last one. After
/// a silence it is given no event, and makes what keeps its clients waiting.
pub fn events(
    generation: Generation,
    opening: Vec<Frame>,
    translate: impl FnMut(Option<ApiResult<Event>>) -> Vec<Frame> + Send + 'static,
) -> Response {
    let steps = stream::unfold(Some((generation, translate)), |running| async move {
        let ((mut generation, mut translate), due) = (running?, Instant::now() + SILENCE);
        loop {
            let event = timeout_at(due, generation.next()).await.ok();
            let goes_on = matches!(event, None | Some(Ok(Event::Delta(_))));
            let is_due = event.is_none() || Instant::now() >= due;
            let mut frames = event.map_or(Vec::new(), |it| translate(Some(it.map_err(Into::into))));
            if frames.is_empty() && goes_on && is_due {
                frames = translate(None);
            }
            if !frames.is_empty() || !goes_on || is_due {
                return Some((stream::iter(frames), goes_on.then_some((generation, translate))));
            }
        }
    });
    let frames = stream::iter(opening).chain(steps.flatten()).map(Ok::<_, Infallible>);
    // The header asks nginx not to buffer.
    ([("x-accel-buffering", "no")], Sse::new(frames)).into_response()
}

/// The same in the style of OpenAI's completions: a failure is a chunk, and `[DONE]` ends it all.
pub fn chunks(
    generation: Generation,
    opening: Vec<Frame>,
    mut translate: impl FnMut(Event) -> Vec<Frame> + Send + 'static,
) -> Response {
    events(generation, opening, move |event| {
        let Some(event) = event else { return vec![Frame::DEFAULT_KEEP_ALIVE] };
        let last = !matches!(event, Ok(Event::Delta(_)));
        let mut frames =
            event.map_or_else(|error| vec![frame(&OpenAiFailure::from(error))], &mut translate);
        frames.extend(last.then(|| Frame::default().data("[DONE]")));
        frames
    })
}
