//! The fragments that a reply is sent in, and the message that they add up to.

use std::collections::HashSet;
use std::mem;

use serde::{Deserialize, Serialize};

use crate::domain::{Chat, Message, ToolCall};
use crate::prompt::dialect::{is_short_id, short_id};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fragment {
    Content(String),
    Reasoning(String),
    ToolCall { index: usize, id: String, name: String },
    ToolArguments { index: usize, text: String },
}

impl Fragment {
    pub fn add_to(&self, message: &mut Message) {
        match self {
            Self::Content(text) => message.content += text,
            Self::Reasoning(text) => *message.reasoning.get_or_insert_default() += text,
            Self::ToolCall { id, name, .. } => {
                let call =
                    ToolCall { id: id.clone(), name: name.clone(), arguments: String::new() };
                message.tool_calls.push(call);
            }
            Self::ToolArguments { index, text } => {
                if let Some(call) = message.tool_calls.get_mut(*index) {
                    call.arguments += text;
                }
            }
        }
    }
}

/// Collects fragments, and joins those of one kind that follow each other.
#[derive(Clone)]
pub struct Output {
    fragments: Vec<Fragment>,
    ids: CallIds,
    has_content: bool,
    calls: usize,
    argument_bytes: usize,
}

impl Output {
    pub fn new(ids: CallIds) -> Self {
        Self { fragments: Vec::new(), ids, has_content: false, calls: 0, argument_bytes: 0 }
    }

    pub fn content(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        self.has_content = true;
        match self.fragments.last_mut() {
            Some(Fragment::Content(last)) => last.push_str(text),
            _ => self.fragments.push(Fragment::Content(text.to_owned())),
        }
    }

    pub fn reasoning(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        match self.fragments.last_mut() {
            Some(Fragment::Reasoning(last)) => last.push_str(text),
            _ => self.fragments.push(Fragment::Reasoning(text.to_owned())),
        }
    }

    pub fn begin_call(&mut self, name: &str, written_id: Option<&str>) {
        let index = self.calls;
        let id = self.ids.mint(index, written_id);
        self.fragments.push(Fragment::ToolCall { index, id, name: name.to_owned() });
        self.calls += 1;
    }

    /// Extends the latest call's arguments.
    pub fn arguments(&mut self, text: &str) {
        let Some(index) = self.calls.checked_sub(1).filter(|_| !text.is_empty()) else { return };
        self.argument_bytes += text.len();
        match self.fragments.last_mut() {
            Some(Fragment::ToolArguments { text: last, .. }) => last.push_str(text),
            _ => self.fragments.push(Fragment::ToolArguments { index, text: text.to_owned() }),
        }
    }

    pub fn has_content(&self) -> bool {
        self.has_content
    }

    pub fn has_calls(&self) -> bool {
        self.calls > 0
    }

    /// Grows with every call and with their arguments.
    pub fn progress(&self) -> usize {
        self.calls + self.argument_bytes
    }

    pub fn take_fragments(&mut self) -> Vec<Fragment> {
        mem::take(&mut self.fragments)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CallIds {
    seed: [u8; 16],
    /// The template takes only nine letters and digits. Other ids are in OpenAI's style.
    is_short: bool,
    /// The chat's ids, if the template prints them. One that the reply spells is then kept if it is free.
    taken: Option<HashSet<String>>,
    forced: Option<String>,
}

impl CallIds {
    pub fn long(seed: [u8; 16], printed_in: Option<&Chat>) -> Self {
        let calls = printed_in.map(|chat| chat.messages.iter().flat_map(|it| &it.tool_calls));
        let taken = calls.map(|calls| calls.map(|call| call.id.clone()).collect());
        Self { seed, is_short: false, taken, forced: None }
    }

    pub fn short(seed: [u8; 16], chat: &Chat, forced: Option<String>) -> Self {
        Self { is_short: true, forced, ..Self::long(seed, Some(chat)) }
    }

    fn mint(&mut self, index: usize, written: Option<&str>) -> String {
        let source = [&self.seed[..], &(index as u64).to_le_bytes()].concat();
        let fits = |id: &String| if self.is_short { is_short_id(id) } else { !id.is_empty() };
        let is_free = |id: &String| self.taken.as_ref().is_some_and(|taken| !taken.contains(id));
        let spelled = self.forced.take().or(written.map(str::to_owned));
        let id = match spelled.filter(|id| fits(id) && is_free(id)) {
            Some(id) => id,
            None if self.is_short => short_id(&source),
            None => format!("call_{}", &blake3::hash(&source).to_hex()[..24]),
        };
        self.taken.as_mut().map(|taken| taken.insert(id.clone()));
        id
    }
}
