//! What was asked of SGLang itself: the arguments after `--`, and the file that they name.
//!
//! Its parser takes abbreviations, and a switch that its file turns on cannot be turned off by a
//! flag. So both are read here, and SGLang is given only what is left of them.

mod rules;
mod yaml;

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

pub use self::rules::{config, validate};
use super::parse_switch;

/// One of SGLang's flags, and the shortest abbreviation that none of its others shares.
#[derive(Clone, Copy)]
pub struct Flag(&'static str, &'static str);

pub const MEMORY_SAVER: Flag = Flag("enable-memory-saver", "enable-mem");
pub const FORWARD_PASS_METRICS: Flag = Flag("enable-forward-pass-metrics", "enable-fo");
const LOAD_FORMAT: Flag = Flag("load-format", "load-f");
const CONFIG: Flag = Flag("config", "conf");

const OURS: &str = "give it to snapserve, before the --";
const PRIVATE: &str = "SGLang is reached only through snapserve, by HTTP on this machine";

/// Flags that would move SGLang away from its private port and key, and the way out.
const RESERVED: &[(Flag, &str)] = &[
    (Flag("host", "ho"), OURS),
    (Flag("port", "po"), OURS),
    (Flag("api-key", "ap"), OURS),
    (Flag("admin-api-key", "adm"), OURS),
    (Flag("model-path", "model"), OURS),
    (Flag("grpc-mode", "grpc-m"), PRIVATE),
    (Flag("grpc-port", "grpc-p"), PRIVATE),
    (Flag("smg-grpc-mode", "smg-g"), PRIVATE),
    (Flag("ssl-certfile", "ssl-ce"), PRIVATE),
    (Flag("dist-init-addr", "dist-i"), PRIVATE),
    (Flag("nccl-init-addr", "nccl-i"), PRIVATE),
];

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Each is a flag and the words that follow it.
    flags: Vec<Vec<String>>,
    file: Map<String, Value>,
    file_path: PathBuf,
}

/// One use of a flag.
struct Use {
    /// As its author wrote it, without the value, which may be a key.
    spelling: String,
    value: Option<String>,
}

impl Flag {
    fn is_spelled(self, name: &str) -> bool {
        let name = name.replace('_', "-");
        self.0.starts_with(&name) && name.starts_with(self.1)
    }

    fn used_in(self, words: &[String]) -> Option<Use> {
        let (flag, attached) = match words[0].split_once('=') {
            Some((flag, value)) => (flag, Some(value)),
            None => (words[0].as_str(), None),
        };
        let value = attached.or(words.get(1).map(String::as_str)).map(str::to_owned);
        self.is_spelled(flag.strip_prefix("--")?).then(|| Use { spelling: flag.to_owned(), value })
    }
}

impl Options {
    /// Splits a line as a shell would, and reads the file that its `--config` names.
    pub fn read(line: &str) -> Result<Self, String> {
        let words = shlex::split(line).ok_or("SGLang's arguments have an unclosed quote")?;
        let flags = words.chunk_by(|_, next| !next.starts_with("--")).map(<[_]>::to_vec).collect();
        let mut options = Self { flags, ..Self::default() };
        match options.take(CONFIG).as_slice() {
            [] => {}
            [Use { value: Some(path), .. }] => {
                options.file = yaml::read(Path::new(path))
                    .map_err(|problem| format!("SGLang's config file {path}: {problem}"))?;
                options.file_path = path.into();
            }
            _ => return Err("SGLang takes one --config, with the path of a YAML file".into()),
        }
        Ok(options)
    }

    /// In SGLang's order: the last use wins.
    fn uses(&self, flag: Flag) -> Vec<Use> {
        let keys = self.file.iter().filter(|(key, _)| flag.is_spelled(key));
        let in_file = keys.map(|(key, value)| Use {
            spelling: format!("{key} in {}", self.file_path.display()),
            value: Some(value.as_str().map_or_else(|| value.to_string(), str::to_owned)),
        });
        in_file.chain(self.flags.iter().filter_map(|words| flag.used_in(words))).collect()
    }

    fn take(&mut self, flag: Flag) -> Vec<Use> {
        let uses = self.uses(flag);
        self.file.retain(|key, _| !flag.is_spelled(key));
        self.flags.retain(|words| flag.used_in(words).is_none());
        uses
    }

    /// Removes every use of a switch, and gives the spelling of one that turns it on.
    pub fn take_switch(&mut self, flag: Flag) -> Option<String> {
        let is_on = |value: &str| parse_switch(value) == Some(true);
        let on = self.take(flag).into_iter().find(|used| used.value.as_deref().is_none_or(is_on));
        on.map(|used| used.spelling)
    }

    /// The spelling of a `--load-format gms`, which leaves the weights to Dynamo's memory service.
    pub fn gms_load_format(&self) -> Option<String> {
        let last = self.uses(LOAD_FORMAT).pop()?;
        (last.value? == "gms").then(|| format!("{} gms", last.spelling))
    }

    fn arguments(&self) -> Vec<String> {
        self.flags.concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_switch_goes_in_every_spelling_and_its_neighbours_stay() {
        let mut options = Options::read(
            "--tp 2 --enable-fo --enable-fp32-lm-head --enable-forward-pass-metrics --note 'a b'",
        )
        .unwrap();
        assert_eq!(options.take_switch(FORWARD_PASS_METRICS).unwrap(), "--enable-fo");
        assert_eq!(options.arguments(), ["--tp", "2", "--enable-fp32-lm-head", "--note", "a b"]);
    }

    #[test]
    fn a_longer_flag_is_not_taken_for_a_reserved_one() {
        let reserved = |line| {
            let options = Options::read(line).unwrap();
            RESERVED.iter().flat_map(|&(flag, _)| options.uses(flag)).count()
        };
        assert_eq!(reserved("--model-impl transformers --host-tier 1 --tool host"), 0);
        assert_eq!(reserved("--model=m --ho 0.0.0.0 --api k"), 3);
    }
}
