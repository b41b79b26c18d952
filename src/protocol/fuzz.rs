//! Frames, in both directions. The parts are the bytes that arrive first, and then bodies,
//! which get their lengths.

use std::io;
use std::time::Duration;

use futures_util::{FutureExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::io::StreamReader;

use crate::config::{CacheType, EngineConfig};
use crate::domain::{
    ChatTraits, Constraint, ErrorKind, FinishReason, Onset, TokenKind, TokenLogprob, Vocabulary,
};
use crate::layout::fuzz::layouts;
use crate::layout::{Element, Rows};
use crate::protocol::*;

pub fn seeds() -> Vec<Vec<Vec<u8>>> {
    fn seed<T: Serialize>(messages: impl IntoIterator<Item = T>) -> Vec<Vec<u8>> {
        let mut frames = messages.into_iter().map(|message| encode(&message));
        frames.next().into_iter().chain(frames.map(|frame| frame[4..].to_vec())).collect()
    }
    vec![seed(commands()), seed(events())]
}

pub fn engine() -> EngineConfig {
    EngineConfig {
        context_length: Some(64),
        memory_bytes: None,
        slots: 2,
        threads: 2,
        offload: None,
        cache_type: CacheType::F16,
        memory_saver: false,
        forward_pass_metrics: true,
        speculation: true,
    }
}

fn ready() -> Ready {
    let mut vocabulary = Vocabulary::default();
    vocabulary.push(b"a", TokenKind::Text);
    Ready {
        engine: engine(),
        sizes: Sizes {
            context_length: 64,
            most_checkpoints: 4,
            checkpoint_step: 256,
            budget: 1 << 20,
            reply_budget: 1 << 20,
        },
        slots: vec![SlotPlaces {
            attention: vec![Rows { start: 0, row_bytes: 4, count: 64, element: Element(1) }],
            window: Vec::new(),
            lane: 256..512,
        }],
        checkpoint_stride: 64,
        footprint: Default::default(),
        layout: layouts().pop().unwrap(),
        vocabulary,
        chat_template: Some("{{ messages }}".into()),
        chat_traits: ChatTraits { format: Some(Default::default()), ..ChatTraits::default() },
        infill: None,
        cpu_features: vec!["AVX2".into()],
        batching: Batching::default(),
        device: "the CPU".to_owned(),
        speculates: true,
        rope_factors: None,
        encoded_row_bytes: Some(Ok(4)),
    }
}

fn commands() -> impl Iterator<Item = Command> {
    let start = Start { slot: 1, at: 2, from: Origin::Whole(300) };
    let onset = Onset::Anywhere(vec!["<".into()]);
    let constraint = Some(Constraint { grammar: "start: /a+/".into(), onset });
    let goal = Goal::Generate(Box::new(Decoding {
        logit_bias: vec![(1, -2.0)],
        stop: vec!["\n".into()],
        guide: Some(CallId(0)),
        guesses: vec![vec![1, 2]],
        ..Decoding::default()
    }));
    let calls = [
        Launch {
            model: "model.gguf".into(),
            projector: None,
            engine: engine(),
            chat_template: None,
            batching: None,
        }
        .into(),
        Tokenize { text: "Hi".into(), add_special: true }.into(),
        Detokenize { tokens: vec![1, 70_000], skip_special: false }.into(),
        Guide { constraint, parsed_tools: Some("[]".into()) }.into(),
        Job { start, tokens: vec![1; 4], checkpoints: vec![3], goal, allowed: 9, capture: true }
            .into(),
        Memory::Weights.into(),
    ];
    let signals = [Signal::Abort, |id| Signal::Capture(id, 9), Signal::Proceed, Signal::Park]
        .map(|make| make(CallId(1)));
    let signals = signals.into_iter().chain([Signal::Freeze(true)]).map(Command::Signal);
    signals.chain([Command::Ping]).chain(calls.map(|call| Command::Call(CallId(1), call)))
}

fn events() -> impl Iterator<Item = Event> {
    let progress = || Progress { tokens: vec![1, 2], evaluated: 1, checkpoints: vec![(1, 9..20)] };
    let logprob = Some(TokenLogprob { token: 1, logprob: -0.5, top: vec![(1, -0.5)] });
    let finish = Finish {
        reason: FinishReason::StopString("\n".into()),
        text: "a".into(),
        fragments: vec![crate::prompt::Fragment::Content("a".into())],
        embedding: Some(vec![0.5]),
        reused: 1,
        computed: 1,
        prefill: Duration::from_millis(20),
        decode: Duration::ZERO,
        drafts: Default::default(),
        progress: progress(),
    };
    let replies = [
        Err(ErrorKind::Unavailable.because("away")),
        Ok(Launch::pack(ready())),
        Ok(Tokenize::pack(vec![1, 2])),
        Ok(Job::pack(JobEvent::Started)),
        Ok(Job::pack(JobEvent::Sampled(Sampled { token: 1, logprob, fragments: Vec::new() }))),
        Ok(Job::pack(JobEvent::Captured(progress()))),
        Ok(Job::pack(JobEvent::Parked(Parked {
            evaluated: 1,
            window: vec![0..0, 0..1],
            lane: vec![0..9, 9..20],
        }))),
        Ok(Job::pack(JobEvent::Finished(Box::new(finish)))),
    ];
    let jobs = vec![Share { prompt_tokens: 3, cached: 1, computed: 2 }];
    let pass = Event::ForwardPass(ForwardPass { wall_time: Duration::from_millis(1500), jobs });
    replies.map(|reply| Event::Reply(CallId(1), reply)).into_iter().chain([pass, Event::Alive])
}

pub fn run(parts: &[&[u8]]) -> bool {
    let mut wire = parts[0].to_vec();
    for body in &parts[1..] {
        wire.extend([&(body.len() as u32).to_le_bytes(), *body].concat());
    }
    read::<Command>(&wire) | read::<Event>(&wire)
}

/// Whether it is all messages of this kind. Both readers must agree, however the bytes arrive.
fn read<T: Serialize + DeserializeOwned>(mut wire: &[u8]) -> bool {
    let arrivals = wire.chunks(1 + wire.len() % 61).map(io::Result::Ok);
    let mut trickle = StreamReader::new(stream::iter(arrivals));
    let outcome = |read: io::Result<T>| read.map(|it| encode(&it)).map_err(|error| error.kind());
    let mut sound = true;
    while !wire.is_empty() {
        let message = outcome(read_frame(&mut wire));
        assert_eq!(outcome(read_frame_async(&mut trickle).now_or_never().unwrap()), message);
        match message {
            Ok(frame) => assert_eq!(outcome(read_frame(&mut &frame[..])), Ok(frame)),
            Err(_) => sound = false,
        }
    }
    sound
}
