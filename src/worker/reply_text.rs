//! Turns a reply's bytes into text that is safe to send: whole characters, and no part of a stop string.
//!
//! What it gives out, joined, is the lossy UTF-8 decoding of the bytes before the first stop string.

pub struct ReplyText {
    bytes: Vec<u8>,
    sent: usize,
    stops: Vec<String>,
    stopped_by: Option<usize>,
}

impl ReplyText {
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { bytes: Vec::new(), sent: 0, stops, stopped_by: None }
    }

    /// Takes a token's bytes, and gives the text that can no longer change.
    pub fn push(&mut self, piece: &[u8]) -> String {
        self.bytes.extend_from_slice(piece);
        let unsent = &self.bytes[self.sent..];
        let found = self.stops.iter().enumerate().filter_map(|(index, stop)| {
            Some((unsent.windows(stop.len()).position(|window| window == stop.as_bytes())?, index))
        });
        if let Some((at, index)) = found.min() {
            self.bytes.truncate(self.sent + at);
            self.stopped_by = Some(index);
            return self.flush();
        }
        let may_stop = |from: &usize| {
            self.stops.iter().any(|stop| stop.as_bytes().starts_with(&unsent[*from..]))
        };
        let clear = (0..unsent.len()).find(may_stop).unwrap_or(unsent.len());
        self.send_characters(self.sent + clear)
    }

    /// The same for bytes in which a stop string does not count.
    pub fn push_unwatched(&mut self, piece: &[u8]) -> String {
        if piece.is_empty() {
            return String::new();
        }
        self.bytes.extend_from_slice(piece);
        self.send_characters(self.bytes.len())
    }

    /// Sends the bytes before `end`, less a character that is still unfinished there.
    fn send_characters(&mut self, end: usize) -> String {
        let chunks = self.bytes[self.sent..end].utf8_chunks();
        let tail = chunks.last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        self.send_until(end - if unfinished { tail.len() } else { 0 })
    }

    /// Gives whatever was held back.
    pub fn flush(&mut self) -> String {
        self.send_until(self.bytes.len())
    }

    fn send_until(&mut self, end: usize) -> String {
        let start = std::mem::replace(&mut self.sent, end);
        String::from_utf8_lossy(&self.bytes[start..end]).into_owned()
    }

    pub fn stopped_by(&self) -> Option<&str> {
        self.stopped_by.map(|index| self.stops[index].as_str())
    }

    /// Everything so far, up to a stop string.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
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
                if reply.stopped_by().is_none() {
                    text += &reply.push(piece);
                }
            }
            text += &reply.flush();

            let whole = String::from_utf8_lossy(&pieces.concat()).into_owned();
            prop_assert_eq!(Some(text.as_str()), whole.split(stop).next());
            prop_assert_eq!(reply.stopped_by().is_some(), whole.contains(stop));
        }
    }
}
