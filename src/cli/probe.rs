//! A live check of the whole path, in a conversation of its own that it removes whatever happens.

use std::time::Instant;

use anyhow::{Context, ensure};
use reqwest::StatusCode;
use serde_json::{Value, json};

use super::client::Route::{Admin, Ordinary};
use super::client::{Client, Connection, Refusal};
use super::terminal::{cell, say};
use crate::sys;

const PROMPT: &str = "The lighthouse keeper counted the ships: one from Oslo, two from Lisbon,";
const COMPARED_TOKENS: usize = 8;

struct Probe {
    client: Client,
    /// Names the conversation and its first request.
    name: String,
}

pub fn run(connection: Connection) -> anyhow::Result<()> {
    let name = format!("snapserve-probe-{}", hex::encode(sys::random_bytes::<8>()));
    let probe = Probe { client: connection.open()?, name };
    if let Err(error) = step("generate", || probe.generate()) {
        // There is seldom anything to remove, and this would only fail for the same reason.
        let _ = probe.clean_up();
        return Err(error);
    }
    let saved = step("save", || probe.save());
    if saved.as_ref().is_err_and(is_unsupported) {
        return say("passed: generation only, because this server's snapshot routes answer 501");
    }
    let checked = saved
        .and_then(|()| step("list", || probe.list()))
        .and_then(|()| step("restore", || probe.compare()));
    let cleaned = step("clean up", || probe.clean_up());
    match (checked, cleaned) {
        (Ok(()), Ok(())) => say("passed"),
        (Err(error), Ok(())) => Err(error),
        (checked, Err(left)) => {
            let first = checked.err().map(|error| format!("{error:#}\n")).unwrap_or_default();
            anyhow::bail!("{first}{left:#}\nthe conversation {} may be left behind", probe.name)
        }
    }
}

fn step(name: &str, work: impl FnOnce() -> anyhow::Result<String>) -> anyhow::Result<()> {
    let start = Instant::now();
    let seen = work().with_context(|| format!("the probe failed to {name}"))?;
    say(format_args!("ok  {name:<8}  {:>5} ms  {seen}", start.elapsed().as_millis()))
}

fn is_unsupported(error: &anyhow::Error) -> bool {
    error
        .downcast_ref()
        .is_some_and(|refusal: &Refusal| refusal.status == StatusCode::NOT_IMPLEMENTED)
}

fn greedy(tokens: usize) -> Value {
    json!({"max_new_tokens": tokens, "temperature": 0, "ignore_eos": true})
}

fn tokens(list: &Value, count: Option<usize>) -> anyhow::Result<&[Value]> {
    let tokens = list.as_array().context("the reply holds no token ids")?;
    let found = tokens.len();
    ensure!(count.map_or(found > 0, |count| found == count), "the reply holds {found} tokens");
    Ok(tokens)
}

impl Probe {
    fn generate(&self) -> anyhow::Result<String> {
        let Self { client, name } = self;
        let request = json!({
            "text": PROMPT, "sampling_params": greedy(1), "rid": name, "conversation_id": name,
        });
        let reply = client.call(Ordinary("/generate"), &request)?;
        tokens(&reply["output_ids"], Some(1))?;
        Ok("1 token".to_owned())
    }

    fn turn_one(&self) -> Value {
        json!({"conversation_id": self.name, "turn_number": 1})
    }

    fn save(&self) -> anyhow::Result<String> {
        let mut request = self.turn_one();
        request["rid"] = json!(self.name);
        let saved = self.client.call(Admin("/save_snapshot"), &request)?;
        Ok(format!("{} tokens, {} bytes", cell(&saved["token_count"]), cell(&saved["size_bytes"])))
    }

    fn listed(&self) -> anyhow::Result<Vec<Value>> {
        let request = json!({"conversation_id": self.name});
        self.client.list(Admin("/list_snapshots"), "snapshots", request)
    }

    fn list(&self) -> anyhow::Result<String> {
        let turns: Vec<_> =
            self.listed()?.iter().map(|found| cell(&found["turn_number"])).collect();
        ensure!(
            turns == ["1"],
            "turn 1 was saved, but the turns listed are [{}]",
            turns.join(", ")
        );
        Ok("turn 1".to_owned())
    }

    /// Continues the conversation where it lives, then again from its snapshot.
    fn compare(&self) -> anyhow::Result<String> {
        let info = self.client.call(Admin("/get_snapshot_info"), &self.turn_one())?;
        let saved = tokens(&info["metadata"]["fill_ids"], None)?;
        // Its own tokens are sure to be in the vocabulary, and invite the model to recall the rest.
        let more = &saved[..saved.len() / 2];
        let request = json!({
            "input_ids": ([saved, more].concat()),
            "sampling_params": greedy(COMPARED_TOKENS),
            "conversation_id": self.name,
        });
        let live = self.client.call(Ordinary("/generate"), &request)?;
        tokens(&live["output_ids"], Some(COMPARED_TOKENS))?;

        let mut request = self.turn_one();
        request["create_new_request"] = json!(true);
        request["continuation_ids"] = json!(more);
        request["max_new_tokens"] = json!(COMPARED_TOKENS);
        request["sampling_params"] = greedy(COMPARED_TOKENS);
        // A server set to rebuild would hide a damaged snapshot.
        request["rebuild"] = json!(false);
        let restored = self.client.call(Admin("/restore_snapshot"), &request)?;
        ensure!(
            restored["output_ids"] == live["output_ids"],
            "the snapshot continues with {} and the live conversation with {}; unless \
             /server_info says batch_invariant, other traffic can cause this",
            cell(&restored["output_ids"]),
            cell(&live["output_ids"]),
        );
        // A snapshot's last token has not been evaluated yet. Engram gives no count, and SGLang
        // reuses only whole pages, which may be longer than this snapshot.
        let is_sglang = cell(&info["metadata"]["layer_config"]["layout"]).starts_with("SGLang");
        let reused = restored["reuse"]["reused_tokens"].as_u64().filter(|_| !is_sglang);
        if let Some(reused) = reused.filter(|&reused| reused + 1 < saved.len() as u64) {
            anyhow::bail!("only {reused} of the snapshot's {} tokens were reused", saved.len());
        }
        Ok(format!("{COMPARED_TOKENS} tokens, the same as the live conversation's"))
    }

    fn clean_up(&self) -> anyhow::Result<String> {
        let whole = json!({"conversation_id": self.name});
        match self.client.call(Admin("/delete_conversation"), &whole) {
            // Engram deletes only one snapshot at a time.
            Err(error) if is_unsupported(&error) => {
                for mut snapshot in self.listed()? {
                    let mut request = whole.clone();
                    request["turn_number"] = snapshot["turn_number"].take();
                    self.client.call(Admin("/delete_snapshot"), &request)?;
                }
            }
            other => drop(other?),
        }
        let left = self.listed()?.len();
        ensure!(left == 0, "{left} snapshots are still listed");
        Ok("nothing is left".to_owned())
    }
}
