//! Export and import. Both stream, so neither holds a whole file in memory.

use std::io;

use axum::Json;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use serde::Serialize;
use tokio::io::AsyncRead;
use tokio_util::io::StreamReader;
use utoipa::ToSchema;

use super::SnapshotCall;
use crate::http::body::{Call, request};
use crate::http::error::ApiResult;
use crate::http::limits;
use crate::http::wire::record::Record;
use crate::http::wire::turn::{ConversationFields, SelectorFields};
use crate::service::{Service, Snapshots};

request!(ExportRequest { conversation: ConversationFields, selector: SelectorFields });

/// Export snapshots
///
/// One snapshot, or with no selector the whole conversation. If a piece turns out damaged on the
/// way, the connection breaks rather than ending a file that cannot be imported.
#[utoipa::path(
    method(get, post), path = "/export_snapshot", tag = "Snapshots",
    request_body(content = ExportRequest, example = json!({"conversation_id": "demo"})),
    responses((status = 200, description = "A self-contained file.", content_type = "application/octet-stream"))
)]
pub async fn export(
    SnapshotCall(snapshots, body): SnapshotCall<ExportRequest>,
) -> ApiResult<impl IntoResponse> {
    let bytes = snapshots.export(body.conversation.required()?, body.selector.selector()?).await?;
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
    request_body(description = "The bytes of an export.", content_type = "application/octet-stream"),
    responses((status = 200, description = "Durable.", body = Imported))
)]
pub async fn import(State(service): State<Service>, request: Request) -> ApiResult<Json<Imported>> {
    let (parts, body) = request.into_parts();
    let Call(caller, query) = Call::<ConversationFields>::from_query(&parts)?;
    let snapshots = Snapshots { service, tenant: caller.tenant };
    let imported = snapshots.import(query.optional()?, reader(body)).await?;
    Ok(Json(Imported {
        success: true,
        snapshots: imported.into_iter().map(Record::from).collect(),
    }))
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
