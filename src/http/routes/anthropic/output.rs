//! Builds a message from a generation's fragments, and says each step as an event. One block is open
//! at a time, and a fragment of another kind closes it.

use std::mem::{discriminant, take};

use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::domain::{FinishReason, parse_json};
use crate::http::wire::parts::OmittedContent;
use crate::http::wire::report::Report;
use crate::prompt::Fragment;
use crate::service::{Completion, Event, Generation, ModelInfo};

/// Nothing checks it, but clients drop a thinking block that has none.
const SIGNATURE: &str = "snapserve";

#[derive(Clone, Serialize, ToSchema)]
pub struct MessageObject {
    /// The `rid`.
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    content: Vec<ContentBlock>,
    #[serde(flatten)]
    ending: MessageEnding,
    usage: MessageUsage,
    #[serde(flatten)]
    omitted: Omitted,
    #[serde(flatten)]
    report: Option<Report>,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct Omitted {
    /// The types of the tools that the model was not offered.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub omitted_tools: Vec<String>,
    #[serde(skip_serializing_if = "OmittedContent::is_empty")]
    #[schema(required = false)]
    pub omitted_content: OmittedContent,
}

#[derive(Clone, Default, Serialize, ToSchema)]
pub struct MessageEnding {
    /// `end_turn`, `tool_use`, `stop_sequence`, `max_tokens`, `model_context_window_exceeded`, or
    /// `pause_turn` after a pause or an abort.
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
pub struct MessageUsage {
    /// Those that were computed. The reused ones are not among them.
    input_tokens: u32,
    cache_read_input_tokens: u32,
    /// Always 0: keeping a state costs no tokens.
    cache_creation_input_tokens: u32,
    output_tokens: usize,
}

impl MessageUsage {
    fn new((prompt, reused): (u32, u32), output_tokens: usize) -> Self {
        let input_tokens = prompt.saturating_sub(reused);
        Self {
            input_tokens,
            cache_read_input_tokens: reused,
            cache_creation_input_tokens: 0,
            output_tokens,
        }
    }
}

#[derive(Clone, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ContentBlock {
    Text {
        text: String,
    },
    Thinking {
        thinking: String,
        signature: &'static str,
    },
    ToolUse {
        id: String,
        name: String,
        /// Empty if the model's arguments were cut short, or are no object.
        #[schema(value_type = Object)]
        input: Map<String, Value>,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type")]
pub enum BlockDelta {
    #[serde(rename = "text_delta")]
    Text { text: String },
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: String },
    #[serde(rename = "signature_delta")]
    Signature { signature: &'static str },
    #[serde(rename = "input_json_delta")]
    Input { partial_json: String },
}

/// Its `type` is also the event's name.
#[derive(Serialize, ToSchema, strum::IntoStaticStr)]
#[serde(tag = "type", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum MessageEvent {
    MessageStart {
        message: Box<MessageObject>,
    },
    ContentBlockStart {
        index: usize,
        content_block: ContentBlock,
    },
    ContentBlockDelta {
        index: usize,
        delta: BlockDelta,
    },
    ContentBlockStop {
        index: usize,
    },
    MessageDelta {
        delta: MessageEnding,
        usage: MessageUsage,
        #[serde(flatten)]
        report: Report,
    },
    MessageStop,
    Ping,
}

pub struct Writer {
    pub message: MessageObject,
    /// A block as it began, and its text so far.
    open: Option<(ContentBlock, String)>,
    events: Vec<MessageEvent>,
    max_tokens: Option<u32>,
}

impl Writer {
    /// Gives the first event too.
    pub fn new(
        model: &ModelInfo,
        generation: &Generation,
        omitted: Omitted,
        max_tokens: Option<u32>,
    ) -> (Self, MessageEvent) {
        let message = MessageObject {
            id: generation.rid.to_string(),
            r#type: "message",
            role: "assistant",
            model: model.served_name.clone(),
            content: Vec::new(),
            ending: MessageEnding::default(),
            usage: MessageUsage::new(generation.prompt.get(), 0),
            omitted,
            report: None,
        };
        let start = MessageEvent::MessageStart { message: message.clone().into() };
        (Self { message, open: None, events: Vec::new(), max_tokens }, start)
    }

