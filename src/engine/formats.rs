//! llama.cpp's knowledge of how models spell reasoning and tool calls. It has a parser for each
//! family that needs one, and derives one from the chat template for the rest.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::thread;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::rules::Rules;
use super::stand_ins::{ANY_KEYS, StandIns};
use super::syntax::{call_syntax, probe_tool};
use crate::domain::{CallSyntax, Error, ErrorKind, Message, ReplyFormat, Result};

/// The parser recurses through nested values, and any opening bracket may be one more level.
const STACK: usize = 1 << 20;
const STACK_PER_BRACKET: usize = 16 << 10;

type Reply = unsafe extern "C" fn(to: *mut c_void, text: *const u8, length: usize);

unsafe extern "C" {
    fn snapserve_formats_new(
        source: *const c_char,
        bos: *const c_char,
        eos: *const c_char,
    ) -> *mut c_void;
    fn snapserve_formats_free(formats: *mut c_void);
    fn snapserve_formats_describe(
        formats: *const c_void,
        tools: *const c_char,
        reply: Reply,
        to: *mut c_void,
    );
    fn snapserve_parser_new(kind: c_int, rules: *const c_char) -> *mut c_void;
    fn snapserve_parser_free(parser: *mut c_void);
    fn snapserve_parser_parse(
        parser: *const c_void,
        text: *const u8,
        length: usize,
        reply: Reply,
        to: *mut c_void,
    );
}

/// The reply format of one chat template.
pub struct Formats(NonNull<c_void>);

// SAFETY: it is memory that the engine only reads once it is made, and is bound to no thread.
unsafe impl Send for Formats {}
// SAFETY: as above.
unsafe impl Sync for Formats {}

#[derive(Deserialize)]
struct Description {
    generation_prompt: String,
    reasoning_open: String,
    reasoning_close: Vec<String>,
    markers: Vec<String>,
    kind: c_int,
    parser: String,
    openers: Vec<String>,
}

impl Formats {
    /// Nothing, for a template that the engine cannot read.
    pub fn new(source: &str, bos: &str, eos: &str) -> Option<Self> {
        // Given no template, the engine would look for a model's, and abort without one.
        let source = Some(source).filter(|source| !source.is_empty())?;
        let [source, bos, eos] = [source, bos, eos].map(|text| CString::new(text).ok());
        let (source, bos, eos) = (source?, bos?, eos?);
        // SAFETY: the strings are terminated and outlive the call.
        NonNull::new(unsafe { snapserve_formats_new(source.as_ptr(), bos.as_ptr(), eos.as_ptr()) })
            .map(Self)
    }

    pub fn reply_format(&self) -> Option<ReplyFormat> {
        let found = self.describe(&[probe_tool()]).ok()?;
        let rules = Rules::read(&found.parser)?;
        let open = found.reasoning_open.trim();
        let close = found.reasoning_close.first().map_or("", |tag| tag.trim());
        let before_reasoning =
            found.generation_prompt.split_once(open).filter(|_| !open.is_empty());
        let exits = rules.reasoning_ends().filter(|end| !end.is_empty() && !end.contains(close));
        let mut reasoning_exits = Vec::from_iter(exits.map(str::to_owned));
        reasoning_exits.dedup();
        Some(ReplyFormat {
            opening: before_reasoning.map_or(&*found.generation_prompt, |it| it.0).to_owned(),
            reasoning_open: open.to_owned(),
            reasoning_close: close.to_owned(),
            markers: found.markers,
            reasoning_exits,
            has_calls: found.parser.contains(CallSyntax::NAME),
            syntax: call_syntax(&rules, found.openers),
        })
    }

    fn describe(&self, tools: &[Value]) -> Result<Description> {
        let tools = CString::new(json!(tools).to_string()).map_err(|_| unfit_tools())?;
        // SAFETY: the formats are live, and the string is terminated and outlives the call.
        let found = receive(|reply, to| unsafe {
            snapserve_formats_describe(self.0.as_ptr(), tools.as_ptr(), reply, to)
        });
        found.ok_or_else(unfit_tools)
    }

