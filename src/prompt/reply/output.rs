//! The one place that writes a reply's fragments and its message, so that the two always agree.

use std::collections::HashSet;
use std::mem;

use crate::domain::{Chat, Message, Role, ToolCall};
use crate::prompt::dialect::{is_short_id, short_id};

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Fragment {
    Content(String),
    Reasoning(String),
    ToolCall { index: usize, id: String, name: String },
    ToolArguments { index: usize, text: String },
}

#[derive(Clone)]
pub struct Output {
    fragments: Vec<Fragment>,
    message: Message,
    ids: CallIds,
}

impl Output {
    pub fn new(ids: CallIds) -> Self {
        Self { fragments: Vec::new(), message: Message::new(Role::Assistant, ""), ids }
    }

    pub fn content(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        self.message.content.push_str(text);
        match self.fragments.last_mut() {
            Some(Fragment::Content(last)) => last.push_str(text),
            _ => self.fragments.push(Fragment::Content(text.to_owned())),
        }
    }

    pub fn reasoning(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        self.message.reasoning.get_or_insert_default().push_str(text);
        match self.fragments.last_mut() {
            Some(Fragment::Reasoning(last)) => last.push_str(text),
            _ => self.fragments.push(Fragment::Reasoning(text.to_owned())),
        }
    }

    pub fn begin_call(&mut self, name: &str, written_id: Option<&str>) {
        let index = self.message.tool_calls.len();
        let (id, name) = (self.ids.mint(index, written_id), name.to_owned());
        self.fragments.push(Fragment::ToolCall { index, id: id.clone(), name: name.clone() });
        self.message.tool_calls.push(ToolCall { id, name, arguments: String::new() });
    }

    /// Extends the latest call's arguments.
    pub fn arguments(&mut self, text: &str) {
        let Some(call) = self.message.tool_calls.last_mut().filter(|_| !text.is_empty()) else {
            return;
        };
        call.arguments.push_str(text);
        let index = self.message.tool_calls.len() - 1;
        match self.fragments.last_mut() {
            Some(Fragment::ToolArguments { text: last, .. }) => last.push_str(text),
            _ => self.fragments.push(Fragment::ToolArguments { index, text: text.to_owned() }),
        }
    }

    pub fn has_content(&self) -> bool {
        !self.message.content.is_empty()
    }

    /// The number of calls and the length of the last one's arguments.
    pub fn progress(&self) -> (usize, usize) {
        let calls = &self.message.tool_calls;
        (calls.len(), calls.last().map_or(0, |call| call.arguments.len()))
    }

    pub fn take_fragments(&mut self) -> Vec<Fragment> {
        mem::take(&mut self.fragments)
    }

    pub fn into_message(self) -> Message {
        self.message
    }
}

#[derive(Clone)]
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
