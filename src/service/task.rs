//! Waits for work on another task or thread. A panic there is an `Internal` error here.

use tokio::task::{JoinHandle, spawn_blocking};

use crate::domain::{Error, Result};

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let span = tracing::Span::current();
    joined(spawn_blocking(move || span.in_scope(work))).await
}

pub async fn joined<T>(task: JoinHandle<Result<T>>) -> Result<T> {
    task.await.map_err(|_| Error::internal())?
}

#[tokio::test]
async fn a_panic_is_an_internal_error_that_tells_nothing_of_it() {
    assert_eq!(blocking::<()>(|| panic!("private detail")).await, Err(Error::internal()));
}
