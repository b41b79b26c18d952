//! A large reply takes long to build, and holds its memory until its client has read it.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use axum::body::{Body, Bytes, HttpBody};
use axum::response::Response;
use hyper::body::{Frame, SizeHint};
use tokio::task::block_in_place;

use crate::service::ReplyMemory;

/// Runs a handler whose replies are counted in `memory`, and keeps them counted until they are sent.
pub async fn attend(memory: ReplyMemory, handler: impl Future<Output = Response>) -> Response {
    let mut handler = pin!(handler);
    let response = poll_fn(|context| apart(&memory, || handler.as_mut().poll(context))).await;
    response.map(|body| Body::new(CountedBody { body, memory }))
}

/// Other requests share this thread, and must not wait for megabytes to be written.
fn apart<T>(memory: &ReplyMemory, step: impl FnOnce() -> T) -> T {
    if memory.is_large() { block_in_place(step) } else { step() }
}

struct CountedBody {
    body: Body,
    memory: ReplyMemory,
}

/// The connection drops a body once it has taken its bytes, which may be long before it has sent them.
struct CountedBytes {
    bytes: Bytes,
    _memory: ReplyMemory,
}

impl AsRef<[u8]> for CountedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl HttpBody for CountedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let Self { body, memory } = self.get_mut();
        let counted = |bytes| Bytes::from_owner(CountedBytes { bytes, _memory: memory.clone() });
        apart(memory, || Pin::new(body).poll_frame(context)).map_ok(|frame| frame.map_data(counted))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
