//! Has SGLang compute a prompt and sample a reply, and tells of it as the built-in worker does.
//!
//! The built-in worker's `Writer` follows the tokens, so reasoning, calls, stops and constraints mean
//! the same on both. Where it refuses one, SGLang is stopped, the writer chooses from SGLang's
//! log-probabilities at that place, and SGLang goes on from there.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::process::Process;
use super::stream::{Ending, Step, Stream};
use crate::domain::{Error, FinishReason, Result, Token};
use crate::protocol::{Decoding, Finish, Guide, JobEvent, Progress, Sampled};
use crate::service::PromptSize;
use crate::worker::{GUIDE_STACK, Workshop, Writer, no_thread};

/// One of this many likeliest tokens usually fits, and all of them take SGLang long to list.
const LIKELIEST: usize = 64;

pub type Events = mpsc::UnboundedReceiver<Result<JobEvent>>;

pub struct Job {
    pub process: Arc<Process>,
    pub workshop: Arc<Workshop>,
    pub tokens: Vec<Token>,
    pub salt: Option<String>,
    /// Absent if it only computes the prompt.
    pub reply: Option<(Decoding, Option<Guide>)>,
    /// Only if the caller chose one, since SGLang samples more slowly with it.
    pub seed: Option<u64>,
    pub abort: CancellationToken,
    /// Where SGLang's own count of reused tokens goes.
    pub size: PromptSize,
}

impl Job {
    /// On a thread of its own, since grammars and parsers may take long and need a deep stack.
    pub fn start(self) -> Result<Events> {
        let (sender, events) = mpsc::unbounded_channel();
        let runtime = Handle::current();
        let work = move || {
            let running = Running {
                prompt_tokens: self.tokens.len(),
                job: self,
                events: &sender,
                began: Instant::now(),
                first_token: None,
                reused: None,
            };
            let finish = runtime.block_on(running.run());
            sender.send(finish.map(|finish| JobEvent::Finished(finish.into()))).ok();
        };
        let builder = thread::Builder::new().name("reply".into()).stack_size(GUIDE_STACK);
        builder.spawn(work).map_err(no_thread)?;
        Ok(events)
    }
}

struct Running<'a> {
    /// Its `tokens` grow by the reply's.
    job: Job,
    prompt_tokens: usize,
    events: &'a mpsc::UnboundedSender<Result<JobEvent>>,
    began: Instant,
    first_token: Option<Instant>,
    /// Known once SGLang has computed the prompt.
    reused: Option<u32>,
}

