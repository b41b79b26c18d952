//! The server's replies as text for people.

use indicatif::HumanBytes;
use serde_json::Value;

use crate::cli::terminal::{cell, table};

pub const NO_SNAPSHOTS: &str = "no snapshots";

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// `turn 3` or `branch retry`.
pub fn selector(snapshot: &Value) -> String {
    match &snapshot["branch_name"] {
        Value::Null => format!("turn {}", cell(&snapshot["turn_number"])),
        branch => format!("branch {}", cell(branch)),
    }
}

/// `head`, `saved`, both or neither.
pub fn marks(snapshot: &Value) -> String {
    Vec::from_iter(["head", "saved"].into_iter().filter(|mark| snapshot[mark] == true)).join(", ")
}

/// A message's text and calls.
fn words(message: &Value) -> String {
    let call = |call: &Value| {
        format!("{}({})", cell(&call["function"]["name"]), cell(&call["function"]["arguments"]))
    };
    let parts =
        items(&message["content"]).iter().map(|it| it["text"].as_str().unwrap_or("[picture]"));
    let content = message["content"].as_str().into_iter().chain(parts).map(str::to_owned);
    Vec::from_iter(content.chain(items(&message["tool_calls"]).iter().map(call))).join("\n")
}

/// A reply of `/get_messages`. The text is indented, so that none of it can pass for a role.
pub fn transcript(said: &Value) -> String {
    let block = |role: String, text: &str| format!("{role}:\n  {}\n", text.replace('\n', "\n  "));
    let messages = items(&said["messages"]).iter().map(|it| block(cell(&it["role"]), &words(it)));
    messages.chain(said["text"].as_str().map(|text| block("text".into(), text))).collect()
}

pub fn full_name(snapshot: &Value) -> String {
    format!("{} of {}", selector(snapshot), cell(&snapshot["conversation_id"]))
}

pub fn time(seconds: &Value) -> String {
    let moment = seconds.as_f64().and_then(|s| jiff::Timestamp::from_second(s as i64).ok());
    moment.map_or_else(|| cell(seconds), |moment| moment.to_string())
}

fn size(bytes: &Value) -> String {
    bytes.as_u64().map_or_else(|| cell(bytes), |bytes| HumanBytes(bytes).to_string())
}

pub fn listing<const N: usize>(
    header: [&str; N],
    items: &[Value],
    row: fn(&Value) -> [String; N],
) -> String {
    table([header.map(str::to_owned)].into_iter().chain(items.iter().map(row)))
}

pub fn conversations(all: &[Value]) -> String {
    if all.is_empty() {
        return "no conversations".to_owned();
    }
    listing(["UPDATED", "SNAPSHOTS", "TOKENS", "CONVERSATION"], all, |c| {
        let (count, tokens) = (cell(&c["snapshot_count"]), cell(&c["token_count"]));
        [time(&c["timestamp"]), count, tokens, cell(&c["conversation_id"])]
    })
}

pub fn snapshots(all: &[Value]) -> String {
    if all.is_empty() {
        return NO_SNAPSHOTS.to_owned();
    }
    listing(["SNAPSHOT", "TOKENS", "SIZE", "TIER", "CREATED", "MARKS", "ID"], all, |s| {
        let (tokens, tier) = (cell(&s["token_count"]), cell(&s["tier"]));
        let (created, id) = (time(&s["timestamp"]), cell(&s["snapshot_id"]));
        [selector(s), tokens, size(&s["size_bytes"]), tier, created, marks(s), id]
    })
}

/// Token ids are left to `--json`.
pub fn fields(snapshot: &Value) -> String {
    let fields = snapshot.as_object().into_iter().flatten().filter(|(name, _)| *name != "fill_ids");
    table(fields.map(|(name, value)| [cell(&name.as_str().into()), cell(value)]))
}

pub fn deleted(request: &Value, reply: &Value) -> String {
    if reply["deleted_snapshots"].is_null() {
        let is_named = !request["turn_number"].is_null() || !request["branch_name"].is_null();
        return match reply["later_turns"].as_u64().unwrap_or(0) {
            0 if is_named => format!("deleted {}", full_name(request)),
            0 => cell(&reply["message"]),
            later => format!(
                "deleted it, but its text stays in later turns: {later}; --recursive takes those too"
            ),
        };
    }
    let mut text = format!("deleted {}", cell(&request["conversation_id"]));
    let forks: Vec<_> = items(&reply["forks"]).iter().map(cell).collect();
    if !forks.is_empty() {
        text += &format!("; its forks remain: {}", forks.join(", "));
    }
    text
}

pub fn verified(checked: &Value, damaged: &[Value]) -> String {
    let summary = format!("{} checked, {} damaged", cell(checked), damaged.len());
    let lines = damaged.iter().map(|d| format!("{}: {}\n", full_name(d), cell(&d["problem"])));
    lines.chain([summary]).collect()
}