    /// `tools` is a JSON list.
    pub fn parser(&self, tools: &str) -> Result<Parser> {
        let stand_ins = StandIns::new(tools);
        let Description { kind, parser, .. } = self.describe(&stand_ins.tools)?;
        let mut rules = Rules::read(&parser).ok_or_else(unfit_tools)?;
        rules.let_calls_stream();
        rules.let_space_end_calls();
        rules.accept_any_key(&ANY_KEYS);
        let rules = CString::new(stand_ins.restore(&rules.save())).map_err(|_| unfit_tools())?;
        // SAFETY: the string is terminated and outlives the call.
        let raw = unsafe { snapserve_parser_new(kind, rules.as_ptr()) };
        NonNull::new(raw).map(Parser).ok_or_else(unfit_tools)
    }
}

impl Drop for Formats {
    fn drop(&mut self) {
        // SAFETY: this is the only owner, and no parser points into it.
        unsafe { snapserve_formats_free(self.0.as_ptr()) }
    }
}

fn unfit_tools() -> Error {
    ErrorKind::InvalidRequest.because("the model's chat template cannot put `tools` in its format")
}

/// Reads replies that may call certain tools.
pub struct Parser(NonNull<c_void>);

// SAFETY: it is memory that the engine only reads once it is made, and is bound to no thread.
unsafe impl Send for Parser {}
// SAFETY: as above.
unsafe impl Sync for Parser {}

impl Parser {
    /// What is certain of a reply that starts with `text`, if any reply of the format does. A text
    /// that may need more than the caller's `stack` is parsed on a thread of its own.
    pub fn parse(&self, text: &str, stack: usize) -> Option<Message> {
        let brackets = text.bytes().filter(|byte| b"[{<".contains(byte)).count();
        let parse = || {
            // SAFETY: the parser is live, and the text has that length.
            receive(|reply, to| unsafe {
                snapserve_parser_parse(self.0.as_ptr(), text.as_ptr(), text.len(), reply, to)
            })
        };
        let needed = STACK + brackets * STACK_PER_BRACKET;
        if needed <= stack {
            return parse();
        }
        let builder = thread::Builder::new().stack_size(needed);
        thread::scope(|scope| builder.spawn_scoped(scope, parse).ok()?.join().ok()?)
    }
}

impl Drop for Parser {
    fn drop(&mut self) {
        // SAFETY: this is the only owner.
        unsafe { snapserve_parser_free(self.0.as_ptr()) }
    }
}

/// The JSON that `call` hands to its callback, if it does.
fn receive<T: DeserializeOwned>(call: impl FnOnce(Reply, *mut c_void)) -> Option<T> {
    unsafe extern "C" fn keep(to: *mut c_void, text: *const u8, length: usize) {
        // SAFETY: `to` is the vector below, and the text has that length.
        unsafe { *to.cast::<Vec<u8>>() = std::slice::from_raw_parts(text, length).to_vec() }
    }
    let mut json = Vec::<u8>::new();
    call(keep, (&raw mut json).cast());
    serde_json::from_slice(&json).ok()
}

#[test]
fn values_nested_deeper_than_any_usual_stack_are_parsed() {
    let source = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.content }}\
        {% for call in m.tool_calls or [] %}<run>{{ call.function | tojson }}</run>{% endfor %}\n{% endfor %}";
    let tools = r#"[{"type": "function", "function": {"name": "f"}}]"#;
    let parser = Formats::new(source, "", "").unwrap().parser(tools).unwrap();
    let arguments = format!(r#"{{"a": {}"#, "[".repeat(20_000));

    let message =
        parser.parse(&format!(r#"<run>{{"name": "f", "arguments": {arguments}"#), STACK).unwrap();

    assert!(message.tool_calls[0].arguments == arguments);
}
