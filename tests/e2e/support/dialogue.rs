//! A chat client that keeps its own history, and the two checks that go together: a silent
//! recompute would pass *Same*, and a wrong state would pass *Reused*.

use super::{Client, Launch, Server, Value, json, user};

/// `base` with the fields of `extra`.
pub fn with(mut base: Value, extra: Value) -> Value {
    base.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    base
}

/// Varied text, of about a token a character for the generated models.
pub fn filler(topic: usize, length: usize) -> String {
    let words = (0..).map(|n: usize| format!("{} ", (n * 7919 + topic * 104_729) % 100_003));
    words.flat_map(|word| word.into_bytes()).take(length).map(char::from).collect()
}

#[derive(Clone, Default)]
pub struct Dialogue {
    pub id: Option<String>,
    pub messages: Vec<Value>,
    /// The tokens of the last turn, prompt and reply.
    pub tokens: u64,
}

impl Dialogue {
    pub fn named(id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..Self::default() }
    }

    pub fn request(&self, extra: Value) -> Value {
        let request = json!({
            "conversation_id": self.id, "messages": self.messages,
            "max_tokens": 12, "temperature": 0, "logprobs": true, "top_logprobs": 3,
        });
        with(request, extra)
    }

    /// Sends the history as it stands, and adds the reply to it.
    #[track_caller]
    pub fn send(&mut self, client: &Client, extra: Value) -> Turn {
        let turn = Turn { reply: client.chat(self.request(extra)), before: self.tokens };
        self.messages.push(turn.reply["choices"][0]["message"].clone());
        self.tokens = turn.reply["usage"]["total_tokens"].as_u64().unwrap();
        turn
    }

    #[track_caller]
    pub fn say_with(&mut self, client: &Client, text: impl Into<String>, extra: Value) -> Turn {
        self.messages.push(user(text));
        self.send(client, extra)
    }

    #[track_caller]
    pub fn say(&mut self, client: &Client, text: impl Into<String>) -> Turn {
        self.say_with(client, text, json!({}))
    }

    #[track_caller]
    pub fn save(&self, client: &Client) -> Value {
        client.post("/save_snapshot", json!({"conversation_id": self.id})).ok()
    }
}

pub struct Turn {
    pub reply: Value,
    /// The tokens of the turn before.
    pub before: u64,
}

impl Turn {
    pub fn count(&self, name: &str) -> u64 {
        self.reply["reuse"][name].as_u64().unwrap()
    }

    /// Tokens and log-probabilities, for *Same*.
    pub fn output(&self) -> Value {
        self.reply["choices"][0].clone()
    }

    /// *Reused*: all of the turn before but its last token, which no state has evaluated.
    #[track_caller]
    pub fn reused(self) -> Self {
        let prompt = self.reply["usage"]["prompt_tokens"].as_u64().unwrap();
        let counts = (self.count("reused_tokens"), self.count("computed_tokens"));
        assert_eq!(counts, (self.before - 1, prompt + 1 - self.before), "{}", self.reply["reuse"]);
        self
    }

    #[track_caller]
    pub fn from(self, source: &str) -> Self {
        assert_eq!(self.reply["reuse"]["source"], source, "{}", self.reply["reuse"]);
        self
    }
}

/// A server that either crashes when a story says so, or keeps running.
pub struct Stage {
    server: Server,
    crashes: bool,
}

impl Stage {
    pub fn crash(&mut self) {
        if self.crashes {
            self.server.kill9();
            self.server.restart();
        }
    }

    pub fn restart(&mut self) {
        if self.crashes {
            self.server.restart();
        }
    }
}

impl std::ops::Deref for Stage {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.server
    }
}

/// *Same*: the story gives the outputs that it gives on a server that never stops.
#[track_caller]
pub fn same(launch: impl Fn() -> Launch, story: impl Fn(&mut Stage) -> Vec<Value>) {
    let [steady, crashed] =
        [false, true].map(|crashes| story(&mut Stage { server: launch().start(), crashes }));
    assert!(!steady.is_empty() && steady.len() == crashed.len());
    for (step, (steady, crashed)) in steady.iter().zip(&crashed).enumerate() {
        assert_eq!(
            steady,
            crashed,
            "output {step} differs after a restart of {:?}",
            launch().command()
        );
    }
}

/// Restores and generates greedily. Gives the reply, and the part of it to compare.
#[track_caller]
pub fn restore(client: &Client, request: Value) -> (Value, Value) {
    let defaults = json!({
        "create_new_request": true, "max_new_tokens": 8, "logprobs": true, "top_logprobs": 3,
        "sampling_params": {"temperature": 0, "ignore_eos": true},
    });
    let reply = client.post("/restore_snapshot", with(defaults, request)).ok();
    assert_eq!(
        reply["reuse"]["reused_tokens"],
        reply["token_count"].as_u64().unwrap() - 1,
        "{reply}"
    );
    assert!(reply["logprobs"]["content"][0]["logprob"].is_f64(), "{reply}");
    let output = json!([reply["output_ids"], reply["logprobs"]]);
    (reply, output)
}

/// A conversation's listing, as "1 2 b".
#[track_caller]
pub fn listed(client: &Client, conversation: &str) -> String {
    let list = client.post("/list_snapshots", json!({"conversation_id": conversation})).ok();
    let name = |record: &Value| {
        record["branch_name"].as_str().map_or_else(|| record["turn_number"].to_string(), Into::into)
    };
    list["snapshots"].as_array().unwrap().iter().map(name).collect::<Vec<_>>().join(" ")
}

/// A hash of the computed state at a conversation's head, from the middle of its export.
#[track_caller]
pub fn computed_state(client: &Client, conversation: &str) -> String {
    let choice = json!({"conversation_id": conversation, "head": true});
    let file = client.post("/export_snapshot", choice).bytes;
    let find = |frame: &[u8]| file.windows(frame.len()).rposition(|it| it == frame).unwrap() - 4;
    let (state, turn) = (find(b"\x81\xa5state"), find(b"\x81\xa4turn"));
    let manifest = u32::from_le_bytes(file[state..][..4].try_into().unwrap()) as usize;
    let pieces = &file[state + 4 + manifest + 32..turn];
    assert!(!pieces.is_empty());
    blake3::hash(pieces).to_string()
}
