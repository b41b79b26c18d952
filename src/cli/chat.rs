//! `snapserve chat`: a conversation in the terminal. The server holds all of it, so this sends only
//! the new message, and goes on from the conversation's head after either of them has restarted.

use std::io::{self, BufRead, BufReader, IsTerminal, Write};

use anyhow::{Context, bail};
use clap::Args;
use indicatif::HumanCount;
use reqwest::StatusCode;
use serde_json::{Value, json};

use super::client::Route::{Admin, Ordinary};
use super::client::{Client, Connection, Refusal};
use super::snapshots::show::transcript;
use super::terminal::{cell, complain, duration};
use crate::sys::printable;

const CHAT: &str = "/v1/chat/completions";
/// Messages that are shown again when a conversation goes on.
const RECALLED: u32 = 4;

#[derive(Args)]
pub struct Chat {
    /// The conversation to start, or to go on with
    #[arg(default_value = "chat")]
    conversation: String,
    /// The system prompt of a new conversation
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// The most tokens of one reply
    #[arg(long, value_name = "N", default_value_t = 1024)]
    max_tokens: u32,
    #[command(flatten)]
    connection: Connection,
}

struct Session {
    client: Client,
    conversation: String,
    system: Option<String>,
    max_tokens: u32,
}

impl Chat {
    /// Each line of standard input is a message. Replies go to standard output, and all else to
    /// standard error.
    pub fn run(self) -> anyhow::Result<()> {
        let Self { conversation, system, max_tokens, connection } = self;
        let session = Session { client: connection.open()?, conversation, system, max_tokens };
        let is_interactive = io::stdin().is_terminal();
        session.greet(is_interactive)?;
        let mut lines = io::stdin().lines();
        loop {
            if is_interactive {
                write!(io::stderr(), "\n> ")?;
            }
            let Some(line) = lines.next().transpose().context("cannot read the message")? else {
                return Ok(());
            };
            if line.trim().is_empty() {
                continue;
            }
            match session.send(&line) {
                Ok(last_chunk) => complain(account(&last_chunk)),
                // The server may only be restarting, and then the next message goes through.
                Err(error) if is_interactive => complain(format_args!("error: {error:#}")),
                Err(error) => return Err(error),
            }
        }
    }
}

impl Session {
    fn greet(&self, is_interactive: bool) -> anyhow::Result<()> {
        let (name, head) = (&self.conversation, self.head(RECALLED)?);
        if head.is_some() && self.system.is_some() {
            bail!("--system is for a new conversation, and {name:?} has begun; name another");
        }
        let how = if is_interactive { " Enter sends a message, and Ctrl-D leaves." } else { "" };
        match head {
            None => complain(format_args!("Starting the conversation {name:?}.{how}")),
            Some(head) => {
                let tokens = HumanCount(head["token_count"].as_u64().unwrap_or(0));
                complain(format_args!("Going on with {name:?}, after {tokens} tokens.{how}"));
                if is_interactive {
                    complain(format_args!("\n{}", transcript(&head).trim_end()));
                }
            }
        }
        Ok(())
    }

    /// The head with its `last` messages. Nothing, if the conversation is new.
    fn head(&self, last: u32) -> anyhow::Result<Option<Value>> {
        let request = json!({"conversation_id": self.conversation, "head": true, "last": last});
        let is_unknown = |it: &Refusal| it.status == StatusCode::NOT_FOUND;
        match self.client.call(Admin("/get_messages"), &request) {
            Err(error) if error.downcast_ref().is_some_and(is_unknown) => Ok(None),
            head => head.map(Some),
        }
    }

    /// Prints the reply as it comes, and gives its last chunk.
    fn send(&self, text: &str) -> anyhow::Result<Value> {
        let (route, history, system) = match self.head(0)? {
            Some(_) => (Admin(CHAT), "append", None),
            None => (Ordinary(CHAT), "full", self.system.as_ref()),
        };
        let system = system.map(|text| json!({"role": "system", "content": text}));
        let messages = system.into_iter().chain([json!({"role": "user", "content": text})]);
        let request = json!({
            "conversation_id": self.conversation, "history": history, "truncation": "auto",
            "messages": Vec::from_iter(messages), "max_tokens": self.max_tokens, "stream": true,
        });
        let events = BufReader::new(self.client.send(route, |it| it.json(&request))?);
        let outcome = print_reply(events);
        print("\n").and(outcome)
    }
}

fn print_reply(events: impl BufRead) -> anyhow::Result<Value> {
    const BROKEN: &str = "the reply broke off; send the message again";
    let mut is_reasoning = false;
    for line in events.lines() {
        let line = line.context(BROKEN)?;
        let Some(Ok(chunk)) = line.strip_prefix("data:").map(serde_json::from_str::<Value>) else {
            continue;
        };
        if chunk["error"].is_object() {
            bail!("{}", cell(&chunk["error"]["message"]));
        }
        let delta = &chunk["choices"][0]["delta"];
        if let Some(reasoning) = delta["reasoning_content"].as_str() {
            write!(io::stderr(), "{}", lines(reasoning))?;
            is_reasoning = true;
        }
        if let Some(text) = delta["content"].as_str().filter(|it| !it.is_empty()) {
            if std::mem::take(&mut is_reasoning) {
                complain("\n");
            }
            print(text)?;
        }
        if chunk["reuse"].is_object() {
            return Ok(chunk);
        }
    }
    bail!(BROKEN)
}

fn print(text: &str) -> anyhow::Result<()> {
    let mut out = io::stdout();
    write!(out, "{}", lines(text))?;
    Ok(out.flush()?)
}

/// A model's text keeps its lines and its indents, and can steer the terminal in no other way.
fn lines(text: &str) -> String {
    Vec::from_iter(text.replace('\t', "    ").split('\n').map(printable)).join("\n")
}

/// `[turn 3: 120 tokens reused (disk), 14 computed, an estimated 0.4 s saved]`
fn account(last_chunk: &Value) -> String {
    let reuse = &last_chunk["reuse"];
    let count = |field: &str| HumanCount(reuse[field].as_u64().unwrap_or(0));
    let mut text = match &last_chunk["turn_number"] {
        Value::Null => "this turn was not recorded".to_owned(),
        number => format!("turn {}", cell(number)),
    };
    if reuse["source"] == "none" {
        text += &format!(": {} tokens computed", count("computed_tokens"));
    } else {
        let (reused, computed) = (count("reused_tokens"), count("computed_tokens"));
        text +=
            &format!(": {reused} tokens reused ({}), {computed} computed", cell(&reuse["source"]));
        let saved = last_chunk["timings"]["estimated_saved_ms"].as_f64();
        text.extend(saved.map(|ms| format!(", an estimated {} saved", duration(ms / 1e3))));
    }
    if last_chunk["choices"][0]["finish_reason"] == "length" {
        text += "; the reply was cut at --max-tokens or the context's end";
    }
    format!("[{text}]")
}
