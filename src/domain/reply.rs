//! How a model spells its replies, and what one reply is held to.

use serde::{Deserialize, Serialize};

/// What a reply must conform to. The text of its reasoning is always free.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Constraint {
    /// In llguidance's Lark notation.
    pub grammar: String,
    pub onset: Onset,
}

/// Where a grammar begins to hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Onset {
    /// At the start, so the reply cannot end before the grammar does.
    Start,
    /// Wherever one of these texts begins.
    Anywhere(Vec<String>),
    /// At the start, if the reply opens with one of these texts.
    Opening(Vec<String>),
}

/// The spelling of tool calls in one format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CallSyntax {
    pub calls: Form,
    pub arguments: Arguments,
    /// The texts with which `calls` can begin.
    pub openers: Vec<String>,
}

impl CallSyntax {
    /// Stands for a tool's name in the text of a form or an opener.
    pub const NAME: &str = "snapserve_probe_tool";
    /// Stands for a parameter's name in a tag.
    pub const KEY: &str = "snapserve_probe_key";
}

/// Parts that follow one another.
pub type Form = Vec<Part>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Part {
    Text(String),
    /// A few blanks or line breaks, or none.
    Space,
    /// Text that matches this regular expression.
    Pattern(String),
    OneOf(Vec<Form>),
    /// The same for any one tool.
    Call(Form),
    /// A call's arguments.
    Arguments,
    /// Any number of further calls, where a reply may have several.
    Further(Form),
}

impl Part {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text(text.into())
    }

    pub fn optional(form: Form) -> Self {
        Self::OneOf(vec![form, Vec::new()])
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Arguments {
    Json,
    Tagged(Box<Tags>),
    /// Like JSON, with bare keys and a token of its own for a quote.
    Gemma,
}

/// Arguments that each have their own markup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tags {
    /// Around a string, and around any other value.
    pub text: Tag,
    pub data: Tag,
    pub between: Form,
    pub strings: Strings,
    /// The parser also takes a JSON object in place of the tags.
    pub takes_json: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tag {
    pub open: Form,
    pub close: String,
}

/// What tells a string from another value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Strings {
    /// Only the tool's schema.
    Bare,
    /// Its tag.
    Declared,
    /// Quotes of either kind, as in Python.
    Quoted,
}

/// What the engine knows of the replies that a chat template teaches.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ReplyFormat {
    /// The generation prompt, up to any reasoning that it opens.
    pub opening: String,
    /// Empty if unknown.
    pub reasoning_open: String,
    pub reasoning_close: String,
    /// Markup that ends reasoning which the model has not closed.
    pub reasoning_exits: Vec<String>,
    /// Tokens that the engine's parser has to see.
    pub markers: Vec<String>,
    pub has_calls: bool,
    /// Absent if calls can be parsed, but not constrained.
    pub syntax: Option<CallSyntax>,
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
