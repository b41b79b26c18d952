//! The bounds on what a client may send or hold. `docs/api.md` lists them, with those of the queue
//! and of a schema that is enforced.

use std::time::Duration;

/// A JSON body. An import is streamed, and bounded by the store instead.
pub const BODY_BYTES: usize = 32 << 20;
/// The bodies of all open requests, with what their values take once parsed.
pub const BODIES_BYTES: usize = 512 << 20;
/// This much of a body is not counted, so that large ones cannot keep a save or a pause out.
pub const SMALL_BODY_BYTES: usize = 64 << 10;
pub const JSON_DEPTH: usize = 100;
/// Bounds the parsed form, which takes some thirty times the bytes of a list of small numbers.
pub const JSON_VALUES: usize = 2_000_000;

pub const MESSAGES: usize = 20_000;
pub const TOOLS: usize = 1024;
/// One JSON Schema, or one tool with its schema.
pub const SCHEMA_BYTES: usize = 256 << 10;
/// All tools together, and `chat_template_kwargs` or `metadata`. They stay plain JSON, which takes
/// up to fifty times its bytes, and are copied on their way to the template.
pub const ALL_TOOLS_BYTES: usize = 2 << 20;
pub const FREE_FORM_BYTES: usize = 1 << 20;
pub const PREDICTION_BYTES: usize = 1 << 20;
pub const STOP_STRINGS: usize = 64;
pub const STOP_STRING_BYTES: usize = 1024;
/// `stop_token_ids`, and `logit_bias`.
pub const TOKEN_RULES: usize = 4096;
pub const TOP_LOGPROBS: u32 = 100;
/// Prompts, or texts to embed or tokenise, in one request.
pub const BATCH: usize = 2048;
/// All the text of one request to a tokenize route, which no context bounds. Other long texts wait while it is cut.
pub const TOKENIZE_BYTES: usize = 4 << 20;
/// `snapshot_id` and `cache_salt`.
pub const LABEL_BYTES: usize = 1024;
pub const KEY_BYTES: usize = 255;
pub const CHOICES: u32 = 128;
/// Items in one page of OpenAI's listings.
pub const ITEMS: usize = 100;
pub const PAGE_DEFAULT: usize = 1000;
pub const PAGE: usize = 10_000;
/// The default for a session's states and for recent requests.
pub const SHORT_PAGE_DEFAULT: usize = 100;
/// The text of each is read to list it.
pub const SESSION_STATES: usize = 1000;

pub const CONNECTIONS: usize = 4096;
pub const HEADER_BYTES: usize = 128 << 10;
/// For a request's headers to arrive, and so also between requests. Longer than the minute for
/// which load balancers keep a connection, so that they close first.
pub const HEADER_TIME: Duration = Duration::from_secs(75);
/// For a whole JSON body to arrive.
pub const BODY_TIME: Duration = Duration::from_secs(120);
/// For an import that sends nothing, or a client that takes nothing of its reply.
pub const STALL_TIME: Duration = Duration::from_secs(120);
/// For a refused client to stop sending, so that it gets the refusal and not a reset.
pub const LINGER_TIME: Duration = Duration::from_secs(2);
/// The kinds that a reply names in `omitted_content`.
pub const OMITTED_KINDS: usize = 128;
