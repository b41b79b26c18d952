//! What SGLang prints goes to our log, without its key, which it prints among its settings.

use secrecy::{ExposeSecret, SecretString};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};

const LINE_BYTES: u64 = 1 << 20;
const QUOTED_CHARS: usize = 500;

#[derive(Clone, Default)]
pub struct Ending {
    pub status: String,
    pub last_words: String,
}

/// Logs each line. At the end it gives the last that names an error, or else the very last.
pub async fn relay(printed: impl AsyncRead + Unpin, key: SecretString) -> String {
    let (mut printed, mut bytes) = (BufReader::new(printed), Vec::new());
    let (mut last_words, mut saw_error) = ("it printed nothing".to_owned(), false);
    while let Ok(1..) = (&mut printed).take(LINE_BYTES).read_until(b'\n', &mut bytes).await {
        let text = String::from_utf8_lossy(&bytes).replace(key.expose_secret(), "(hidden)");
        bytes.clear();
        // Of a progress bar, only its last state.
        let Some(line) = text.trim_end().rsplit('\r').next().filter(|line| !line.is_empty()) else {
            continue;
        };
        tracing::info!(target: "sglang", "sglang: {line}");
        let is_error = names_an_error(line);
        if is_error || !saw_error {
            (last_words, saw_error) = (line.chars().take(QUOTED_CHARS).collect(), is_error);
        }
    }
    last_words
}

/// The end of a Python traceback, or a complaint of its argument parser or of the dynamic loader.
fn names_an_error(line: &str) -> bool {
    let first_word = line.split(' ').next().unwrap_or_default();
    first_word.ends_with("Error:") || first_word.ends_with("Exception:") || line.contains(": error")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_last_words_are_the_error_and_not_the_noise_after_it() {
        let last_words = |text: &'static str| relay(text.as_bytes(), "k3y".into());
        let crash = "Traceback:\n  raise OSError: no\nValueError: bad k3y\nReceived sigquit\n";
        assert_eq!(last_words(crash).await, "ValueError: bad (hidden)");
        assert_eq!(last_words("one\n 10%\r100%\n\n").await, "100%");
    }
}
