//! Where a prompt first differs from a stored state, and what that cost. Pure.
//!
//! The excerpts come from the tokens, because those decide reuse. The messages only say in which
//! of them the difference lies.

use std::collections::HashSet;

use crate::domain::{Chat, Message, Role, State, StateId, Token, Vocabulary};
use crate::service::reuse::fit;

/// Characters of an excerpt on each side of what changed, and the most that it shows of that.
const CONTEXT: usize = 60;
/// The texts are alike again once this many characters in a row are equal.
const ALIKE_CHARS: usize = 12;
/// The same in tokens. Fewer would match on the template's markers alone.
const ALIKE_TOKENS: usize = 8;
/// Tokens after the difference that are spelled out, which is enough for any excerpt.
const SPELLED: usize = 12 * CONTEXT;

/// What a request sent.
#[derive(Clone, Copy)]
pub struct SentPrompt<'a> {
    pub tokens: &'a [Token],
    /// The tokens were made from text, so a stored reply may replace those that spell it.
    pub respell: bool,
    pub chat: Option<&'a Chat>,
    /// How many of the tokens were not computed.
    pub reused: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    /// The stored state that the prompt differs from.
    pub state: StateId,
    pub part: Part,
    /// Tokens that were computed although that state has them too.
    pub recomputed_tokens: u32,
    pub excerpts: Option<Excerpts>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Message {
        index: usize,
        role: Role,
    },
    Tools,
    /// The same messages and tools were rendered differently.
    Template,
    /// One of the two is no chat.
    Prompt,
}

/// The stored text is `before + was + after_was`, and the sent one `before + now + after_now`.
#[derive(Clone, Debug, PartialEq)]
pub struct Excerpts {
    pub before: String,
    pub was: String,
    pub now: String,
    pub after_was: String,
    pub after_now: String,
}

impl Change {
    /// Nothing, if the one only goes on from the other.
    pub fn between(state: &State, sent: SentPrompt, vocabulary: &Vocabulary) -> Option<Self> {
        let fit = fit(state, sent.tokens, sent.respell, vocabulary);
        let (stored, at) = (&state.transcript.tokens, fit.diverged_at? as usize);
        let spell = |tokens: &[Token]| {
            let bytes = vocabulary.spell(&tokens[..tokens.len().min(at + SPELLED)]);
            String::from_utf8_lossy(&bytes).into_owned()
        };
        let (old, new) = (spell(stored), spell(&fit.tokens));
        let (common, sent_rest) = new.split_at(common_start(&old, &new).len());
        let part = match state.transcript.chat.as_ref().zip(sent.chat) {
            Some((stored, sent)) => locate(stored, sent, common, sent_rest),
            None => Part::Prompt,
        };
        let from = at.min(sent.reused as usize);
        let computed = fit.tokens.get(sent.reused as usize..).unwrap_or_default();
        Some(Self {
            state: state.id,
            part,
            recomputed_tokens: count_repeated(&stored[from..], computed),
            excerpts: Some(Excerpts::around(common, &old[common.len()..], sent_rest)),
        })
    }
}

fn common_start<'a>(a: &'a str, b: &str) -> &'a str {
    let length = a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
    &a[..a.floor_char_boundary(length)]
}

/// The part in which the rendered prompts, equal through `common`, go separate ways.
fn locate(stored: &Chat, sent: &Chat, common: &str, sent_rest: &str) -> Part {
    let pairs = stored.messages.iter().zip(&sent.messages).enumerate();
    let mut differing = pairs.filter(|(_, (old, new))| old != new);
    // A template may leave a difference out, as it does old reasoning, so the first need not be it.
    let differs_here = |old: &Message, new: &Message| {
        let (shared, rest) = new.content.split_at(common_start(&old.content, &new.content).len());
        let next = String::from_iter(rest.trim().chars().take(ALIKE_CHARS));
        old.content != new.content
            && common.trim_end().ends_with(shared.trim())
            && sent_rest.trim_start().starts_with(&next)
    };
    let is_reached = |index: usize| {
        index.checked_sub(1).is_none_or(|last| common.contains(sent.messages[last].content.trim()))
    };
    let message =
        |(index, (_, new)): (usize, (_, &Message))| Part::Message { index, role: new.role };
    (differing.clone().find(|(_, (old, new))| differs_here(old, new)).map(message))
        .or((stored.tools != sent.tools).then_some(Part::Tools))
        .or_else(|| differing.next().filter(|(index, _)| is_reached(*index)).map(message))
        .unwrap_or(Part::Template)
}

/// How many of `sent` lie in runs that `stored` has too, wherever it has them.
fn count_repeated(stored: &[Token], sent: &[Token]) -> u32 {
    let known: HashSet<_> = stored.windows(ALIKE_TOKENS).collect();
    let (mut count, mut counted_until) = (0, 0);
    for (start, _) in sent.windows(ALIKE_TOKENS).enumerate().filter(|(_, it)| known.contains(it)) {
        count += start + ALIKE_TOKENS - start.max(counted_until);
        counted_until = start + ALIKE_TOKENS;
    }
    count as u32
}

