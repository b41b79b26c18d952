//! Places in a prompt where a later request is likely to part from it. A recurrent model cannot
//! rewind, so it keeps checkpoints there. Each is found by rendering such a request and comparing.

use super::probe::{ANSWER, QUESTION};
use super::template::Template;
use crate::domain::{Chat, Message, Role};

/// Byte offsets into a rendered prompt, on character boundaries and never zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Landmarks {
    /// The end of what all chats with this system prompt and these tools share.
    pub system_end: Option<usize>,
    /// Where the user's words begin in a question that an agent has put its own notes before.
    pub notes_end: Option<usize>,
    /// Where an edit of the last message would begin to differ.
    pub last_message_start: Option<usize>,
    /// The end of what stays when a reply joins the history, whatever becomes of its reasoning.
    pub last_message_end: Option<usize>,
}

impl Template {
    pub fn landmarks(&self, chat: &Chat, rendered: &str) -> Landmarks {
        let useful = |offset: Option<usize>| offset.filter(|&offset| offset > 0);
        let [start, end] = self
            .by_latest_messages(chat, rendered)
            .unwrap_or_else(|| self.last_message(chat, rendered));
        Landmarks {
            system_end: useful(self.system_end(chat, rendered)),
            notes_end: notes_end(chat, rendered),
            last_message_start: useful(start),
            last_message_end: useful(end),
        }
    }

    /// Costs three renders of the chat.
    fn last_message(&self, chat: &Chat, rendered: &str) -> [Option<usize>; 2] {
        [self.last_message_start(chat, rendered), self.last_message_end(chat, rendered)]
    }

    /// The same from the system prompt and the last two questions alone, if they end alike.
    fn by_latest_messages(&self, chat: &Chat, rendered: &str) -> Option<[Option<usize>; 2]> {
        let all = &chat.messages;
        let from = (0..all.len()).filter(|&at| all[at].role == Role::User).nth_back(1)?;
        let system = all.iter().take_while(|message| message.role == Role::System);
        let short = chat.with_messages(system.chain(&all[from..]).cloned());
        let text = self.render(&short, true).ok()?;
        let [start, end] = self
            .last_message(&short, &text)
            .map(|at| Some(rendered.strip_suffix(&text[at?..])?.len()));
        start.and(end).map(|_| [start, end])
    }

    fn system_end(&self, chat: &Chat, rendered: &str) -> Option<usize> {
        let system = chat.messages.iter().take_while(|message| message.role == Role::System);
        let messages = system.cloned().chain([Message::new(Role::User, QUESTION)]);
        self.shared_before_question(&chat.with_messages(messages), rendered)
    }

    fn last_message_start(&self, chat: &Chat, rendered: &str) -> Option<usize> {
        let mut edited = chat.clone();
        let last = edited.messages.last_mut()?;
        last.content = QUESTION.to_owned();
        last.pictures.clear();
        self.shared_before_question(&edited, rendered)
    }

    fn last_message_end(&self, chat: &Chat, rendered: &str) -> Option<usize> {
        let unprompted = shared(&self.render(chat, false).ok()?, rendered);
        // Some templates print the generation prompt unasked, or treat the last message specially.
        let mut answered = chat.clone();
        answered.messages.push(Message::new(Role::Assistant, ANSWER));
        let answered = self.render(&answered, false).ok();
        Some(answered.map_or(unprompted, |text| shared(&text, rendered).min(unprompted)))
    }

    fn shared_before_question(&self, other: &Chat, rendered: &str) -> Option<usize> {
        let text = self.render(other, true).ok()?;
        Some(shared(text.rsplit_once(QUESTION)?.0, rendered))
    }
}

/// Agents wrap their notes in tags, and may follow the question with a system message.
fn notes_end(chat: &Chat, rendered: &str) -> Option<usize> {
    let last = chat.messages.iter().rfind(|message| message.role != Role::System)?;
    let question = (last.role == Role::User).then(|| last.content.trim())?;
    let (_, words) = question.rsplit_once("\n</")?.1.split_once('\n')?;
    Some(rendered.rfind(question)? + question.len() - words.trim_start().len())
}

/// The length of the longest common prefix.
fn shared(a: &str, b: &str) -> usize {
    a.floor_char_boundary(a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count())
}
