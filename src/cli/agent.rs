//! `snapserve launch`: becomes a coding agent that talks to a running server.
//!
//! The settings travel in the environment and in arguments, so no file of the user's changes. The key
//! travels only in the environment, because every user of a machine can read an argument list.

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, bail};
use clap::{Args, ValueEnum};
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::client::Connection;

/// Codex and OpenCode are told to read the key from this variable.
const KEY_VARIABLE: &str = "SNAPSERVE_AGENT_KEY";
/// Without any key, an agent would ask for a login, or send the one for its maker's service.
const PLACEHOLDER_KEY: &str = "unused";
const OPENCODE_SETTINGS: &str = "OPENCODE_CONFIG_CONTENT";

#[derive(Args)]
pub struct LaunchAgent {
    agent: Agent,
    /// Passed on to the agent. Put `--` first if they begin with one of our own flags
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, ValueEnum)]
enum Agent {
    Codex,
    Claude,
    Opencode,
}

#[derive(Deserialize)]
struct Model {
    id: String,
    max_model_len: u32,
    #[serde(default)]
    input_modalities: Vec<String>,
}

impl Model {
    /// Agents keep this much of the context free for a reply. Their default of 32,000 tokens would
    /// leave a small context no room for the prompt.
    fn reply_tokens(&self) -> u32 {
        (self.max_model_len / 8).min(32_000)
    }
}

impl LaunchAgent {
    /// Returns only on failure: the agent takes over this process, its terminal and its exit code.
    pub fn run(self) -> anyhow::Result<()> {
        let client = self.connection.open()?;
        let model = Model::deserialize(&client.get("/v1/models")?["data"][0])
            .context("/v1/models names no model and context size; is this a snapserve server?")?;
        let key = client.api_key().map_or(PLACEHOLDER_KEY, |key| key.expose_secret());
        let (mut command, package) = match self.agent {
            Agent::Codex => (codex(client.url(), key, &model), "@openai/codex"),
            Agent::Claude => (claude(client.url(), key, &model), "@anthropic-ai/claude-code"),
            Agent::Opencode => (opencode(client.url(), key, &model)?, "opencode-ai"),
        };
        let error = command.args(self.arguments).exec();
        let program = command.get_program().display();
        if error.kind() == ErrorKind::NotFound {
            bail!("`{program}` is not on the PATH; install it with `npm install -g {package}`");
        }
        bail!("cannot start `{program}`: {error}")
    }
}

fn codex(url: &str, key: &str, model: &Model) -> Command {
    let settings: [(&str, toml::Value); _] = [
        ("model", model.id.as_str().into()),
        ("model_context_window", model.max_model_len.into()),
        ("model_provider", "snapserve".into()),
        ("model_providers.snapserve.name", "snapserve".into()),
        ("model_providers.snapserve.base_url", format!("{url}/v1").into()),
        ("model_providers.snapserve.wire_api", "responses".into()),
        ("model_providers.snapserve.env_key", KEY_VARIABLE.into()),
    ];
    let mut command = Command::new("codex");
    for (name, value) in settings {
        command.arg("-c").arg(format!("{name}={value}"));
    }
    command.env(KEY_VARIABLE, key);
    command
}

fn claude(url: &str, key: &str, model: &Model) -> Command {
    let mut command = Command::new("claude");
    command
        .env("ANTHROPIC_BASE_URL", url)
        .env("ANTHROPIC_AUTH_TOKEN", key)
        .env("ANTHROPIC_MODEL", &model.id)
        .env("CLAUDE_CODE_MAX_CONTEXT_TOKENS", model.max_model_len.to_string())
        .env("CLAUDE_CODE_MAX_OUTPUT_TOKENS", model.reply_tokens().to_string())
        // Otherwise an address or a key in the user's settings.json wins over these.
        .env("CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST", "1")
        // The user's key for Anthropic would be sent beside ours.
        .env_remove("ANTHROPIC_API_KEY");
    // Subagents and side requests ask for a model by its class.
    for class in ["FABLE", "OPUS", "SONNET", "HAIKU"] {
        command.env(format!("ANTHROPIC_DEFAULT_{class}_MODEL"), &model.id);
    }
    // These switches, such as `CLAUDE_CODE_USE_BEDROCK`, send requests to a cloud instead.
    for cloud in
        ["BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD"]
    {
        command.env_remove(format!("CLAUDE_CODE_USE_{cloud}"));
    }
    command
}

fn opencode(url: &str, key: &str, model: &Model) -> anyhow::Result<Command> {
    let given = env::var(OPENCODE_SETTINGS).ok().filter(|text| !text.is_empty());
    let mut settings: Map<String, Value> =
        serde_json::from_str(given.as_deref().unwrap_or("{}"))
            .with_context(|| format!("${OPENCODE_SETTINGS} is not a JSON object"))?;
    let limit = json!({"context": model.max_model_len, "output": model.reply_tokens()});
    let mut card = json!({"limit": limit});
    // OpenCode sends pictures only to a model that it knows to see. The other two always do.
    if model.input_modalities.iter().any(|modality| modality == "image") {
        card["attachment"] = true.into();
        card["modalities"] = json!({"input": model.input_modalities, "output": ["text"]});
    }
    let provider = json!({
        "npm": "@ai-sdk/openai-compatible",
        "env": [KEY_VARIABLE],
        "options": {"baseURL": format!("{url}/v1")},
        "models": {&model.id: card},
    });
    let providers = settings.entry("provider").or_insert(json!({})).as_object_mut();
    providers
        .with_context(|| format!("`provider` in ${OPENCODE_SETTINGS} is not a JSON object"))?
        .insert("snapserve".into(), provider);
    for role in ["model", "small_model"] {
        settings.insert(role.into(), format!("snapserve/{}", model.id).into());
    }
    let mut command = Command::new("opencode");
    command.env(OPENCODE_SETTINGS, Value::from(settings).to_string()).env(KEY_VARIABLE, key);
    Ok(command)
}
