//! One request of ours to SGLang's `/generate`, read token by token. Dropping it aborts the request.

use std::collections::VecDeque;
use std::sync::Arc;

use reqwest::Response;
use serde::Deserialize;
use serde_json::{Value, json};

use super::backend::unanswered;
use super::process::Process;
use crate::domain::{Error, ErrorKind, Result, Token, TokenLogprob};
use crate::sys::random_bytes;

pub struct Stream {
    request: Request,
    response: Response,
    /// What has been received of the next event.
    unread: Vec<u8>,
    steps: VecDeque<Step>,
    received_tokens: usize,
    /// How much of the prompt SGLang did not compute. Known with the first token.
    pub cached_tokens: Option<u32>,
}

struct Request {
    process: Arc<Process>,
    rid: String,
    ending: Option<Ending>,
}

pub enum Step {
    Token(Token, Option<TokenLogprob>),
    End(Ending),
}

#[derive(Clone, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Ending {
    Stop,
    Length,
    /// It has a status if SGLang refused the request or failed, and none if somebody aborted it.
    Abort {
        status_code: Option<u16>,
        message: Option<String>,
    },
}

#[derive(Deserialize)]
struct Event {
    #[serde(default)]
    output_ids: Vec<Token>,
    #[serde(default)]
    meta_info: MetaInfo,
    error: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MetaInfo {
    finish_reason: Option<Ending>,
    completion_tokens: usize,
    cached_tokens: u32,
    output_token_logprobs: Vec<Logprob>,
    output_top_logprobs: Vec<Option<Vec<Logprob>>>,
}

/// The number is absent for a token that cannot come.
type Logprob = (Option<f32>, Token, serde::de::IgnoredAny);

impl Stream {
    pub async fn open(process: Arc<Process>, mut body: Value) -> Result<Self> {
        let rid = hex::encode(random_bytes::<16>());
        body["rid"] = rid.clone().into();
        body["stream"] = true.into();
        let request = Request { process, rid, ending: None };
        let sending = request.process.link.send("/generate", Some(body.to_string().into()));
        let response = sending.await.map_err(unanswered)?;
        if !response.status().is_success() {
            let status = response.status().as_u16();
            return Err(refusal(status, &response.text().await.map_err(unanswered)?));
        }
        let (unread, steps) = Default::default();
        Ok(Self { request, response, unread, steps, received_tokens: 0, cached_tokens: None })
    }

    pub async fn next(&mut self) -> Result<Step> {
        loop {
            if let Some(step) = self.steps.pop_front() {
                return Ok(step);
            }
            match self.request.ending.clone() {
                Some(Ending::Abort { status_code: Some(status), message }) => {
                    return Err(refusal(status, &message.unwrap_or_default()));
                }
                Some(ending) => return Ok(Step::End(ending)),
                None => {}
            }
            let event = self.event().await?;
            self.take(event)?;
        }
    }

    async fn event(&mut self) -> Result<Event> {
        let mut searched = 0;
        loop {
            if let Some(length) = self.unread[searched..].iter().position(|&byte| byte == b'\n') {
                let line = Vec::from_iter(self.unread.drain(..=searched + length));
                searched = 0;
                match line.strip_prefix(b"data:") {
                    Some(json) => return serde_json::from_slice(json).map_err(|_| broken()),
                    None => continue,
                }
            }
            searched = self.unread.len();
            let chunk = self.response.chunk().await.map_err(unanswered)?;
            self.unread.extend_from_slice(&chunk.ok_or_else(broken)?);
        }
    }

    fn take(&mut self, event: Event) -> Result<()> {
        if let Some(error) = event.error {
            let status = error["code"].as_u64().unwrap_or_default() as u16;
            return Err(refusal(status, error["message"].as_str().unwrap_or_default()));
        }
        let is_incremental = self.request.process.report.incremental_streaming_output;
        let steps = event.steps(self.received_tokens, is_incremental).ok_or_else(broken)?;
        self.received_tokens += steps.len();
        self.steps = steps;
        self.cached_tokens.get_or_insert(event.meta_info.cached_tokens);
        self.request.ending = event.meta_info.finish_reason;
        Ok(())
    }
}

impl Event {
    /// What it adds to the tokens that were `received`. Its lists hold only that, or else the whole
    /// reply, and may then run ahead of its count.
    fn steps(&self, received: usize, is_incremental: bool) -> Option<VecDeque<Step>> {
        let MetaInfo { output_token_logprobs, output_top_logprobs, .. } = &self.meta_info;
        let new = match self.meta_info.finish_reason {
            Some(Ending::Abort { .. }) => 0,
            _ => self.meta_info.completion_tokens.saturating_sub(received),
        };
        let first = if is_incremental { 0 } else { received };
        let scored = |(logprob, token, _): &Logprob| (*token, logprob.unwrap_or(f32::MIN));
        let step = |index: usize| {
            let token = *self.output_ids.get(index)?;
            let top = output_top_logprobs.get(index).into_iter().flatten().flatten();
            let top = top.map(scored).collect();
            let own = output_token_logprobs.get(index);
            let logprob = own.map(|own| TokenLogprob { token, logprob: scored(own).1, top });
            Some(Step::Token(token, logprob))
        };
        (first..first + new).map(step).collect()
    }
}

/// SGLang would take seconds to notice that the connection is closed.
impl Drop for Request {
    fn drop(&mut self) {
        if self.ending.is_none() {
            let process = self.process.clone();
            let body = json!({"rid": self.rid});
            tokio::spawn(async move { process.link.call("/abort_request", Some(body)).await.ok() });
        }
    }
}

fn refusal(status: u16, message: &str) -> Error {
    let kind = match status {
        400 => ErrorKind::InvalidRequest,
        429 => ErrorKind::Overloaded,
        _ => ErrorKind::Unavailable,
    };
    kind.because(format!("SGLang did not serve the request: {message}"))
}

fn broken() -> Error {
    ErrorKind::Unavailable.because("SGLang's reply broke off; send the request again")
}

#[test]
fn a_list_that_runs_ahead_of_its_count_gives_each_token_once() {
    let tokens = |ids: &[Token], is_incremental| {
        let event = json!({"output_ids": ids, "meta_info": {"completion_tokens": 3}});
        let steps = serde_json::from_value::<Event>(event).unwrap().steps(1, is_incremental)?;
        let token = |step| if let Step::Token(token, _) = step { token } else { 0 };
        Some(Vec::from_iter(steps.into_iter().map(token)))
    };
    assert_eq!(tokens(&[5, 6, 7, 8], false), Some(vec![6, 7]));
    assert_eq!(tokens(&[6, 7], true), Some(vec![6, 7]));
    assert_eq!(tokens(&[6, 7], false), None);
}
