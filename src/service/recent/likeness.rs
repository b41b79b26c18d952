//! Whether a prompt is recognisably a changed version of another. Pure.
//!
//! Only what the callers wrote is compared, since any two chats share their template's words.

use std::collections::HashSet;

use crate::domain::{Chat, Role};

/// Words in a row that count as a repeat. Fewer are common to any two texts.
const RUN: usize = 3;
/// Bytes of words that must be repeated after a difference. With fewer, only the ending is new.
const LEAST_REPEATED: usize = 20;

/// Either the first part that differs is mostly as it was, or all from there on is.
pub fn is_version_of_chat(stored: &Chat, sent: &Chat) -> bool {
    let old = parts(stored);
    let new = parts(sent);
    let Some(at) = old.iter().zip(&new).position(|(old, new)| old != new) else {
        return true;
    };
    let part = Overlap::of(&old[at], &new[at]);
    // A client that returns a reply or a result with another ending is still in the same chat.
    let role = at.checked_sub(1).map(|index| sent.messages[index].role);
    let is_returned = matches!(role, Some(Role::Assistant | Role::Tool));
    part.is_mostly_alike() && (is_returned || part.repeated >= LEAST_REPEATED)
        || Overlap::of(&old[at..].join("\n"), &new[at..].join("\n")).goes_on_alike()
}

pub fn is_version_of_text(stored: &str, sent: &str) -> bool {
    Overlap::of(stored, sent).goes_on_alike()
}

/// The tools, and then each message.
fn parts(chat: &Chat) -> Vec<String> {
    let tools = chat.tools.iter().map(ToString::to_string).collect();
    let messages = chat.messages.iter().map(|message| {
        let calls =
            message.tool_calls.iter().map(|call| format!(" {} {}", call.name, call.arguments));
        [message.content.clone()].into_iter().chain(calls).collect()
    });
    [tools].into_iter().chain(messages).collect()
}

/// How two texts compare, in bytes of their words.
struct Overlap {
    common_start: usize,
    stored_rest: usize,
    sent_rest: usize,
    /// What the sent rest repeats of the stored one.
    repeated: usize,
}

impl Overlap {
    fn of(stored: &str, sent: &str) -> Self {
        let old = words(stored);
        let new = words(sent);
        let shared = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
        let (common, old) = old.split_at(shared);
        let new = &new[shared..];

        let known: HashSet<_> = old.windows(RUN).collect();
        let mut repeated = 0;
        let mut counted_until = 0;
        for (start, _) in new.windows(RUN).enumerate().filter(|(_, run)| known.contains(run)) {
            repeated += bytes(&new[start.max(counted_until)..start + RUN]);
            counted_until = start + RUN;
        }
        Self {
            common_start: bytes(common),
            stored_rest: bytes(old),
            sent_rest: bytes(new),
            repeated,
        }
    }

    fn is_mostly_alike(&self) -> bool {
        let longer = self.common_start + self.stored_rest.max(self.sent_rest);
        is_most(self.common_start + self.repeated, longer)
    }

    /// Either text may go on further than the other.
    fn goes_on_alike(&self) -> bool {
        self.repeated >= LEAST_REPEATED
            && is_most(self.repeated, self.stored_rest.min(self.sent_rest))
    }
}

fn is_most(part: usize, whole: usize) -> bool {
    3 * part >= 2 * whole
}

/// A script that has no spaces is split at each character, which takes three bytes or more.
fn words(text: &str) -> Vec<&str> {
    let is_wide = |letter: char| letter.len_utf8() >= 3;
    let spaced = text.split(|letter: char| !letter.is_alphanumeric());
    spaced.flat_map(|word| word.split_inclusive(is_wide)).collect()
}

fn bytes(words: &[&str]) -> usize {
    words.iter().map(|word| word.len()).sum()
}
