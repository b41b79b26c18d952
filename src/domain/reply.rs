//! What the worker is told about the form of a reply.

use serde::{Deserialize, Serialize};

/// What a reply's answer must conform to. Reasoning is always free.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Constraint {
    pub form: Form,
    /// What comes between reasoning and `form`.
    pub after_reasoning: Form,
    /// If present, the answer is free until one of these regular expressions matches, and `form`
    /// holds from the start of the match. `Part::Calls` adds those of its format.
    pub triggers: Option<Vec<String>>,
}

/// Parts that follow one another.
pub type Form = Vec<Part>;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Part {
    Text(String),
    /// A few blanks or line breaks, or none.
    Space,
    /// A value that fits this JSON Schema.
    Json(String),
    /// Any text, up to and with this marker. The marker's first character occurs in it only once.
    Until(String),
    OneOf(Vec<Form>),
    /// Once or more.
    Several {
        each: Form,
        separator: Form,
    },
    /// Calls to these tools, a JSON list, in the format that the engine knows for the template.
    Calls {
        tools: String,
        one_call: bool,
    },
}

/// How to tell the reasoning that may open a reply from its answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReasoningTags {
    /// With any whitespace that the template puts before it. Absent if the prompt has opened it.
    pub open: Option<String>,
    pub close: String,
    /// What the template puts between `close` and the answer.
    pub before_answer: String,
}

/// Asks the worker to parse a reply with the engine's parser.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    /// Stands for the part of the reply's turn that is in the prompt.
    pub start: String,
    /// A JSON list of the tools that may be called.
    pub tools: String,
}

/// What the engine knows of the replies that a chat template teaches.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReplyFormat {
    /// The generation prompt, up to any reasoning that it opens.
    pub opening: String,
    /// Empty if unknown.
    pub reasoning_open: String,
    pub reasoning_close: String,
    /// Tokens that the engine's parser has to see.
    pub markers: Vec<String>,
    pub has_calls: bool,
}

/// What a chat template needs to know of its model.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ChatTraits {
    pub bos: String,
    pub eos: String,
    /// The model wants every prompt to start with `bos`.
    pub adds_bos: bool,
    /// Absent for a template that the engine cannot read.
    pub format: Option<ReplyFormat>,
}
