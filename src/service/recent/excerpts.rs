//! The words that changed between two texts, and a little of what is around them. Pure.

/// Characters of an excerpt on each side of what changed, and the most that it shows of that.
pub const CONTEXT: usize = 60;
/// The texts are alike again once this many characters in a row are equal.
pub const ALIKE_CHARS: usize = 12;
/// How far a change is widened to each side, in search of a word's or a date's end.
const WIDEST: usize = 40;
const CALENDAR: &str = "january february march april may june july august september october \
    november december monday tuesday wednesday thursday friday saturday sunday";

/// The stored text is `before + was + after_was`, and the sent one `before + now + after_now`.
#[derive(Clone, Debug, PartialEq)]
pub struct Excerpts {
    pub before: String,
    pub was: String,
    pub now: String,
    pub after_was: String,
    pub after_now: String,
}

pub fn common_start<'a>(a: &'a str, b: &str) -> &'a str {
    let length = a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
    &a[..a.floor_char_boundary(length)]
}

impl Excerpts {
    /// Both texts start with `common`. What changed is widened to whole words and dates.
    pub fn around(common: &str, stored_rest: &str, sent_rest: &str) -> Self {
        let start = common.char_indices().nth_back(CONTEXT + WIDEST).map_or(0, |it| it.0);
        let text = |rest: &str| Vec::from_iter(common[start..].chars().chain(rest.chars()));
        let (old, new, at) = (text(stored_rest), text(sent_rest), common[start..].chars().count());

        let splits_word = |i, j| is_inside_word(&old, i) || is_inside_word(&new, j);
        let from = (at.saturating_sub(WIDEST)..=at).rfind(|&i| !splits_word(i, i)).unwrap_or(at);
        let (i, j) = alike_again(&old[at..], &new[at..]);
        let more = (0..WIDEST).find(|more| !splits_word(at + i + more, at + j + more));
        let split = |text: &[char], length: usize| {
            let end = (at + length + more.unwrap_or(0)).min(text.len());
            (quote(text, from, end), String::from_iter(text[end..].iter().take(CONTEXT)))
        };
        let ((was, after_was), (now, after_now)) = (split(&old, i), split(&new, j));
        let before = String::from_iter(&old[from.saturating_sub(CONTEXT)..from]);
        Self { before, was, now, after_was, after_now }
    }
}

/// A stretch that is too long ends with its last whole word, or where it must if it has none.
fn quote(text: &[char], from: usize, end: usize) -> String {
    let limit = from + CONTEXT;
    if end <= limit {
        return String::from_iter(&text[from..end]);
    }
    let cut = (from + 1..=limit).rfind(|&at| !is_inside_word(text, at)).unwrap_or(limit);
    String::from_iter(text[from..cut].iter().chain(&['…']))
}

/// A time, a date and a path each count as one word.
fn is_inside_word(text: &[char], at: usize) -> bool {
    let is_letter = |at: usize| text.get(at).is_some_and(|it| it.is_alphanumeric());
    let joins = |at: usize| text.get(at).is_some_and(|it| ":-./_".contains(*it));
    let is_joint = |at: usize| joins(at) && at > 0 && is_letter(at - 1) && is_letter(at + 1);
    let is_word = |at: usize| is_letter(at) || is_joint(at) || is_gap_in_date(text, at);
    at > 0 && is_word(at - 1) && is_word(at)
}

/// The spaces and commas of `Friday, January 2, 2026` and `2nd Jan 2026`.
fn is_gap_in_date(text: &[char], at: usize) -> bool {
    let is_gap = |it: &&char| matches!(it, ' ' | ',');
    if !text.get(at).is_some_and(|it| is_gap(&it)) {
        return false;
    }
    let is_letter = |it: &&char| it.is_alphanumeric();
    let backwards = text[..at].iter().rev().skip_while(is_gap).take_while(is_letter);
    let left = String::from_iter(Vec::from_iter(backwards).into_iter().rev());
    let right = String::from_iter(text[at..].iter().skip_while(is_gap).take_while(is_letter));

    // A name may be cut short, as in `Sept`.
    let is_name = |word: &str| {
        word.len() >= 3
            && word.starts_with(char::is_uppercase)
            && CALENDAR.split(' ').any(|name| name.starts_with(&word.to_lowercase()))
    };
    let is_day = |word: &str| {
        let digits = ["st", "nd", "rd", "th"].iter().find_map(|end| word.strip_suffix(end));
        matches!(digits.unwrap_or(word).parse(), Ok(1..=31_u32))
    };
    let is_year = |word: &str| matches!(word.parse(), Ok(1900..=2199_u32));
    is_name(&left) && (is_name(&right) || is_day(&right) || is_year(&right))
        || is_day(&left) && (is_name(&right) || is_year(&right))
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
            ("January 2", "January 3"),
            ("Fri, Jan 2nd, 2026", "Fri, Jan 9th, 2026"),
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
