//! One setting: its names, its value so far, and where that value came from.

use std::fmt;
use std::path::PathBuf;

use super::Raw;
use super::settings::{ENVIRONMENT, PREFIX};
use super::value::{AnyValue, Bounds, Json, Kind, Value};

/// A reference to any `Setting<T>` coerces to a plain `&Setting`, for code that treats all alike.
#[derive(Clone)]
pub struct Setting<T: ?Sized = dyn AnyValue> {
    /// Its name in a file and in the report.
    pub key: &'static str,
    pub help: &'static str,
    pub group: &'static str,
    pub kind: Kind,
    pub(super) bounds: Bounds,
    /// What the help calls its value.
    pub value_name: &'static str,
    /// Another spelling of the flag.
    pub alias: Option<&'static str>,
    /// The flag's one-letter form.
    pub short: Option<char>,
    /// Other programs' variables that set it, the strongest first.
    pub(super) foreign: &'static [&'static str],
    /// Whether it may differ between the clones of a pod.
    pub(super) per_pod: bool,
    pub source: Source,
    /// What was asked for before a pass decided otherwise: its spelling, and its value.
    pub(super) overruled: Option<(String, Json)>,
    pub(super) value: T,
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
    /// Derived from the setting with this key.
    Follows(&'static str),
    SnapshotMode,
}

impl<T: Value> Setting<T> {
    /// Decides the value whatever was asked, and remembers the request for the warning.
    pub(super) fn declare(&mut self, value: T, source: Source) {
        if self.is_asked() {
            self.overruled = Some((self.spelling(), self.json()));
        }
        (self.value, self.source) = (value, source);
    }

    /// Replaces the default, but not a value that somebody chose.
    pub(super) fn fill(&mut self, value: impl Into<T>, source: Source) {
        if !self.is_asked() {
            self.declare(value.into(), source);
        }
    }
}

impl<T: AnyValue + ?Sized> Setting<T> {
    /// Its flag, without the leading dashes.
    pub fn long(&self) -> String {
        self.key.replace('_', "-")
    }

    pub fn has_flag(&self) -> bool {
        self.group != ENVIRONMENT
    }

    /// The variables that set it, the strongest first.
    pub fn variables(&self) -> Vec<String> {
        let own = match self.foreign {
            _ if self.has_flag() => Some(format!("{PREFIX}{}", self.key.to_uppercase())),
            [] => Some(self.key.to_uppercase()),
            _ => None,
        };
        own.into_iter().chain(self.foreign.iter().map(|&name| name.to_owned())).collect()
    }

    /// The value for people to read. A secret shows only that it is set.
    pub fn json(&self) -> Json {
        self.value.json()
    }

    pub(super) fn is_set(&self) -> bool {
        !self.json().is_null()
    }

    /// Whether somebody chose the value, as opposed to a default or a rule.
    pub(super) fn is_asked(&self) -> bool {
        use Source::*;
        !matches!(self.source, Default | Host | Follows(_) | SnapshotMode)
    }

    /// The setting as its author wrote it, so that a message points at the right place.
    pub(super) fn spelling(&self) -> String {
        self.spelled(&self.source, if self.json() == false { "--no-" } else { "--" })
    }

    fn spelled(&self, source: &Source, flag_prefix: &str) -> String {
        match source {
            Source::Variable(name) | Source::Restored(name) => name.clone(),
            Source::Sglang(_) => source.to_string(),
            Source::File(path) => format!("{} in {}", self.key, path.display()),
            _ if self.has_flag() => format!("{flag_prefix}{}", self.long()),
            _ => self.variables().swap_remove(0),
        }
    }
}

impl Setting {
    /// Takes the value that was asked for. Text that does not parse leaves the default in place,
    /// so that resolution can go on and find the other problems.
    pub(super) fn read(&mut self, raw: &Raw) -> Result<(), String> {
        let Some((text, source)) = raw.asked(self) else { return Ok(()) };
        let text = text.to_str().ok_or_else(|| "expected UTF-8 text".to_owned());
        text.and_then(|text| self.value.assign(text.trim(), self.bounds))
            .map_err(|problem| format!("{}: {problem}", self.spelled(&source, "--")))?;
        self.source = source;
        Ok(())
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
            Self::Follows(key) => write!(f, "follows {key}"),
            Self::SnapshotMode => f.write_str("snapshot mode"),
        }
    }
}
