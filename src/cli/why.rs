//! `snapserve why`: what reuse saved, and what broke the cache.

use anyhow::Context;
use clap::Args;
use indicatif::HumanCount;
use serde::Deserialize;
use serde_json::json;

use super::client::Connection;
use super::client::Route::Admin;
use super::terminal::{duration, say};
use crate::sys::printable;

#[derive(Args)]
pub struct Why {
    /// Only the causes in this conversation
    #[arg(long, value_name = "NAME")]
    conversation: Option<String>,
    /// Only the causes in this session
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
    /// Print JSON instead of text, with the latest requests
    #[arg(long)]
    json: bool,
    /// Act within this tenant (takes the admin key)
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Deserialize)]
struct Report {
    totals: Totals,
    causes: Vec<Cause>,
}

#[derive(Deserialize)]
struct Totals {
    requests: u64,
    reused_tokens: u64,
    computed_tokens: u64,
    estimated_saved_seconds: Option<f64>,
}

#[derive(Deserialize)]
struct Cause {
    cause: String,
    requests: u64,
    variants: u64,
    tokens: u64,
    estimated_seconds: Option<f64>,
}

impl Why {
    pub fn run(self) -> anyhow::Result<()> {
        let Self { conversation, session, json, tenant, connection } = self;
        let request =
            json!({"conversation_id": conversation, "session_id": session, "tenant": tenant});
        let reply = connection.open()?.call(Admin("/recent_requests"), &request)?;
        if json {
            return say(format_args!("{reply:#}"));
        }
        let Report { totals, causes } = Report::deserialize(reply)
            .context("/recent_requests gave no totals and causes; is this a snapserve server?")?;
        if totals.requests == 0 {
            return say("No request has finished since the server started.");
        }
        say(totals.describe())?;
        if causes.is_empty() {
            return say("Nothing broke the cache in the recent requests.");
        }
        say("\nWhat broke the cache, the costliest first:")?;
        (1..)
            .zip(causes)
            .try_for_each(|(rank, it)| say(format_args!("{rank:>3}. {}", it.describe())))
    }
}

impl Totals {
    fn describe(&self) -> String {
        let (reused, all) = (self.reused_tokens, self.reused_tokens + self.computed_tokens);
        let saved = match self.estimated_saved_seconds {
            Some(seconds) => format!("That saved an estimated {} of prefill.", duration(seconds)),
            None => "No prefill was long enough yet to estimate the time saved.".to_owned(),
        };
        format!(
            "Since the server started, {} of {} prompt tokens were reused ({}%).\n{saved}",
            HumanCount(reused),
            HumanCount(all),
            100 * reused / all.max(1),
        )
    }
}

impl Cause {
    fn describe(&self) -> String {
        let mut text = printable(&self.cause);
        if self.variants > 1 {
            text += ", and other changes there";
        }
        text +=
            &format!("; {} tokens computed again", HumanCount(self.tokens / self.requests.max(1)));
        text += &match self.requests {
            1 => ", once".to_owned(),
            times => format!(", {times} times, {} in all", HumanCount(self.tokens)),
        };
        text.extend(self.estimated_seconds.map(|it| format!(" (an estimated {})", duration(it))));
        text
    }
}
