//! Export and import. Both stream, so neither holds a whole file in memory.

use std::io;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::io::AsyncRead;
use tokio_util::io::{InspectReader, StreamReader};
use utoipa::ToSchema;

use super::{SnapshotCall, json_bytes};
use crate::http::body::{Call, request};
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;
use crate::http::wire::record::Record;
use crate::http::wire::turn::{ChoiceFields, ConversationFields};
use crate::service::{Service, Snapshots, key_reused};

request!(ExportRequest { conversation: ConversationFields, choice: ChoiceFields });

#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
#[expect(dead_code, reason = "it is there for the spec")]
struct Export(Vec<u8>);

/// Export snapshots
///
/// One snapshot, or with no selector the whole conversation. If a piece turns out damaged on the
/// way, the connection breaks rather than ending a file that cannot be imported.
#[utoipa::path(
    method(get, post), path = "/export_snapshot", tag = "Snapshots",
    request_body(content = ExportRequest, example = json!({"conversation_id": "demo"})),
    responses((status = 200, description = "A self-contained file.", body = Export, content_type = "application/octet-stream"))
)]
pub async fn export(
    SnapshotCall(snapshots, body): SnapshotCall<ExportRequest>,
) -> ApiResult<impl IntoResponse> {
    let bytes = snapshots.export(body.conversation.required()?, body.choice.choice()?).await?;
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], Body::from_stream(bytes)))
}

#[derive(Serialize, ToSchema)]
pub struct Imported {
    success: bool,
    snapshots: Vec<Record>,
}

/// Import snapshots
///
/// Keeps selectors and times, does nothing where they are there already, and gives 409 on a clash.
#[utoipa::path(
    post, path = "/import_snapshot", tag = "Snapshots",
    params(("conversation_id" = Option<String>, Query, description = "The conversation to fill. Absent: the file's own.")),
    request_body(content = Export, description = "The bytes of an export.", content_type = "application/octet-stream"),
    responses((status = 200, description = "Durable.", body = Imported))
)]
pub async fn import(State(service): State<Service>, request: Request) -> ApiResult<Response> {
    let (parts, body) = request.into_parts();
    let Call(caller, query) = Call::<ConversationFields>::from_query(&parts)?;
    let (snapshots, first) = Snapshots::claim(&service, caller.tenant, caller.key).await?;
    let hash = Arc::new(Mutex::new(blake3::Hasher::new()));
    let hasher = hash.clone();
    let mut body =
        InspectReader::new(reader(body), move |bytes: &[u8]| _ = hasher.lock().update(bytes));
    // The file is known only once it has been read, so its hash is kept in front of the reply.
    if let Some(first) = first {
        let broken = |error| ApiError::invalid("body", error);
        tokio::io::copy(&mut body, &mut tokio::io::sink()).await.map_err(broken)?;
        let reply = first.strip_prefix(hash.lock().finalize().as_bytes()).ok_or_else(key_reused)?;
        return Ok(json_bytes(reply.to_vec()));
    }
    let imported = snapshots.import(query.optional()?, body).await?;
    let imported =
        Imported { success: true, snapshots: imported.into_iter().map(Record::from).collect() };
    let (reply, hash) =
        (serde_json::to_vec(&imported).expect("a reply is plain data"), hash.lock().finalize());
    snapshots.keep_answer([hash.as_bytes(), &reply[..]].concat()).await;
    Ok(json_bytes(reply))
}

fn reader(body: Body) -> impl AsyncRead + Send + Unpin {
    let chunks = stream::unfold(body.into_data_stream(), |mut chunks| async move {
        let chunk = match tokio::time::timeout(limits::STALL_TIME, chunks.next()).await {
            Ok(chunk) => chunk?.map_err(io::Error::other),
            Err(_) => Err(io::Error::new(io::ErrorKind::TimedOut, "the upload stalled")),
        };
        Some((chunk, chunks))
    });
    StreamReader::new(chunks.fuse().boxed())
}
