//! The flags of `serve` and `config`, built from the table of settings. clap only splits the
//! line: values stay text, so that resolution can report all their problems together.

use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use serde_json::Value;

use super::host;
use super::terminal::{complain, say};
use crate::config::settings::{self, Setting, Source, TABLE, with_flags};
use crate::config::{Kind, Raw, Resolved};
use crate::store;

const FORMS: &str = "Each flag can also be a SNAPSERVE_<FLAG> variable or a key in the --config \
    file. The flag wins, then the variable. Each switch has a --no- form.";

const FOR_SGLANG: &str = "SGLANG_ARGS";

pub struct Launch {
    flags: Vec<(&'static str, String)>,
    file: Option<PathBuf>,
}

impl Launch {
    pub fn resolve(self) -> anyhow::Result<Resolved> {
        let raw = Raw::gather(self.flags, self.file, std::env::vars_os());
        let resolved = raw.resolve(host::facts())?;
        // A bad key file should fail before the model loads, but a pod must not hold its keys yet.
        if resolved.config().control_dir.is_none() {
            let site = resolved.site();
            site.keys.read()?;
            let encryption = site.store.as_ref().and_then(|it| it.encryption_key_file.as_deref());
            encryption.map(store::read_keys).transpose()?;
        }
        Ok(resolved)
    }

    /// One setting a line, for `grep` and `diff` as much as for `jq`.
    pub fn print(self) -> anyhow::Result<()> {
        let resolved = self.resolve()?;
        for warning in resolved.warnings() {
            complain(format_args!("warning: {warning}"));
        }
        let report = resolved.report();
        let lines = report.iter().map(|(key, entry)| {
            format!(r#"  "{key}": {{"value": {}, "source": {}}}"#, entry["value"], entry["source"])
        });
        say(format_args!("{{\n{}\n}}", lines.collect::<Vec<_>>().join(",\n")))
    }
}

fn negation(setting: &Setting) -> String {
    format!("no-{}", setting.long())
}

fn help(setting: &Setting) -> String {
    let mut help = setting.help.to_owned();
    if let Kind::Choice(choices) = setting.kind {
        help += &format!(": {}", choices.join(", "));
    }
    match setting.json() {
        // The help itself says how a default follows from the host.
        _ if setting.source == Source::Host => help,
        Value::Null | Value::Bool(false) => help,
        Value::Bool(true) => format!("{help} [default: on]"),
        Value::String(text) => format!("{help} [default: {text}]"),
        number => format!("{help} [default: {number}]"),
    }
}

fn arguments(setting: &Setting) -> Vec<Arg> {
    let flag = Arg::new(setting.long())
        .long(setting.long())
        .short(setting.short)
        .visible_aliases(setting.alias)
        .value_name(setting.value_name)
        .help(help(setting))
        .help_heading(setting.group)
        .hide_short_help(setting.group == settings::IGNORED)
        .allow_negative_numbers(true);
    vec![match setting.kind {
        Kind::Switch => {
            let off = Arg::new(negation(setting)).long(negation(setting)).hide(true);
            let on = flag.num_args(0..=1).default_missing_value("true");
            return vec![on, off.action(ArgAction::SetTrue).overrides_with(setting.long())];
        }
        Kind::List => flag.action(ArgAction::Append),
        _ => flag.allow_hyphen_values(setting.key == TABLE.worker_args.key),
    }]
}

fn environment_help() -> String {
    let rows = TABLE.all().filter(|setting| !setting.has_flag()).map(|setting| {
        format!("\n  {}\n          {}", setting.variables().join(", "), help(setting))
    });
    format!("{}:{}\n\n{FORMS}", settings::ENVIRONMENT, rows.collect::<String>())
}

/// The flag's line, and then the words after `--`.
fn worker_args(matches: &ArgMatches) -> Option<String> {
    let line = matches.get_one::<String>(&TABLE.worker_args.long()).cloned();
    let words = matches.get_many::<String>(FOR_SGLANG).into_iter().flatten();
    let words = words.map(|word| shlex::try_quote(word).expect("an argument holds no NUL").into());
    let parts: Vec<String> = line.into_iter().chain(words).collect();
    (!parts.is_empty()).then(|| parts.join(" "))
}

impl Args for Launch {
    fn augment_args(command: Command) -> Command {
        let file = Arg::new("config")
            .long("config")
            .value_name("FILE")
            .value_parser(value_parser!(PathBuf))
            .help("A TOML file whose keys are these flags' names");
        let for_sglang = Arg::new(FOR_SGLANG)
            .last(true)
            .num_args(0..)
            .help("With --worker sglang: its own arguments");
        command
            .args_override_self(true)
            .args([file, for_sglang])
            .args(with_flags().flat_map(arguments))
            .after_help(FORMS)
            .after_long_help(environment_help())
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Launch {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let flags = with_flags().filter_map(|setting| {
            if setting.kind == Kind::Switch && matches.get_flag(&negation(setting)) {
                return Some((setting.key, "false".to_owned()));
            }
            if setting.key == TABLE.worker_args.key {
                return worker_args(matches).map(|line| (setting.key, line));
            }
            let texts: Vec<String> = matches.get_many(&setting.long())?.cloned().collect();
            Some((setting.key, texts.join(",")))
        });
        Ok(Self { flags: flags.collect(), file: matches.get_one("config").cloned() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}
