//! Builds a response from a generation's fragments, and says each step as an event. One item is open
//! at a time, and a fragment of another kind closes it.

use std::mem::take;
use std::sync::Arc;

use super::output::{
    Echo, EventFields, IncompleteDetails, ItemBody, OutputItem, OutputPart, ResponseError,
    ResponseObject, ResponseUsage, Status, StreamEvent,
};
use super::toolset::Toolset;
use crate::domain::{FinishReason, RequestId, Timestamp, Vocabulary};
use crate::http::error::{ApiError, ApiResult};
use crate::http::wire::logprobs::Logprob;
use crate::http::wire::report::Report;
use crate::prompt::Fragment;
use crate::service::{Completion, Delta, Event, Generation, ModelInfo};

#[derive(Clone, PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Call { id: String, name: String },
}

struct OpenItem {
    kind: Kind,
    text: String,
    logprobs: Vec<Logprob>,
}

impl OpenItem {
    fn part(&self) -> Option<OutputPart> {
        let text = self.text.clone();
        match self.kind {
            Kind::Reasoning => Some(OutputPart::ReasoningText { text }),
            Kind::Message => Some(OutputPart::OutputText {
                text,
                annotations: Vec::new(),
                logprobs: self.logprobs.clone(),
            }),
            Kind::Call { .. } => None,
        }
    }

    fn body(&self, content: Vec<OutputPart>, tools: &Toolset) -> ItemBody {
        match self.kind.clone() {
            Kind::Reasoning => ItemBody::Reasoning { summary: Vec::new(), content },
            Kind::Message => ItemBody::Message { role: "assistant", content },
            Kind::Call { id, name } => tools.item(id, name, self.text.clone()),
        }
    }
}

pub struct Assembler {
    response: ResponseObject,
    tools: Toolset,
    vocabulary: Arc<Vocabulary>,
    open: Option<OpenItem>,
    /// Those of tokens whose text is still held back.
    pending_logprobs: Vec<Logprob>,
    reasoning_tokens: u32,
    events: Vec<StreamEvent>,
    sequence_number: u64,
}

impl Assembler {
    pub fn new(model: &ModelInfo, id: &RequestId, created: Timestamp, echo: Echo) -> Self {
        let offered = echo.tools.iter().filter_map(|tool| tool.as_object().cloned());
        let mut assembler = Self {
            tools: Toolset::read(offered.collect()).unwrap_or_default(),
            response: ResponseObject::new(id, created, &model.served_name, echo),
            vocabulary: model.vocabulary.clone(),
            open: None,
            pending_logprobs: Vec::new(),
            reasoning_tokens: 0,
            events: Vec::new(),
            sequence_number: 0,
        };
        assembler.emit_response("response.created");
        assembler.keep_alive();
        assembler
    }

    /// Codex's timer counts only events.
    pub fn keep_alive(&mut self) {
        self.emit_response("response.in_progress");
    }

    pub fn push(&mut self, event: Event) {
        match event {
            Event::Delta(delta) => self.add(delta),
            Event::Done(completion) => self.finish(&completion),
        }
    }

    pub fn fail(&mut self, error: ApiError) {
        self.close(Status::Incomplete);
        self.response.status = Status::Failed;
        self.response.error = Some(ResponseError { code: error.code, message: error.message });
        self.emit_response("response.failed");
    }

    pub fn take_events(&mut self) -> Vec<StreamEvent> {
        take(&mut self.events)
    }

    /// The whole response. It is built as a stream's is, so that the two cannot differ.
    pub async fn collect(mut self, mut generation: Generation) -> ApiResult<ResponseObject> {
        loop {
            let event = generation.next().await?;
            let done = matches!(event, Event::Done(_));
            self.push(event);
            self.take_events();
            if done {
                return Ok(self.response);
            }
        }
    }

    fn add(&mut self, delta: Delta) {
        self.pending_logprobs
            .extend(delta.logprob.map(|logprob| Logprob::new(&self.vocabulary, &logprob)));
        for fragment in delta.fragments {
            match fragment {
                Fragment::Reasoning(text) => self.enter(Kind::Reasoning).extend(text),
                Fragment::Content(text) => self.enter(Kind::Message).extend(text),
                Fragment::ToolCall { id, name, .. } => _ = self.enter(Kind::Call { id, name }),
                Fragment::ToolArguments { text, .. } => self.extend(text),
            }
        }
        if delta.token.is_some() && self.is_in(&Kind::Reasoning) {
            self.reasoning_tokens += 1;
        }
    }