    pub fn push(&mut self, event: Event) -> Vec<MessageEvent> {
        match event {
            Event::Delta(delta) => delta.fragments.into_iter().for_each(|it| self.add(it)),
            Event::Done(completion) => self.finish(&completion),
        }
        take(&mut self.events)
    }

    fn add(&mut self, fragment: Fragment) {
        let (text, delta) = match fragment {
            Fragment::Content(text) => {
                self.enter(ContentBlock::Text { text: String::new() });
                (text.clone(), BlockDelta::Text { text })
            }
            Fragment::Reasoning(thinking) => {
                self.enter(ContentBlock::Thinking { thinking: String::new(), signature: "" });
                (thinking.clone(), BlockDelta::Thinking { thinking })
            }
            Fragment::ToolCall { id, name, .. } => {
                self.close();
                return self.enter(ContentBlock::ToolUse { id, name, input: Map::new() });
            }
            Fragment::ToolArguments { text, .. } => {
                (text.clone(), BlockDelta::Input { partial_json: text })
            }
        };
        self.open.iter_mut().for_each(|(_, so_far)| *so_far += &text);
        self.events
            .push(MessageEvent::ContentBlockDelta { index: self.message.content.len(), delta });
    }

    fn enter(&mut self, block: ContentBlock) {
        if self.open.as_ref().is_none_or(|(open, _)| discriminant(open) != discriminant(&block)) {
            self.close();
            let (index, content_block) = (self.message.content.len(), block.clone());
            self.events.push(MessageEvent::ContentBlockStart { index, content_block });
            self.open = Some((block, String::new()));
        }
    }

    fn close(&mut self) {
        let (Some((mut block, whole)), index) = (self.open.take(), self.message.content.len())
        else {
            return;
        };
        match &mut block {
            ContentBlock::Text { text } => *text = whole,
            ContentBlock::Thinking { thinking, signature } => {
                (*thinking, *signature) = (whole, SIGNATURE);
                let delta = BlockDelta::Signature { signature: SIGNATURE };
                self.events.push(MessageEvent::ContentBlockDelta { index, delta });
            }
            ContentBlock::ToolUse { input, .. } => {
                if let Ok(Value::Object(fields)) = parse_json(&whole) {
                    *input = fields;
                }
            }
        }
        self.message.content.push(block);
        self.events.push(MessageEvent::ContentBlockStop { index });
    }

    fn finish(&mut self, completion: &Completion) {
        self.close();
        let (reason, stop_sequence) = match &completion.finish {
            FinishReason::StopToken(_) if completion.message.tool_calls.is_empty() => {
                ("end_turn", None)
            }
            FinishReason::StopToken(_) => ("tool_use", None),
            FinishReason::StopString(stop) => ("stop_sequence", Some(stop.clone())),
            FinishReason::Length if self.max_tokens == Some(completion.output_ids.len() as u32) => {
                ("max_tokens", None)
            }
            FinishReason::Length => ("model_context_window_exceeded", None),
            FinishReason::Aborted => ("pause_turn", None),
        };
        let delta = MessageEnding { stop_reason: Some(reason), stop_sequence };
        let prompt = (completion.prompt_tokens, completion.reuse.reused_tokens);
        let (usage, report) =
            (MessageUsage::new(prompt, completion.output_ids.len()), Report::of(completion));
        let message = &mut self.message;
        (message.ending, message.usage, message.report) =
            (delta.clone(), usage, Some(report.clone()));
        self.events.extend([
            MessageEvent::MessageDelta { delta, usage, report },
            MessageEvent::MessageStop,
        ]);
    }
}