impl Excerpts {
    /// Both texts start with `common`. What changed is widened to whole words.
    fn around(common: &str, stored_rest: &str, sent_rest: &str) -> Self {
        let start = common.char_indices().nth_back(CONTEXT + CONTEXT / 2).map_or(0, |it| it.0);
        let text = |rest: &str| Vec::from_iter(common[start..].chars().chain(rest.chars()));
        let (old, new, at) = (text(stored_rest), text(sent_rest), common[start..].chars().count());

        let splits_word = |i, j| is_inside_word(&old, i) || is_inside_word(&new, j);
        let from =
            (at.saturating_sub(CONTEXT / 2)..=at).rfind(|&i| !splits_word(i, i)).unwrap_or(at);
        let (i, j) = alike_again(&old[at..], &new[at..]);
        let more = (0..ALIKE_CHARS * 2).find(|more| !splits_word(at + i + more, at + j + more));
        let split = |text: &[char], length: usize| {
            let end = (at + length + more.unwrap_or(0)).min(text.len());
            let mut changed = String::from_iter(&text[from..end.min(from + CONTEXT)]);
            if end > from + CONTEXT {
                changed.push('…');
            }
            (changed, String::from_iter(text[end..].iter().take(CONTEXT)))
        };
        let ((was, after_was), (now, after_now)) = (split(&old, i), split(&new, j));
        let before = String::from_iter(&old[from.saturating_sub(CONTEXT)..from]);
        Self { before, was, now, after_was, after_now }
    }
}

/// A time, a date and a path each count as one word.
fn is_inside_word(text: &[char], at: usize) -> bool {
    let is_letter = |at: usize| text.get(at).is_some_and(|it| it.is_alphanumeric());
    let joins = |at: usize| text.get(at).is_some_and(|it| ":-./_".contains(*it));
    let is_word =
        |at: usize| is_letter(at) || joins(at) && at > 0 && is_letter(at - 1) && is_letter(at + 1);
    at > 0 && is_word(at - 1) && is_word(at)
}

/// The fewest characters to skip in each text until they are alike, or else all of both.
fn alike_again(old: &[char], new: &[char]) -> (usize, usize) {
    fn next(text: &[char], at: usize) -> Option<&[char]> {
        text.get(at..text.len().min(at + ALIKE_CHARS))
    }
    let mut skips = (0..=4 * CONTEXT).flat_map(|sum| (0..=sum).map(move |i| (i, sum - i)));
    let found = skips.find(|&(i, j)| next(old, i).is_some_and(|it| Some(it) == next(new, j)));
    found.unwrap_or((old.len(), new.len()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn excerpts(stored: &str, sent: &str) -> Excerpts {
        let at = common_start(stored, sent).len();
        Excerpts::around(&stored[..at], &stored[at..], &sent[at..])
    }

    #[test]
    fn a_change_is_told_in_whole_words() {
        for (was, now) in [
            ("Monday", "Friday"),
            ("12:01:33", "12:07:45"),
            ("2026-01-09", "2026-01-10"),
            ("home/ada/x.rs", "home/bob/x.rs"),
            ("cat", "cats"),
            ("é", "è"),
            ("red fox", "blue whale"),
        ] {
            let text = |word| format!("It is {word}. You are a helpful assistant.");
            let found = excerpts(&text(was), &text(now));
            assert_eq!((&*found.before, &*found.was, &*found.now), ("It is ", was, now));
            assert_eq!(found.after_was, ". You are a helpful assistant.");
        }
        let added =
            excerpts("Be brief. Answer in English.", "Be brief. No lists. Answer in English.");
        assert_eq!((&*added.was, &*added.now), ("", "No lists. "));
    }

    #[test]
    fn a_difference_that_the_template_leaves_out_is_not_blamed() {
        let chat = |reply: &str, question: &str| Chat {
            messages: vec![
                Message::new(Role::Assistant, reply),
                Message::new(Role::User, question),
            ],
            ..Chat::default()
        };
        let (stored, mut sent) = (chat("<think>a</think>Hi", "One"), chat("Hi", "Two"));
        let second = Part::Message { index: 1, role: Role::User };
        assert_eq!(locate(&stored, &sent, "A: Hi U: ", "Two A:"), second);

        assert_eq!(locate(&sent, &sent, "Date: ", "Friday"), Part::Template);
        assert_eq!(locate(&chat("Hi", "One"), &sent, "Date: ", "Friday"), Part::Template);
        sent.tools.push(json!({"name": "f"}));
        assert_eq!(locate(&stored, &sent, "Tools: ", "f"), Part::Tools);
    }

    #[test]
    fn only_what_was_stored_before_counts_as_computed_again() {
        let stored = Vec::from_iter(0..100);
        let sent = Vec::from_iter((50..70).chain(200..300).chain(0..30).chain(90..93));
        assert_eq!(count_repeated(&stored, &sent), 50);
    }

    proptest! {
        #[test]
        fn excerpts_are_short_and_come_from_their_texts(
            common in "[aé. ]{0,200}", old in "[abé: ]{0,200}", new in "[abé: ]{0,200}",
        ) {
            let (stored, sent) = (format!("{common}{old}"), format!("{common}{new}"));
            let Excerpts { before, was, now, after_was, after_now } = excerpts(&stored, &sent);
            for (whole, changed, after) in [(stored, was, after_was), (sent, now, after_now)] {
                let excerpt = format!("{before}{changed}{after}");
                prop_assert!(excerpt.chars().count() <= 3 * CONTEXT + 1);
                prop_assert!(excerpt.split('…').all(|part| whole.contains(part)));
            }
        }
    }
}
