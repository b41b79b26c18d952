//! The values resolved so far, each with its source. Passes see this and never the raw record.

use super::settings::{self, Setting};
use super::value::{FromValue, Source, Value};
use super::{Raw, sglang};

#[derive(Clone, Debug)]
pub struct Entry {
    pub setting: &'static Setting,
    pub value: Option<Value>,
    pub source: Source,
    /// The request that a pass overruled, as its author spelled it.
    pub overruled: Option<Request>,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub spelling: String,
    pub value: serde_json::Value,
}

/// One entry for each row of the table, in its order.
#[derive(Clone, Debug)]
pub struct View {
    entries: Vec<Entry>,
    /// Less those that a pass has turned into settings.
    pub sglang: sglang::Options,
}

impl Entry {
    /// The setting as its author wrote it, so that a message points at the right place.
    pub fn spelling(&self) -> String {
        match (&self.source, &self.value) {
            (Source::Variable(name) | Source::Restored(name), _) => name.clone(),
            (Source::Sglang(_), _) => self.source.to_string(),
            (Source::File(path), _) => format!("{} in {}", self.setting.key(), path.display()),
            _ if !self.setting.has_flag() => self.setting.variables().swap_remove(0),
            (_, Some(Value::Switch(false))) => format!("--no-{}", self.setting.long()),
            _ => format!("--{}", self.setting.long()),
        }
    }

    pub fn json(&self) -> serde_json::Value {
        self.value.as_ref().map(Value::to_json).unwrap_or_default()
    }
}

impl View {
    /// Parses what was asked for and fills in the table's defaults. A value that does not parse
    /// becomes a problem and leaves the default, so that resolution can go on and find the others.
    pub fn parse(raw: &Raw) -> (Self, Vec<String>) {
        let mut problems = Vec::new();
        let entries = settings::ALL.iter().map(|&setting| {
            let default = setting.default.and_then(|text| setting.kind.parse(text).ok());
            let unasked =
                Entry { setting, value: default, source: Source::Default, overruled: None };
            let Some((text, source)) = raw.asked(setting) else { return unasked };
            let asked = Entry { value: None, source, ..unasked.clone() };
            let text = text.to_str().ok_or_else(|| "expected UTF-8 text".to_owned());
            match text.and_then(|text| setting.kind.parse(text)) {
                Ok(value) => Entry { value: Some(value), ..asked },
                Err(problem) => {
                    problems.push(format!("{}: {problem}", asked.spelling()));
                    unasked
                }
            }
        });
        (Self { entries: entries.collect(), sglang: raw.sglang.clone() }, problems)
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    fn position(&self, setting: &Setting) -> usize {
        let position = self.entries.iter().position(|entry| entry.setting == setting);
        position.expect("the view has an entry for every setting")
    }

    pub fn entry(&self, setting: &Setting) -> &Entry {
        &self.entries[self.position(setting)]
    }

    fn entry_mut(&mut self, setting: &Setting) -> &mut Entry {
        let position = self.position(setting);
        &mut self.entries[position]
    }

    pub fn get<T: FromValue>(&self, setting: &Setting) -> Option<T> {
        let value = self.entry(setting).value.as_ref()?;
        Some(T::from_value(value).expect("a setting is read as the kind that the table gives it"))
    }

    /// For a setting that has a default, or that validation requires.
    pub fn must<T: FromValue>(&self, setting: &Setting) -> T {
        self.get(setting).unwrap_or_else(|| panic!("{} was left without a value", setting.key()))
    }

    pub fn is_on(&self, setting: &Setting) -> bool {
        self.get(setting) == Some(true)
    }

    pub fn is_set(&self, setting: &Setting) -> bool {
        self.entry(setting).value.is_some()
    }

    pub fn runs_sglang(&self) -> bool {
        self.must::<String>(settings::WORKER) == "sglang"
    }

    /// Dynamo compares the text exactly.
    pub fn uses_gms(&self) -> bool {
        self.get::<String>(settings::DYN_GMS_USE_V1).as_deref() == Some("true")
    }

    pub fn has_store(&self) -> bool {
        self.is_on(settings::ENABLE_SNAPSHOT_PERSISTENCE) && !self.runs_sglang()
    }

    /// Gives a value to a setting that has none.
    pub fn fill(&mut self, setting: &Setting, value: impl Into<Value>, source: Source) {
        if !self.is_set(setting) {
            self.declare(setting, Some(value.into()), source);
        }
    }

    /// Decides a setting whatever was asked, and remembers the request for the warning.
    pub fn declare(&mut self, setting: &Setting, value: Option<Value>, source: Source) {
        let entry = self.entry_mut(setting);
        if entry.source.is_asked() {
            entry.overruled = Some(Request { spelling: entry.spelling(), value: entry.json() });
        }
        (entry.value, entry.source) = (value, source);
    }

    /// Respells a value without changing its meaning or its source.
    pub fn normalise(&mut self, setting: &Setting, value: impl Into<Value>) {
        self.entry_mut(setting).value = Some(value.into());
    }
}
