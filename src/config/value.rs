//! A flag, a variable and a file key all arrive as text, and one parser reads them all.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use secrecy::SecretString;
use serde_json::json;

use super::settings::Setting;

pub const GIB: f64 = (1u64 << 30) as f64;

/// A century, or three exbibytes: sums of deadlines and of sizes cannot overflow.
const MAX_AMOUNT: f64 = 3.2e9;

const QUOTED: &str = "has quotes around it, which would be taken as part of it; remove them";

/// What a setting accepts. The texts name the value in the help.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Switch,
    /// Both bounds are allowed.
    Integer(i64, i64),
    Seconds,
    Gigabytes,
    Choice(&'static [&'static str]),
    Text(&'static str),
    /// Text in which a leading `~/` means the home folder.
    Path(&'static str),
    /// Separated by commas.
    List(&'static str),
    Secret,
}

#[derive(Clone, Debug)]
pub enum Value {
    Switch(bool),
    Integer(i64),
    Number(f64),
    Text(String),
    List(Vec<String>),
    Secret(SecretString),
}

/// Why a setting has its value.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Default,
    Flag,
    Variable(String),
    File(PathBuf),
    /// A variable of the pod that this process was restored into.
    Restored(String),
    /// One of SGLang's own options, as it was spelled.
    Sglang(String),
    /// A fact about the machine or the build.
    Host,
    /// Derived from another setting.
    Follows(&'static Setting),
    SnapshotMode,
}

pub fn parse_switch(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "1" | "true" | "on" | "yes" => Some(true),
        "0" | "false" | "off" | "no" => Some(false),
        _ => None,
    }
}

/// Takes SGLang's suffixes too: `8k` is 8,000 and `8K` or `8Ki` is 8,192.
fn parse_integer(text: &str) -> Option<i64> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = match &text[digits.len()..] {
        "" => 1,
        "k" => 1000,
        "K" | "Ki" => 1024,
        _ => return None,
    };
    digits.parse::<i64>().ok()?.checked_mul(unit)
}

/// cmd.exe's `echo` and Docker's `--env-file` keep the quotes that a shell would remove.
fn is_quoted(text: &str) -> bool {
    matches!(text.as_bytes(), [b'"', .., b'"'] | [b'\'', .., b'\''])
}

/// A key must survive the trip through an HTTP header. The error never quotes it.
pub fn parse_secret(text: &str) -> Result<SecretString, String> {
    match text.trim() {
        "" => Err("the key is empty".to_owned()),
        key if is_quoted(key) => Err(format!("the key {QUOTED}")),
        key if key.bytes().all(|byte| matches!(byte, b' '..=b'~')) => Ok(key.into()),
        _ => Err("a key must be one line of printable ASCII".to_owned()),
    }
}

/// The candidate that `word` is most likely a slip for.
pub fn closest(word: &str, candidates: impl IntoIterator<Item = String>) -> Option<String> {
    let word = word.to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| (strsim::jaro_winkler(&word, &candidate.to_lowercase()), candidate))
        .filter(|(likeness, _)| *likeness > 0.85)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

impl Kind {
    pub(super) fn parse(self, text: &str) -> Result<Value, String> {
        let text = text.trim();
        let expected = |what: &str| format!("expected {what}, got {text:?}");
        let amount = |unit: &str| match text.parse::<f64>() {
            Ok(number) if (0.0..=MAX_AMOUNT).contains(&number) => Ok(Value::Number(number)),
            _ => Err(expected(&format!("a number of {unit} from 0 to {MAX_AMOUNT}"))),
        };
        match self {
            Self::Switch => {
                parse_switch(text).map(Value::Switch).ok_or_else(|| expected("true or false"))
            }
            Self::Integer(least, most) => parse_integer(text)
                .filter(|number| (least..=most).contains(number))
                .map(Value::Integer)
                .ok_or_else(|| expected(&format!("a whole number from {least} to {most}"))),
            Self::Seconds => amount("seconds"),
            Self::Gigabytes => amount("GiB"),
            Self::Choice(choices) => {
                let choice = text.to_lowercase().replace('-', "_");
                if choices.contains(&choice.as_str()) {
                    Ok(Value::Text(choice))
                } else {
                    Err(expected(&choices.join(" or ")))
                }
            }
            Self::Text(_) | Self::Path(_) if text.is_empty() => Err(expected("a value")),
            Self::Path(_) if is_quoted(text) => Err(format!("the path {QUOTED}")),
            Self::Text(_) | Self::Path(_) => Ok(Value::Text(text.to_owned())),
            Self::List(_) => {
                let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
                Ok(Value::List(items.map(str::to_owned).collect()))
            }
            Self::Secret => parse_secret(text).map(Value::Secret),
        }
    }
}

impl Value {
    /// For people to read: a secret shows only that it is set.
    pub fn to_json(&self) -> serde_json::Value {
        match self {
            Self::Switch(on) => json!(on),
            Self::Integer(number) => json!(number),
            Self::Number(number) if number.fract() == 0.0 => json!(*number as u64),
            Self::Number(number) => json!(number),
            Self::Text(text) => json!(text),
            Self::List(items) => json!(items),
            Self::Secret(_) => json!("(hidden)"),
        }
    }
}

impl From<PathBuf> for Value {
    fn from(path: PathBuf) -> Self {
        Self::Text(path.to_string_lossy().into_owned())
    }
}

impl Source {
    /// Whether someone chose the value, as opposed to a default or a rule.
    pub fn is_asked(&self) -> bool {
        !matches!(self, Self::Default | Self::Host | Self::Follows(_) | Self::SnapshotMode)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Flag => f.write_str("flag"),
            Self::Variable(name) => write!(f, "environment {name}"),
            Self::File(path) => write!(f, "file {}", path.display()),
            Self::Restored(name) => write!(f, "restored environment {name}"),
            Self::Sglang(spelling) => write!(f, "SGLang's {spelling}"),
            Self::Host => f.write_str("host"),
            Self::Follows(setting) => write!(f, "follows {}", setting.key()),
            Self::SnapshotMode => f.write_str("snapshot mode"),
        }
    }
}

/// The Rust types that a value can be read as.
pub trait FromValue: Sized {
    fn from_value(value: &Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($($type:ty),+: $pattern:pat => $result:expr;)*) => {$($(
        impl FromValue for $type {
            fn from_value(value: &Value) -> Option<Self> {
                match value {
                    $pattern => $result,
                    _ => None,
                }
            }
        }
    )+)*};
}

from_value! {
    bool: Value::Switch(on) => Some(*on);
    u16, u32, i32, u64, usize: Value::Integer(number) => (*number).try_into().ok();
    f64: Value::Number(number) => Some(*number);
    Duration: Value::Number(seconds) => Some(Duration::from_secs_f64(*seconds));
    String, PathBuf: Value::Text(text) => Some(text.into());
    Vec<String>: Value::List(items) => Some(items.clone());
    SecretString: Value::Secret(secret) => Some(secret.clone());
}
