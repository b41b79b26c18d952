//! Turns a reply's bytes into text that is safe to send: whole characters, and no part of a stop string.
//!
//! What it gives out, joined, is the lossy UTF-8 decoding of the bytes before the first stop string.

use std::ops::Range;

pub struct ReplyText {
    /// What has not been given out.
    unsent: Vec<u8>,
    /// Where control tokens are spelled in it. They count for stop strings, and are never given out.
    hidden: Vec<Range<usize>>,
    stops: Vec<String>,
    stopped: Option<Stopped>,
}

#[derive(Clone, Copy)]
pub struct Stopped {
    /// Which stop string it was.
    pub index: usize,
    /// How many of the last visible bytes belong to the stop string, or follow it.
    pub cut_bytes: usize,
}

impl ReplyText {
    pub fn new(stops: Vec<String>) -> Self {
        Self { unsent: Vec::new(), hidden: Vec::new(), stops, stopped: None }
    }

    /// Takes a token's bytes, and gives the text that can no longer change.
    pub fn push(&mut self, piece: &[u8]) -> String {
        self.unsent.extend_from_slice(piece);
        let stops = || {
            self.stops.iter().map(String::as_bytes).enumerate().filter(|(_, stop)| !stop.is_empty())
        };
        let found = stops().filter_map(|(index, stop)| {
            let mut windows = self.unsent.windows(stop.len()).enumerate();
            let is_match = |&(at, window): &(usize, &[u8])| {
                window == stop && self.is_whole(at..at + stop.len())
            };
            Some((windows.find(is_match)?.0, index))
        });
        if let Some((at, index)) = found.min() {
            let text = self.send_until(at);
            self.stopped =
                Some(Stopped { index, cut_bytes: self.take_until(self.unsent.len()).len() });
            return text;
        }
        let may_stop = |&from: &usize| {
            self.is_whole(from..from)
                && stops().any(|(_, stop)| stop.starts_with(&self.unsent[from..]))
        };
        let clear = (0..self.unsent.len()).find(may_stop).unwrap_or(self.unsent.len());
        self.send_characters(clear)
    }

    /// The same for a control token, which shows nothing but may be part of a stop string.
    pub fn push_hidden(&mut self, spelling: &[u8]) -> String {
        let is_named =
            |name: &str| !name.is_empty() && self.stops.iter().any(|stop| stop.contains(name));
        if !str::from_utf8(spelling).is_ok_and(is_named) {
            return String::new();
        }
        self.hidden.push(self.unsent.len()..self.unsent.len() + spelling.len());
        self.push(spelling)
    }

    /// Whether neither end of `bytes` lies inside a control token.
    fn is_whole(&self, bytes: Range<usize>) -> bool {
        let is_inside =
            |at: usize| self.hidden.iter().any(|token| token.start < at && at < token.end);
        !is_inside(bytes.start) && !is_inside(bytes.end)
    }

    /// The same for bytes in which a stop string does not count.
    pub fn push_unwatched(&mut self, piece: &[u8]) -> String {
        if piece.is_empty() {
            return String::new();
        }
        self.unsent.extend_from_slice(piece);
        self.send_characters(self.unsent.len())
    }

    /// Sends the bytes before `end`, less a character that is still unfinished there.
    fn send_characters(&mut self, end: usize) -> String {
        let chunks = self.unsent[..end].utf8_chunks();
        let tail = chunks.last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        self.send_until(end - if unfinished { tail.len() } else { 0 })
    }

    /// Gives whatever was held back.
    pub fn flush(&mut self) -> String {
        self.send_until(self.unsent.len())
    }

    fn send_until(&mut self, end: usize) -> String {
        String::from_utf8_lossy(&self.take_until(end)).into_owned()
    }

    /// Removes the bytes before `end`, and gives the visible ones.
    fn take_until(&mut self, end: usize) -> Vec<u8> {
        let is_visible =
            |(at, _): &(usize, u8)| !self.hidden.iter().any(|token| token.contains(at));
        let taken =
            self.unsent.drain(..end).enumerate().filter(is_visible).map(|(_, byte)| byte).collect();
        self.hidden.retain(|token| token.start >= end);
        for token in &mut self.hidden {
            *token = token.start - end..token.end - end;
        }
        taken
    }

    pub fn has_stops(&self) -> bool {
        !self.stops.is_empty()
    }

    pub fn stopped(&self) -> Option<Stopped> {
        self.stopped
    }

    pub fn stop(&self, index: usize) -> &str {
        &self.stops[index]
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn any_cut_into_tokens_gives_the_text_before_the_stop(
            pieces in vec(vec(select(&b"ab\xE4\xBD\xA0\xFF"[..]), 0..4), 0..12),
            stop in select(&["aab", "你a", "bb"][..]),
        ) {
            let mut reply = ReplyText::new(vec![stop.to_owned()]);
            let mut text = String::new();
            for piece in &pieces {
                if reply.stopped().is_none() {
                    text += &reply.push(piece);
                }
            }
            text += &reply.flush();

            let whole = String::from_utf8_lossy(&pieces.concat()).into_owned();
            prop_assert_eq!(Some(text.as_str()), whole.split(stop).next());
            prop_assert_eq!(reply.stopped().is_some(), whole.contains(stop));
        }
    }
}
