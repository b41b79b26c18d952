//! The types that a setting can have. Flags, variables and file keys all arrive as text, so each
//! type has one parser.

use std::path::PathBuf;
use std::time::Duration;

use secrecy::SecretString;
pub use serde_json::Value as Json;
use serde_json::json;
use strum::VariantNames;

use super::resolved::{CacheType, HealthFailurePolicy, SamplingDefaults, Trigger, UnstoredState};
use super::settings::{LogFormat, Worker};

pub const GIB: f64 = (1u64 << 30) as f64;

/// A century, or three exbibytes: sums of deadlines and of sizes cannot overflow.
const MAX_AMOUNT: f64 = 3.2e9;

const QUOTED: &str = "has quotes around it, which would be taken as part of it; remove them";

/// How a value is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Switch,
    Choice(&'static [&'static str]),
    Text,
    /// Text in which a leading `~/` means the home folder.
    Path,
    /// Separated by commas.
    List,
    Secret,
}

/// The least and the most that an integer may be.
pub type Bounds = (i64, i64);

#[derive(Clone, Copy)]
pub struct Seconds(pub f64);

#[derive(Clone, Copy)]
pub struct Gigabytes(pub f64);

impl Seconds {
    pub fn duration(self) -> Duration {
        Duration::from_secs_f64(self.0)
    }
}

impl Gigabytes {
    pub fn bytes(self) -> u64 {
        (self.0 * GIB) as u64
    }
}

pub trait Value: Sized + Send + Sync {
    /// The type's kind, and what the help calls such a value.
    const KIND: (Kind, &'static str);
    fn parse(text: &str, bounds: Bounds) -> Result<Self, String>;
    fn show(&self) -> Json;
}

/// A `Value` of any type.
pub trait AnyValue: Send + Sync {
    fn assign(&mut self, text: &str, bounds: Bounds) -> Result<(), String>;
    fn json(&self) -> Json;
}

impl<T: Value> AnyValue for T {
    fn assign(&mut self, text: &str, bounds: Bounds) -> Result<(), String> {
        T::parse(text, bounds).map(|value| *self = value)
    }

    fn json(&self) -> Json {
        self.show()
    }
}

impl<T: Value> Value for Option<T> {
    const KIND: (Kind, &'static str) = T::KIND;

    fn parse(text: &str, bounds: Bounds) -> Result<Self, String> {
        T::parse(text, bounds).map(Some)
    }

    fn show(&self) -> Json {
        self.as_ref().map_or(Json::Null, T::show)
    }
}

/// Each row is: types, kind, name in the help, parser, and how the report shows a value.
macro_rules! values {
    ($($($type:ty),+: $kind:expr, $name:literal, $parse:expr, $show:expr;)*) => {$($(
        impl Value for $type {
            const KIND: (Kind, &'static str) = ($kind, $name);

            fn parse(text: &str, bounds: Bounds) -> Result<Self, String> {
                ($parse as fn(&str, Bounds) -> Result<Self, String>)(text, bounds)
            }

            fn show(&self) -> Json {
                ($show as fn(&Self) -> Json)(self)
            }
        }
    )+)*};
}

values! {
    bool: Kind::Switch, "BOOL", switch, |on| json!(on);
    u16, u32, i32, u64, usize: Kind::Text, "N", integer, |it| json!(it);
    Seconds: Kind::Text, "SECONDS", |text, _| amount(text, "seconds").map(Self), |it| number(it.0);
    Gigabytes: Kind::Text, "GIB", |text, _| amount(text, "GiB").map(Self), |it| number(it.0);
    String: Kind::Text, "VALUE", non_empty, |text| json!(text);
    PathBuf: Kind::Path, "FILE", non_empty, |path| json!(path.to_string_lossy());
    Vec<String>: Kind::List, "VALUE", list, |items| json!(items);
    SecretString: Kind::Secret, "KEY", |text, _| parse_secret(text), |_| json!("(hidden)");
    CacheType, HealthFailurePolicy, LogFormat, SamplingDefaults, Trigger, UnstoredState, Worker:
        Kind::Choice(Self::VARIANTS), "NAME", choice, |it| json!(<&str>::from(it));
}

fn expected(what: &str, text: &str) -> String {
    format!("expected {what}, got {text:?}")
}

fn switch(text: &str, _: Bounds) -> Result<bool, String> {
    parse_switch(text).ok_or_else(|| expected("true or false", text))
}

fn integer<T: TryFrom<i64>>(text: &str, (least, most): Bounds) -> Result<T, String> {
    let number = parse_integer(text).filter(|number| (least..=most).contains(number));
    (number.and_then(|number| number.try_into().ok()))
        .ok_or_else(|| expected(&format!("a whole number from {least} to {most}"), text))
}

fn amount(text: &str, unit: &str) -> Result<f64, String> {
    (text.parse().ok().filter(|number| (0.0..=MAX_AMOUNT).contains(number)))
        .ok_or_else(|| expected(&format!("a number of {unit} from 0 to {MAX_AMOUNT}"), text))
}

fn number(amount: f64) -> Json {
    if amount.fract() == 0.0 { json!(amount as u64) } else { json!(amount) }
}

fn non_empty<T: Value + From<String>>(text: &str, _: Bounds) -> Result<T, String> {
    match text {
        "" => Err(expected("a value", text)),
        _ if T::KIND.0 == Kind::Path && is_quoted(text) => Err(format!("the path {QUOTED}")),
        _ => Ok(text.to_owned().into()),
    }
}

fn list(text: &str, _: Bounds) -> Result<Vec<String>, String> {
    Ok(text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Into::into).collect())
}

fn choice<T: std::str::FromStr + VariantNames>(text: &str, _: Bounds) -> Result<T, String> {
    let choice = text.to_lowercase().replace('-', "_").parse();
    choice.map_err(|_| expected(&T::VARIANTS.join(" or "), text))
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
