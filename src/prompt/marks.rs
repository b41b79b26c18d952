//! While a chat is rendered, each picture is a *mark* in its message's text. So repairs and the
//! template move it with that text.
//!
//! A mark begins with letters that each process draws anew and shows to nobody, so no caller's text
//! can be one.

use std::sync::LazyLock;

use crate::domain::{Chat, Digest, Picture};
use crate::sys::random_bytes;

static OPENING: LazyLock<String> =
    LazyLock::new(|| format!("picture{}", hex::encode(random_bytes::<16>())));

const ID_DIGITS: usize = 2 * size_of::<Digest>();

pub fn mark(id: Digest) -> String {
    format!("{}{id}", *OPENING)
}

/// The text before its first mark, the id of that picture, and the text after it.
pub fn split_at_mark(text: &str) -> Option<(&str, Digest, &str)> {
    let (before, rest) = text.split_once(&*OPENING)?;
    let (id, after) = rest.split_at_checked(ID_DIGITS)?;
    Some((before, id.parse().ok()?, after))
}

pub(super) fn write_marks(chat: &mut Chat) {
    for message in &mut chat.messages {
        for (offset, Picture { id, .. }) in message.pictures.drain(..).rev() {
            message.content.insert_str(offset, &mark(id));
        }
    }
}

/// For a text that a caller gets to see.
pub(super) fn without_marks(text: &str) -> String {
    text.replace(&*OPENING, "picture ")
}

/// Moves each mark into the place of the `placeholder` that a template has printed before it.
pub(super) fn replace_placeholders(mut text: &str, placeholder: &str) -> String {
    let mut replaced = String::with_capacity(text.len());
    while let Some((before, id, after)) = split_at_mark(text) {
        let (printed, space) = before.split_at(before.trim_end().len());
        match printed.strip_suffix(placeholder) {
            Some(kept) => replaced.extend([kept, &mark(id), space]),
            None => replaced.extend([before, &mark(id)]),
        }
        text = after;
    }
    replaced + text
}
