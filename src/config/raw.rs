//! What was asked for, word for word. A setting that nobody named is absent, not a default.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::settings::{self, Setting, Source, TABLE};
use super::value::{Kind, parse_switch};
use super::{RestoredEnv, file, sglang};

/// Texts are listed by their setting's key. There is no `Debug`, because one may be a secret.
#[derive(Clone)]
pub struct Raw {
    flags: Vec<(&'static str, String)>,
    variables: BTreeMap<String, OsString>,
    file: Vec<(&'static str, String, Source)>,
    restored: RestoredEnv,
    pub(super) sglang: sglang::Options,
    /// What was wrong with the files, kept for the validation stage.
    pub(super) problems: Vec<String>,
}

impl Raw {
    /// Reads the file that `--config`, or else `SNAPSERVE_CONFIG`, names, and SGLang's.
    pub fn gather(
        flags: Vec<(&'static str, String)>,
        config_file: Option<PathBuf>,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Self {
        let variables = variables
            .into_iter()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value)))
            .collect();
        let (restored, sglang) = Default::default();
        let mut raw =
            Self { flags, variables, file: Vec::new(), restored, sglang, problems: Vec::new() };
        let named = raw.variables.get(settings::CONFIG_VARIABLE).filter(|path| !path.is_empty());
        if let Some(path) = config_file.or_else(|| named.map(PathBuf::from)) {
            raw.read_file(&path);
        }
        if let Some((line, _)) = raw.asked(&TABLE.worker_args) {
            match sglang::Options::read(&line.to_string_lossy()) {
                Ok(options) => raw.sglang = options,
                Err(problem) => raw.problems.push(problem),
            }
        }
        raw
    }

    fn read_file(&mut self, path: &Path) {
        let entries = match file::read_table(path) {
            Ok(table) => table.iter().map(|(key, value)| file::setting(key, value)).collect(),
            Err(problem) => vec![Err(problem)],
        };
        for entry in entries {
            let problem = match entry {
                Ok((key, _)) if self.file.iter().any(|(known, ..)| *known == key) => {
                    format!("{key} is given twice, in two spellings")
                }
                Ok((key, text)) => {
                    self.file.push((key, text, Source::File(path.to_owned())));
                    continue;
                }
                Err(problem) => problem,
            };
            self.problems.push(format!("{}: {problem}", path.display()));
        }
    }

    /// The same launch as a restored pod sees it.
    pub(super) fn restored_into(&self, restored: &RestoredEnv) -> Self {
        Self { restored: restored.clone(), ..self.clone() }
    }

    /// The strongest request for a setting: a restored pod's, a flag, a variable, the file.
    pub(super) fn asked(&self, setting: &Setting) -> Option<(OsString, Source)> {
        let names = setting.variables();
        let restored = names.iter().find_map(|name| {
            let text = meaning(setting, name, self.restored.value(name)?.into())?;
            Some((text, Source::Restored(name.clone())))
        });
        let flag = || {
            let (_, text) = self.flags.iter().find(|(known, _)| *known == setting.key)?;
            Some((text.into(), Source::Flag))
        };
        let variable = || {
            names.iter().filter(|name| !self.restored.mentions(name)).find_map(|name| {
                let text = meaning(setting, name, self.variables.get(name)?.clone())?;
                Some((text, Source::Variable(name.clone())))
            })
        };
        let file = || {
            let (_, text, source) = self.file.iter().find(|(known, ..)| *known == setting.key)?;
            Some((text.into(), source.clone()))
        };
        restored.or_else(flag).or_else(variable).or_else(file)
    }

    /// The names of the variables that are set and not empty.
    pub(super) fn variable_names(&self) -> impl Iterator<Item = &str> {
        self.variables.iter().filter(|(_, value)| !value.is_empty()).map(|(name, _)| name.as_str())
    }
}

/// What a variable's text asks for, if anything.
fn meaning(setting: &Setting, name: &str, text: OsString) -> Option<OsString> {
    let ours = name.starts_with(settings::PREFIX);
    match setting.kind {
        // A key that a template left blank must not open the server: the parser refuses it.
        Kind::Secret if ours => Some(text),
        _ if text.is_empty() => None,
        // Kubernetes injects this for a Service named snapserve.
        _ if setting.key == TABLE.port.key && text.as_encoded_bytes().starts_with(b"tcp://") => {
            None
        }
        // Dynamo and the hub clients read anything that they do not know as "off".
        Kind::Switch if !ours => {
            Some(text.to_str().and_then(parse_switch).unwrap_or(false).to_string().into())
        }
        _ => Some(text),
    }
}