    fn finish(&mut self, completion: &Completion) {
        let is_prewarm = self.response.echo.prewarm;
        if self.open.is_none() && !is_prewarm {
            self.enter(Kind::Message);
        }
        let (status, event) = match completion.finish {
            FinishReason::Length if is_prewarm => (Status::Completed, "response.completed"),
            FinishReason::StopToken(_) | FinishReason::StopString(_) => {
                (Status::Completed, "response.completed")
            }
            FinishReason::Length | FinishReason::Aborted => {
                let reason =
                    (completion.finish == FinishReason::Length).then_some("max_output_tokens");
                self.response.incomplete_details = Some(IncompleteDetails { reason });
                (Status::Incomplete, "response.incomplete")
            }
        };
        self.close(status);
        self.response.status = status;
        self.response.usage =
            Some(ResponseUsage::new(completion, self.reasoning_tokens, self.response.echo.store));
        self.response.report = Some(Report::of(completion));
        self.emit_response(event);
    }

    fn is_in(&self, kind: &Kind) -> bool {
        self.open.as_ref().is_some_and(|open| open.kind == *kind)
    }

    fn enter(&mut self, kind: Kind) -> &mut Self {
        if !self.is_in(&kind) {
            self.close(Status::Completed);
            let open = OpenItem { kind, text: String::new(), logprobs: Vec::new() };
            self.emit_item(
                "response.output_item.added",
                Status::InProgress,
                open.body(Vec::new(), &self.tools),
            );
            if let part @ Some(_) = open.part() {
                let fields = EventFields { part, ..self.within(&open) };
                self.emit("response.content_part.added", fields);
            }
            self.open = Some(open);
        }
        self
    }

    fn extend(&mut self, text: String) {
        let Some(mut open) = self.open.take() else { return };
        let logprobs = take(&mut self.pending_logprobs);
        open.text += &text;
        let fields = EventFields { delta: Some(text), ..self.within(&open) };
        match &open.kind {
            Kind::Reasoning => self.emit("response.reasoning_text.delta", fields),
            // Its input is a string within the arguments, and is sent once it is whole.
            Kind::Call { name, .. } if self.tools.is_custom(name) => {}
            Kind::Call { .. } => self.emit("response.function_call_arguments.delta", fields),
            Kind::Message => {
                open.logprobs.extend_from_slice(&logprobs);
                let fields = EventFields { logprobs: Some(logprobs), ..fields };
                self.emit("response.output_text.delta", fields);
            }
        }
        self.open = Some(open);
    }

    fn close(&mut self, status: Status) {
        let Some(open) = self.open.take() else { return };
        let (text, fields) = (Some(open.text.clone()), self.within(&open));
        let body = open.body(Vec::from_iter(open.part()), &self.tools);
        match &body {
            ItemBody::Reasoning { .. } => {
                self.emit("response.reasoning_text.done", EventFields { text, ..fields })
            }
            ItemBody::Message { .. } | ItemBody::FunctionCallOutput { .. } => {
                let fields = EventFields { text, logprobs: Some(open.logprobs.clone()), ..fields };
                self.emit("response.output_text.done", fields);
            }
            ItemBody::CustomToolCall { input, .. } => {
                let (input, delta) = (Some(input.clone()), Some(input.clone()));
                self.emit(
                    "response.custom_tool_call_input.delta",
                    EventFields { delta, ..self.within(&open) },
                );
                self.emit("response.custom_tool_call_input.done", EventFields { input, ..fields });
            }
            ItemBody::FunctionCall { name, .. } => {
                let fields = EventFields { name: Some(name.clone()), arguments: text, ..fields };
                self.emit("response.function_call_arguments.done", fields);
            }
        }
        if let part @ Some(_) = open.part() {
            self.emit("response.content_part.done", EventFields { part, ..self.within(&open) });
        }

        let item = self.emit_item("response.output_item.done", status, body);
        self.response.output.push(item);
    }

    /// The open item's: it comes after those that are done.
    fn item_id(&self) -> String {
        format!("{}_{}", self.response.id.replacen("resp_", "item_", 1), self.response.output.len())
    }

    fn within(&self, open: &OpenItem) -> EventFields {
        EventFields {
            item_id: Some(self.item_id()),
            output_index: Some(self.response.output.len()),
            content_index: (!matches!(open.kind, Kind::Call { .. })).then_some(0),
            ..EventFields::default()
        }
    }

    fn emit_item(&mut self, r#type: &'static str, status: Status, body: ItemBody) -> OutputItem {
        let item = OutputItem { id: self.item_id(), status, body };
        let output_index = Some(self.response.output.len());
        let fields =
            EventFields { output_index, item: Some(item.clone()), ..EventFields::default() };
        self.emit(r#type, fields);
        item
    }

    fn emit_response(&mut self, r#type: &'static str) {
        let fields =
            EventFields { response: Some(self.response.clone()), ..EventFields::default() };
        self.emit(r#type, fields);
    }

    fn emit(&mut self, r#type: &'static str, fields: EventFields) {
        self.events.push(StreamEvent { r#type, sequence_number: self.sequence_number, fields });
        self.sequence_number += 1;
    }
}
