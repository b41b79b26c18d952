//! What OpenAI's chat and text completions, and their chunks, have around their choices.

use serde::Serialize;
use utoipa::ToSchema;

use super::parts::OmittedContent;
use super::report::{Report, Usage};
use crate::domain::{RequestId, Timestamp};
use crate::http::sse::{Frame, frame};
use crate::service::{Completion, Service};

#[derive(Clone, Serialize, ToSchema)]
pub struct Heading {
    /// The `rid`.
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    #[serde(skip_serializing_if = "OmittedContent::is_empty")]
    #[schema(required = false)]
    omitted_content: OmittedContent,
}

#[derive(Serialize, ToSchema)]
pub struct Envelope<Choice> {
    #[serde(flatten)]
    heading: Heading,
    choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(flatten)]
    report: Option<Report>,
}

impl Heading {
    pub fn new(
        service: &Service,
        object: &'static str,
        rid: &RequestId,
        created: Timestamp,
    ) -> Self {
        let created = unix_seconds(created);
        let model = service.model().served_name.clone();
        Self {
            id: rid.to_string(),
            object,
            created,
            model,
            omitted_content: OmittedContent::default(),
        }
    }

    pub fn omitting(self, omitted_content: OmittedContent) -> Self {
        Self { omitted_content, ..self }
    }

    pub fn whole<Choice>(
        self,
        choices: Vec<Choice>,
        completions: &[Completion],
    ) -> Envelope<Choice> {
        Envelope {
            heading: self,
            choices,
            usage: Some(Usage::of(completions)),
            report: Report::of_batch(completions),
        }
    }

    pub fn chunk(&self, choice: impl Serialize) -> Frame {
        frame(&Envelope { heading: self.clone(), choices: vec![choice], usage: None, report: None })
    }

    /// Each choice's chunk with its finish reason, and the one with the usage. Any may be the last
    /// that a client looks at, so all carry the report.
    pub fn closing<C: Serialize>(
        &self,
        choice: impl Fn(u32, &Completion) -> C,
        completion: &Completion,
        include_usage: bool,
    ) -> Vec<Frame> {
        let chunk = |choices, usage| {
            frame(&Envelope {
                heading: self.clone(),
                choices,
                usage,
                report: Some(Report::of(completion)),
            })
        };
        let each = (0..).zip(completion.choices());
        let mut frames: Vec<_> =
            each.map(|(index, it)| chunk(vec![choice(index, it)], None)).collect();
        frames.extend(include_usage.then(|| chunk(Vec::new(), Some(Usage::of([completion])))));
        frames
    }
}

pub fn unix_seconds(time: Timestamp) -> i64 {
    time.as_secs_f64() as i64
}