impl Running<'_> {
    async fn run(mut self) -> Result<Finish> {
        let abort = self.job.abort.clone();
        let aborted = || Ok(FinishReason::Aborted);
        let Some((decoding, guide)) = self.job.reply.take() else {
            self.send(JobEvent::Started);
            let reason = abort.run_until_cancelled(self.ingest()).await.unwrap_or_else(aborted)?;
            let evaluated = self.prompt_tokens - 1;
            return Ok(self.finish(reason, evaluated));
        };
        let workshop = &self.job.workshop;
        let guides = guide.map(|guide| workshop.build(guide)).transpose()?.unwrap_or_default();
        let mut writer = Writer::new(decoding.clone(), guides, workshop.vocabulary.clone());
        self.send(JobEvent::Started);
        let generating = self.generate(&mut writer, &decoding);
        let reason = abort.run_until_cancelled(generating).await.unwrap_or_else(aborted)?;

        let ending = writer.finish(reason);
        if let Some(cut) = ending.cut {
            self.job.tokens.truncate(self.prompt_tokens + cut.whole);
            self.job.tokens.extend(cut.rest);
        }
        let evaluated = self.prompt_tokens;
        let finish = self.finish(ending.reason, evaluated);
        Ok(Finish { text: ending.text, fragments: ending.fragments, ..finish })
    }

    fn finish(self, reason: FinishReason, evaluated_of_prompt: usize) -> Finish {
        let decode = self.first_token.map_or(Duration::ZERO, |at| at.elapsed());
        let tokens = self.job.tokens;
        Finish {
            reason,
            text: String::new(),
            fragments: Vec::new(),
            embedding: None,
            reused: self.reused.unwrap_or(self.job.size.get().1),
            computed: self.reused.map_or(0, |reused| evaluated_of_prompt as u32 - reused),
            prefill: self.began.elapsed() - decode,
            decode,
            drafts: Default::default(),
            progress: progress(tokens),
        }
    }

    /// Leaves out the last token, as every state does.
    async fn ingest(&mut self) -> Result<FinishReason> {
        let tokens = &self.job.tokens[..self.prompt_tokens - 1];
        if tokens.is_empty() {
            return Ok(FinishReason::Length);
        }
        let mut stream = self.open(tokens, json!({"max_new_tokens": 0}), None).await?;
        loop {
            match self.next(&mut stream).await? {
                Step::Token(..) => {}
                Step::End(Ending::Abort { .. }) => return Ok(FinishReason::Aborted),
                Step::End(_) => return Ok(FinishReason::Length),
            }
        }
    }

    async fn generate(&mut self, writer: &mut Writer, decoding: &Decoding) -> Result<FinishReason> {
        loop {
            let written = (self.job.tokens.len() - self.prompt_tokens) as u32;
            let sampling = sampling(decoding, self.job.seed, written);
            let alternatives = decoding.logprobs.map(|count| count as usize);
            let mut stream = self.open(&self.job.tokens, sampling, alternatives).await?;
            let is_refused = loop {
                match self.next(&mut stream).await? {
                    Step::Token(token, _) if !writer.allows(token)? => break true,
                    Step::Token(token, logprob) => {
                        if let Some(reason) = self.emit(writer.accept(token, logprob)?) {
                            return Ok(reason);
                        }
                    }
                    // A stop token does not end reasoning, which SGLang cannot know.
                    Step::End(Ending::Stop) => break false,
                    Step::End(Ending::Length) => return Ok(FinishReason::Length),
                    Step::End(Ending::Abort { .. }) => return Ok(FinishReason::Aborted),
                }
            };
            drop(stream);
            if is_refused {
                let Some(logits) = self.logits(writer, decoding).await? else {
                    return Ok(FinishReason::Aborted);
                };
                if let Some(reason) = self.emit(writer.sample(&logits)?) {
                    return Ok(reason);
                }
            }
        }
    }

    /// Those of the next token, as far as the writer needs them. Nothing, if SGLang aborts.
    async fn logits(&self, writer: &mut Writer, decoding: &Decoding) -> Result<Option<Vec<f32>>> {
        let size = self.job.workshop.vocabulary.size();
        let needs_all = decoding.logprobs.is_some() || !decoding.logit_bias.is_empty();
        let mut count = if needs_all { size } else { LIKELIEST.min(size) };
        loop {
            let sampling = json!({"max_new_tokens": 1, "temperature": 1});
            let mut stream = self.open(&self.job.tokens, sampling, Some(count)).await?;
            let Step::Token(_, logprob) = stream.next().await? else { return Ok(None) };
            let mut logits = vec![f32::MIN; size];
            let mut is_enough = count == size;
            for (token, logprob) in logprob.ok_or_else(Error::internal)?.top {
                logits[token as usize] = logprob;
                is_enough = is_enough || writer.allows(token)?;
            }
            if is_enough {
                return Ok(Some(logits));
            }
            count = size;
        }
    }

    async fn open(
        &self,
        tokens: &[Token],
        sampling: Value,
        alternatives: Option<usize>,
    ) -> Result<Stream> {
        let body = json!({
            "input_ids": tokens,
            "cache_salt": self.job.salt,
            "sampling_params": sampling,
            "return_logprob": alternatives.is_some(),
            "top_logprobs_num": alternatives.unwrap_or(0),
        });
        Stream::open(self.job.process.clone(), body).await
    }

    async fn next(&mut self, stream: &mut Stream) -> Result<Step> {
        let step = stream.next().await?;
        if let (None, Some(cached)) = (self.reused, stream.cached_tokens) {
            self.reused = Some(cached);
            self.job.size.set(self.prompt_tokens as u32, cached);
        }
        Ok(step)
    }

    fn emit(&mut self, (sampled, reason): (Sampled, Option<FinishReason>)) -> Option<FinishReason> {
        self.first_token.get_or_insert_with(Instant::now);
        self.job.tokens.push(sampled.token);
        self.send(JobEvent::Sampled(sampled));
        reason
    }

    fn send(&self, event: JobEvent) {
        if self.events.send(Ok(event)).is_err() {
            self.job.abort.cancel();
        }
    }
}

/// The most that SGLang can hold of these tokens. What it does hold is found when they are cut.
pub fn progress(tokens: Vec<Token>) -> Progress {
    Progress { evaluated: tokens.len() as u32 - 1, tokens, checkpoints: Vec::new() }
}

/// SGLang's settings for the rest of a reply of which some tokens are `written`.
fn sampling(decoding: &Decoding, seed: Option<u64>, written: u32) -> Value {
    let Decoding { sampling, logit_bias, .. } = decoding;
    let biases = logit_bias.iter().map(|(token, bias)| (token.to_string(), json!(bias)));
    json!({
        "max_new_tokens": decoding.max_tokens - written,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p.max(f32::EPSILON),
        "top_k": if sampling.top_k == 0 { -1 } else { i64::from(sampling.top_k.min(1 << 30)) },
        "min_p": sampling.min_p,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "sampling_seed": seed.map(u64::cast_signed),
        "logit_bias": (!logit_bias.is_empty()).then(|| Map::from_iter(biases)),
        "stop_token_ids": decoding.stop_tokens,
        "ignore_eos": decoding.ignore_eos,
    })
}
