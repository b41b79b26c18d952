//! Parts of a history that reach us in another form than the model read or wrote them.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::pictures::{self, Source};
use crate::domain::{Chat, Role, Segment, parse_json};
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;
use crate::prompt::dumps;

/// The types of the items, blocks and parts in the request that the model was not shown.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct OmittedContent(Vec<String>);

impl OmittedContent {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn note(&mut self, kind: &str) {
        let kind = format!("{kind:.40}");
        if self.0.len() < limits::OMITTED_KINDS && !self.0.contains(&kind) {
            self.0.push(kind);
        }
    }

    /// Notes it, and gives the words that take its place in the prompt.
    pub fn stand_in(&mut self, kind: &str) -> String {
        self.note(kind);
        format!("[{kind:.40} left out]")
    }
}

/// Reads the parts of one request that are no text.
pub struct Intake {
    /// The model takes pictures.
    pub sees: bool,
    pub omitted: OmittedContent,
}

/// Where a part stands.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub field: &'a str,
    pub role: Role,
    /// A person has just sent it. A flaw in any other part would come again with every turn.
    pub can_be_mended: bool,
}

impl Intake {
    pub fn new(sees: bool) -> Self {
        Self { sees, omitted: OmittedContent::default() }
    }

    /// A part of this `kind` that the model cannot read.
    pub fn unreadable(&mut self, site: Site<'_>, kind: &str) -> ApiResult<Segment> {
        if site.can_be_mended {
            return Err(ApiError::refused(site.field, format_args!("send text, not `{kind:.40}`")));
        }
        Ok(Segment::Text(self.omitted.stand_in(kind)))
    }

    pub fn picture(&mut self, site: Site<'_>, kind: &str, source: Source) -> ApiResult<Segment> {
        match source {
            _ if !self.sees || !matches!(site.role, Role::User | Role::Tool) => {
                self.unreadable(site, kind)
            }
            Source::Base64(base64) => pictures::read(site.field, base64).map(Segment::Picture),
            Source::Elsewhere if site.can_be_mended => Err(pictures::not_fetched(site.field)),
            Source::Elsewhere => self.unreadable(site, kind),
        }
    }
}

/// A call's arguments that came back parsed, spaced as models write them.
pub fn arguments(parsed: &Value) -> String {
    dumps(parsed).unwrap_or_else(|_| parsed.to_string())
}

/// Spaces every call's arguments so, for a client that has written them anew.
pub fn respace_arguments(chat: &mut Chat) {
    for call in chat.messages.iter_mut().flat_map(|message| &mut message.tool_calls) {
        if let Ok(parsed) = parse_json(&call.arguments) {
            call.arguments = arguments(&parsed);
        }
    }
}
