//! llama.cpp's knowledge of how models spell reasoning and tool calls. It has a parser for each
//! family that needs one, and derives one from the chat template for the rest.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::thread;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::log;
use super::pattern::code;
use super::stand_ins::StandIns;
use crate::domain::{Error, ErrorKind, Message, ReplyFormat, Result};

/// The parser recurses through nested values, and any opening bracket may be one more level.
const STACK: usize = 1 << 20;
const STACK_PER_BRACKET: usize = 16 << 10;

const PROBE_NAME: &str = "snapserve_probe_tool";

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
        one_call: bool,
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
    grammar: String,
    triggers: Vec<String>,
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
        let function = json!({"name": PROBE_NAME, "description": "A probe."});
        let tools = [json!({"type": "function", "function": function})];
        let found = self.describe(&tools, false).ok()?;
        let open = found.reasoning_open.trim();
        let close = found.reasoning_close.first().map_or("", |tag| tag.trim());
        let before_reasoning =
            found.generation_prompt.split_once(open).filter(|_| !open.is_empty());
        Some(ReplyFormat {
            opening: before_reasoning.map_or(&*found.generation_prompt, |it| it.0).to_owned(),
            reasoning_open: open.to_owned(),
            reasoning_close: close.to_owned(),
            markers: found.markers,
            has_calls: found.parser.contains(PROBE_NAME),
        })
    }

    /// The grammar of calls to `tools`, a JSON list, and the regular expressions that tell where
    /// they begin. The grammar is empty for a format that has none.
    pub(super) fn calls(&self, tools: &str, one_call: bool) -> Result<(String, Vec<String>)> {
        let stand_ins = StandIns::new(tools);
        let restore = |rules: &str| stand_ins.restore(rules, |it| it.chars().map(code).collect());
        let Description { grammar, triggers, .. } = self.describe(&stand_ins.tools, false)?;
        let is_root = |rule: &&str| rule.starts_with("root ::=");
        let Some(root) = grammar.lines().find(is_root).filter(|_| one_call) else {
            return Ok((restore(&grammar), triggers));
        };
        // The engine's grammar for one call has the same rules, under a root that is the whole turn.
        let whole = self.describe(&stand_ins.tools, true)?.grammar;
        let rules = whole.lines().filter(|rule| !is_root(rule)).chain([root]);
        Ok((restore(&Vec::from_iter(rules).join("\n")), triggers))
    }

    fn describe(&self, tools: &[Value], one_call: bool) -> Result<Description> {
        let tools = CString::new(json!(tools).to_string()).map_err(|_| unfit_tools())?;
        let (found, warned) = log::hushed(|| {
            // SAFETY: the formats are live, and the string is terminated and outlives the call.
            receive(|reply, to| unsafe {
                snapserve_formats_describe(self.0.as_ptr(), tools.as_ptr(), one_call, reply, to)
            })
        })?;
        // A warning means that the grammar leaves part of a schema out.
        found.filter(|_| !warned).ok_or_else(unfit_tools)
    }

    pub fn parser(&self, tools: &str) -> Result<Parser> {
        let mut stand_ins = StandIns::new(tools);
        stand_ins.read_either_way();
        let Description { kind, parser, .. } = self.describe(&stand_ins.tools, false)?;
        let in_json = |name: &str| {
            let quoted = json!(name).to_string();
            quoted[1..quoted.len() - 1].to_owned()
        };
        let rules = CString::new(stand_ins.restore(&parser, in_json)).map_err(|_| unfit_tools())?;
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
    ErrorKind::InvalidRequest.because(
        "`tools` cannot be put in this model's format; check each schema's types, that each \
         $ref is local, and that no pattern looks ahead or behind",
    )
}

/// Reads replies that may call certain tools.
pub struct Parser(NonNull<c_void>);

// SAFETY: it is memory that the engine only reads once it is made, and is bound to no thread.
unsafe impl Send for Parser {}
// SAFETY: as above.
unsafe impl Sync for Parser {}

impl Parser {
    /// What is certain of a reply that starts with `text`, if any reply of the format does.
    pub fn parse(&self, text: &str) -> Option<Message> {
        let brackets = text.bytes().filter(|byte| b"[{<".contains(byte)).count();
        let parse = || {
            // SAFETY: the parser is live, and the text has that length.
            receive(|reply, to| unsafe {
                snapserve_parser_parse(self.0.as_ptr(), text.as_ptr(), text.len(), reply, to)
            })
        };
        let builder = thread::Builder::new().stack_size(STACK + brackets * STACK_PER_BRACKET);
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
        parser.parse(&format!(r#"<run>{{"name": "f", "arguments": {arguments}"#)).unwrap();

    assert!(message.tool_calls[0].arguments == arguments);
}
