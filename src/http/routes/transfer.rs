//! Export and import. Both stream, so neither holds a whole file in memory.

use std::io;
use std::sync::Arc;

use axum::body::{Body, BodyDataStream};
use axum::extract::{Request, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;
use tokio::time::timeout;
use tokio_util::io::{InspectReader, StreamReader};
use utoipa::ToSchema;

use super::{SnapshotCall, json_bytes};
use crate::http::body::{Call, request};
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;
use crate::http::wire::record::Record;
use crate::http::wire::turn::{ChoiceFields, ConversationFields};
use crate::service::{self, Contents, Service, Snapshots, key_reused};

#[derive(Deserialize, ToSchema)]
struct TextOnlyField {
    /// Leave out the computed state. The file is small, and imports under any model.
    text_only: Option<bool>,
}

request!(ExportRequest {
    conversation: ConversationFields,
    choice: ChoiceFields,
    own: TextOnlyField
});

#[derive(Deserialize, ToSchema)]
struct RebuildField {
    rebuild: Option<bool>,
}

request!(ImportQuery { conversation: ConversationFields, own: RebuildField });

#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
#[expect(dead_code, reason = "it is there for the spec")]
struct Export(Vec<u8>);

/// Export snapshots
///
/// One snapshot, or with no selector every turn. If a piece turns out damaged on the
/// way, the connection breaks rather than ending a file that cannot be imported. The file has the
/// computed state of snapshots and lines, as far as their checkpoints have been written.
#[utoipa::path(
    method(get, post), path = "/export_snapshot", tag = "Snapshots",
    request_body(content = ExportRequest, example = json!({"conversation_id": "demo"})),
    responses((status = 200, description = "A self-contained file.", body = Export, content_type = "application/octet-stream"))
)]
pub async fn export(
    SnapshotCall(snapshots, body): SnapshotCall<ExportRequest>,
) -> ApiResult<impl IntoResponse> {
    let contents =
        if body.own.text_only == Some(true) { Contents::TextOnly } else { Contents::Whole };
    let bytes =
        snapshots.export(body.conversation.required()?, body.choice.choice()?, contents).await?;
    Ok(([(header::CONTENT_TYPE, "application/octet-stream")], Body::from_stream(bytes)))
}

#[derive(Serialize, ToSchema)]
pub struct Imported {
    success: bool,
    conversation_id: String,
    /// The file's snapshots, which are saved ones here.
    snapshots: Vec<Record>,
    /// The turns that the conversation lacked.
    added_turns: usize,
    /// The branch that the file's head became, because the head here has gone another way.
    branch_name: Option<String>,
    message: String,
}

impl From<service::Imported> for Imported {
    fn from(imported: service::Imported) -> Self {
        let mut message = format!("turns added: {}", imported.added_turns);
        if let Some(branch) = &imported.branch {
            message += &format!(
                "; the head stays, and the imported one is the branch {:?}",
                branch.as_str()
            );
        }
        Self {
            success: true,
            conversation_id: imported.conversation.to_string(),
            snapshots: imported.snapshots.into_iter().map(Record::from).collect(),
            added_turns: imported.added_turns,
            branch_name: imported.branch.map(|branch| branch.to_string()),
            message,
        }
    }
}

/// Import snapshots
///
/// Adds the turns that the conversation lacks, with their ids, times and, where free, their numbers.
/// The head advances if the file's head descends from it. Turns that are there keep their parents,
/// saves and computed state. Only its own conversation reuses imported state.
#[utoipa::path(
    post, path = "/import_snapshot", tag = "Snapshots",
    params(
        ("conversation_id" = Option<String>, Query, description = "The conversation to fill. Absent: the file's own."),
        ("rebuild" = Option<bool>, Query, description = "Take only the text of another model's states.")
    ),
    request_body(content = Export, description = "The bytes of an export.", content_type = "application/octet-stream"),
    responses((status = 200, description = "Durable.", body = Imported))
)]
pub async fn import(State(service): State<Service>, request: Request) -> ApiResult<Response> {
    let (parts, body) = request.into_parts();
    let Call(caller, query) = Call::<ImportQuery>::from_query(&parts)?;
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
    let imported =
        snapshots.import(query.conversation.optional()?, query.own.rebuild, body).await?;
    let imported = Imported::from(imported);
    let (reply, hash) =
        (serde_json::to_vec(&imported).expect("a reply is plain data"), hash.lock().finalize());
    snapshots.keep_answer([hash.as_bytes(), &reply[..]].concat()).await;
    Ok(json_bytes(reply))
}

/// An upload is read to its end even if it is refused, or its sender would see a broken connection
/// in place of the reason.
struct Upload(BodyDataStream);

impl Drop for Upload {
    fn drop(&mut self) {
        let mut rest = std::mem::replace(&mut self.0, Body::empty().into_data_stream());
        tokio::spawn(async move {
            while let Ok(Some(Ok(_))) = timeout(limits::STALL_TIME, rest.next()).await {}
        });
    }
}

fn reader(body: Body) -> impl AsyncRead + Send + Unpin {
    let chunks = stream::unfold(Upload(body.into_data_stream()), |mut upload| async move {
        let chunk = match timeout(limits::STALL_TIME, upload.0.next()).await {
            Ok(chunk) => chunk?.map_err(io::Error::other),
            Err(_) => {
                // Nobody waits for the rest a second time.
                upload.0 = Body::empty().into_data_stream();
                Err(io::Error::new(io::ErrorKind::TimedOut, "the upload stalled"))
            }
        };
        Some((chunk, upload))
    });
    StreamReader::new(chunks.fuse().boxed())
}
