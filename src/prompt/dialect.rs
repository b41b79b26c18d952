//! The spellings of tool calls and reasoning that the server reads itself. Other formats are left
//! to the engine's parsers.

use serde::{Deserialize, Serialize};

pub const THINK: &str = "<think>";
pub const END_THINK: &str = "</think>";
pub const CALL_ID: &str = "[CALL_ID]";
pub const ARGS: &str = "[ARGS]";
pub const PYTHON_CALLS: &str = "<|tool_call_start|>";
pub const END_PYTHON_CALLS: &str = "<|tool_call_end|>";

/// Control tokens that must stay visible in replies, because the parser reads them.
pub const REPLY_MARKERS: &[&str] = &[
    THINK,
    END_THINK,
    Syntax::Hermes.open(),
    Syntax::Hermes.close(),
    Syntax::Granite.open(),
    Syntax::MistralList.open(),
    CALL_ID,
    ARGS,
];

/// What stands between a call's markers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// `{"name": "f", "arguments": {...}}`
    Object,
    /// `[{"name": "f", "arguments": {...}}, ...`
    List,
    /// `f[ARGS]{...}`
    Named,
    /// `<function=f><parameter=key>value</parameter></function>`
    Xml,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Syntax {
    Hermes,
    QwenXml,
    Granite,
    MistralList,
    MistralNamed,
    Llama,
}

impl Syntax {
    /// Empty where a call has no marker, and so must be the whole reply.
    pub const fn open(self) -> &'static str {
        match self {
            Self::Hermes | Self::QwenXml => "<tool_call>",
            Self::Granite => "<|tool_call|>",
            Self::MistralList | Self::MistralNamed => "[TOOL_CALLS]",
            Self::Llama => "",
        }
    }

    pub fn body(self) -> Body {
        match self {
            Self::Hermes | Self::Llama => Body::Object,
            Self::Granite | Self::MistralList => Body::List,
            Self::MistralNamed => Body::Named,
            Self::QwenXml => Body::Xml,
        }
    }

    pub const fn close(self) -> &'static str {
        match self {
            Self::Hermes | Self::QwenXml => "</tool_call>",
            Self::Granite | Self::MistralList => "]",
            Self::MistralNamed | Self::Llama => "",
        }
    }

    /// Mistral's templates print call ids, and refuse any that is not nine letters and digits.
    pub fn has_short_ids(self) -> bool {
        matches!(self, Self::MistralList | Self::MistralNamed)
    }
}

/// A syntax, with the exact text that one template puts around a call.
#[derive(Clone, Debug)]
pub struct Dialect {
    pub syntax: Syntax,
    /// Between content and the first call.
    pub gap: String,
    /// Before and after the arguments, with [`Self::NAME`] and [`Self::ID`] to be filled in.
    pub prefix: String,
    pub suffix: String,
}

impl Dialect {
    pub const NAME: &str = crate::domain::CallSyntax::NAME;
    pub const ID: &str = "Pr0beCa11";

    /// The spelling for a template that prints no calls itself.
    pub fn folded(syntax: Syntax) -> Self {
        let open = syntax.open();
        let close = syntax.close();
        let head = format!(r#"{{"name": "{}", "arguments": "#, Self::NAME);
        let (gap, prefix, suffix) = match syntax.body() {
            Body::List => ("", format!("{open}[{head}"), format!("}}{close}")),
            _ => ("\n", format!("{open}\n{head}"), format!("}}\n{close}")),
        };
        Self { syntax, gap: gap.to_owned(), prefix, suffix }
    }

    /// The text before and after the arguments of one call.
    pub fn frame(&self, name: &str, id: &str) -> (String, String) {
        let fill = |text: &str| text.replace(Self::ID, id).replace(Self::NAME, name);
        (fill(&self.prefix), fill(&self.suffix))
    }
}

/// The tags around reasoning, and what a template puts around them, which the parser takes off.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Padding {
    pub before_open: String,
    pub open: String,
    pub after_open: String,
    pub before_close: String,
    pub close: String,
    pub after_close: String,
}

impl Padding {
    /// What models write by habit, for a template that does not show it.
    pub fn usual(open: &str, close: &str) -> Self {
        let line = if open == THINK { "\n" } else { "" };
        Self {
            before_open: String::new(),
            open: open.into(),
            after_open: line.into(),
            before_close: line.into(),
            close: close.into(),
            after_close: line.repeat(2),
        }
    }

    pub fn wrap(&self, reasoning: &str) -> String {
        let Self { open, after_open, before_close, close, after_close, .. } = self;
        format!("{open}{after_open}{reasoning}{before_close}{close}{after_close}")
    }
}

const SHORT_ID_LENGTH: usize = 9;

pub fn is_short_id(id: &str) -> bool {
    id.len() == SHORT_ID_LENGTH && id.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

/// Nine letters and digits that depend on `source` alone.
pub fn short_id(source: &[u8]) -> String {
    const ALPHABET: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    let letter = |byte: &u8| char::from(ALPHABET[usize::from(*byte) % ALPHABET.len()]);
    blake3::hash(source).as_bytes()[..SHORT_ID_LENGTH].iter().map(letter).collect()
}
