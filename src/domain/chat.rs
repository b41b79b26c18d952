//! A chat as its client sees it, before any template.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Picture;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chat {
    pub messages: Vec<Message>,
    /// Tool definitions in the shape of OpenAI's chat API, which is what templates read.
    pub tools: Vec<Value>,
    /// Further template variables, such as `enable_thinking`.
    pub template_arguments: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// In order, each with its byte offset in `content`. Only replies are serialised, and have none.
    #[serde(skip)]
    pub pictures: Vec<(usize, Picture)>,
    pub name: Option<String>,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    pub tool_call_id: Option<String>,
}

/// A part of a message's content.
#[derive(Clone, Debug)]
pub enum Segment {
    Text(String),
    Picture(Picture),
}

impl Segment {
    pub fn into_text(self) -> Option<String> {
        match self {
            Self::Text(text) => Some(text),
            Self::Picture(_) => None,
        }
    }
}

impl Chat {
    /// In order, and each as often as it is shown.
    pub fn pictures(&self) -> impl Iterator<Item = &Picture> {
        self.messages.iter().flat_map(|message| &message.pictures).map(|(_, picture)| picture)
    }

    /// The last message, if it is a reply that could go on.
    pub fn open_reply(&self) -> Option<&Message> {
        self.messages.last().filter(|it| it.role == Role::Assistant && it.tool_calls.is_empty())
    }

    /// Other messages under its tools and settings.
    pub fn with_messages(&self, messages: impl IntoIterator<Item = Message>) -> Self {
        Self {
            messages: messages.into_iter().collect(),
            tools: self.tools.clone(),
            template_arguments: self.template_arguments.clone(),
        }
    }

    /// About what its text takes in memory.
    pub fn bytes(&self) -> usize {
        let message = |it: &Message| {
            let calls =
                it.tool_calls.iter().flat_map(|call| [&call.id, &call.name, &call.arguments]);
            let fields = [&it.name, &it.reasoning, &it.tool_call_id].into_iter().flatten();
            size_of::<Message>()
                + fields.chain(calls).chain([&it.content]).map(String::len).sum::<usize>()
        };
        let settings = serde_json::to_vec(&(&self.tools, &self.template_arguments));
        self.messages.iter().map(message).sum::<usize>() + settings.map_or(0, |json| json.len())
    }
}

impl Message {
    /// Adds what comes after this part of it.
    pub fn extend(&mut self, rest: Self) {
        let moved = |(offset, picture)| (self.content.len() + offset, picture);
        self.pictures.extend(rest.pictures.into_iter().map(moved));
        self.content += &rest.content;
        if let Some(reasoning) = rest.reasoning {
            *self.reasoning.get_or_insert_default() += &reasoning;
        }
        self.tool_calls.extend(rest.tool_calls);
    }

    /// Texts that follow each other are joined with a newline.
    pub fn of_segments(role: Role, segments: impl IntoIterator<Item = Segment>) -> Self {
        let mut message = Self::new(role, "");
        let mut separator = "";
        for segment in segments {
            match segment {
                Segment::Text(text) => {
                    message.content.extend([separator, &text]);
                    separator = "\n";
                }
                Segment::Picture(picture) => {
                    message.pictures.push((message.content.len(), picture));
                    separator = "";
                }
            }
        }
        message
    }

    /// Its pictures, and any text around them.
    pub fn segments(&self) -> Vec<Segment> {
        let text = |text: &str| (!text.is_empty()).then(|| Segment::Text(text.to_owned()));
        let mut segments = Vec::new();
        let mut start = 0;
        for (offset, picture) in &self.pictures {
            segments.extend(text(&self.content[start..*offset]));
            segments.push(Segment::Picture(picture.clone()));
            start = *offset;
        }
        segments.extend(text(&self.content[start..]));
        segments
    }

    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            pictures: Vec::new(),
            name: None,
            reasoning: None,
            tool_calls: Vec::new(),
            tool_call_id: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text, byte for byte as the model wrote it, so that an echo renders the same.
    pub arguments: String,
}
