//! Joins a request's messages to a stored conversation. Pure.

use crate::domain::{Chat, Message, Role};
use crate::service::History;

/// Set on a stored chat whose first message is a response's `instructions`.
const INSTRUCTED: &str = "snapserve_instructions";

/// After a restore some clients send the whole history again, and others only what is new.
pub fn guess(stored: Option<&Chat>, sent: &[Message]) -> History {
    let opening = stored.and_then(|chat| {
        let first_user = chat.messages.iter().position(|message| message.role == Role::User)?;
        Some(&chat.messages[..=first_user])
    });
    let answered = sent.iter().any(|message| message.role == Role::Assistant);
    if answered || opening.is_some_and(|opening| sent.starts_with(opening)) {
        History::Full
    } else {
        History::Append
    }
}

/// The stored chat followed by the new messages, less a repeated system prompt.
pub fn append(stored: &Chat, new: Chat) -> Chat {
    let repeats = |(new, old): &(&Message, &Message)| new.role == Role::System && new == old;
    let repeated = new.messages.iter().zip(&stored.messages).take_while(repeats).count();
    let mut chat = stored.clone();
    chat.messages.extend(new.messages.into_iter().skip(repeated));
    chat.template_arguments.extend(new.template_arguments);
    if !new.tools.is_empty() {
        chat.tools = new.tools;
    }
    chat
}

pub fn without_instructions(chat: &Chat) -> &[Message] {
    let instructed = chat.template_arguments.contains_key(INSTRUCTED);
    chat.messages.get(usize::from(instructed)..).unwrap_or_default()
}

/// A response takes the messages of the one before, but neither its instructions nor its tools.
pub fn respond(previous: Option<&Chat>, instructions: Option<String>, mut new: Chat) -> Chat {
    let earlier = previous.map_or(&[][..], without_instructions);
    if instructions.is_some() {
        new.template_arguments.insert(INSTRUCTED.to_owned(), true.into());
    }
    let system = instructions.map(|text| Message::new(Role::System, text));
    new.messages.splice(..0, system.into_iter().chain(earlier.iter().cloned()));
    new
}

/// Other messages under the stored chat's tools and settings.
pub fn rewrite(stored: Option<&Chat>, messages: Vec<Message>) -> Chat {
    let mut chat = stored.unwrap_or(&Chat::default()).with_messages(messages);
    chat.template_arguments.remove(INSTRUCTED);
    chat
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a message, and its first letter the role.
    fn chat(words: &str) -> Chat {
        let message = |word: &str| match &word[..1] {
            "s" => Message::new(Role::System, word),
            "u" => Message::new(Role::User, word),
            _ => Message::new(Role::Assistant, word),
        };
        Chat { messages: words.split(' ').map(message).collect(), ..Chat::default() }
    }

    #[test]
    fn a_whole_history_is_told_from_a_new_message() {
        let guessed = |sent| guess(Some(&chat("s1 u1 a1 u2 a2")), &chat(sent).messages);
        assert_eq!(["s1 u1 a1 u2 a2 u3", "u9 a9 u3", "s1 u1"].map(guessed), [History::Full; 3]);
        assert_eq!(["u3", "s1 u3", "u1"].map(guessed), [History::Append; 3]);
    }

    #[test]
    fn only_a_repeated_system_prompt_is_dropped() {
        assert_eq!(append(&chat("s1 u1 a1"), chat("s1 u1")), chat("s1 u1 a1 u1"));
        assert_eq!(append(&chat("s1 u1 a1"), chat("s2 u2")), chat("s1 u1 a1 s2 u2"));
    }

    #[test]
    fn instructions_belong_to_one_response() {
        let first = respond(None, Some("s1".into()), chat("s2 u1"));
        assert_eq!(first.messages, chat("s1 s2 u1").messages);
        assert_eq!(respond(Some(&first), None, chat("u2")), chat("s2 u1 u2"));
    }
}
