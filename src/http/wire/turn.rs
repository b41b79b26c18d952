//! The fields that tie a request to a conversation and to stored state.

use serde::Deserialize;
use utoipa::ToSchema;

use super::check::{at_most, ensure, name};
use super::parts::respace_arguments;
use crate::domain::{Choice, ConversationId, RequestId, Selector, SessionId, StateId};
use crate::http::auth::Caller;
use crate::http::body::request;
use crate::http::error::{ApiError, ApiResult};
use crate::http::limits;
use crate::service::{Caching, GenerateRequest, History, Input, Output, ReusePolicy, TurnOptions};

#[derive(Deserialize, ToSchema)]
pub struct ConversationFields {
    /// 1 to 255 bytes without control characters. Also `conversationId`.
    conversation_id: Option<String>,
    /// A request's id: minted if absent, and the reply's `id`. A snapshot route without a
    /// `conversation_id` takes it as the conversation.
    rid: Option<String>,
}

impl ConversationFields {
    pub fn names(self) -> ApiResult<(Option<ConversationId>, Option<RequestId>)> {
        Ok((name("conversation_id", self.conversation_id)?, name("rid", self.rid)?))
    }

    pub fn optional(self) -> ApiResult<Option<ConversationId>> {
        let (conversation, rid) = self.names()?;
        Ok(conversation.or(rid.as_ref().map(ConversationId::from)))
    }

    pub fn required(self) -> ApiResult<ConversationId> {
        self.optional()?.ok_or_else(|| {
            ApiError::invalid("conversation_id", "this field, or `rid`, is required")
        })
    }
}

#[derive(Deserialize, ToSchema)]
pub struct SelectorFields {
    /// Turns count from 1. Also `turnNumber`.
    turn_number: Option<u32>,
    /// A line other than the head. It wins over `turn_number`. Also `branchName`.
    branch_name: Option<String>,
}

impl SelectorFields {
    pub fn selector(self) -> ApiResult<Option<Selector>> {
        Ok(name("branch_name", self.branch_name)?
            .map(Selector::Branch)
            .or(self.turn_number.map(Selector::Turn)))
    }
}

#[derive(Deserialize, ToSchema)]
pub struct StateFields {
    /// Selects a turn of the conversation by the id that a reply or a record gave.
    state_id: Option<String>,
    /// True selects the conversation's head.
    head: Option<bool>,
}

impl StateFields {
    pub fn choice(self) -> ApiResult<Choice> {
        Ok(Choice {
            state: name("state_id", self.state_id)?,
            head: self.head == Some(true),
            ..Choice::default()
        })
    }
}

#[derive(Deserialize, ToSchema)]
struct SnapshotIdField {
    /// Selects a snapshot by its label, or by the id that its record has.
    snapshot_id: Option<String>,
}

request!(ChoiceFields { selector: SelectorFields, state: StateFields, id: SnapshotIdField });

impl ChoiceFields {
    pub fn choice(self) -> ApiResult<Choice> {
        let snapshot_id = self.id.snapshot_id.filter(|id| !id.is_empty());
        at_most(
            "snapshot_id",
            snapshot_id.as_ref().map_or(0, String::len),
            limits::LABEL_BYTES,
            "bytes",
        )?;
        Ok(Choice { selector: self.selector.selector()?, snapshot_id, ..self.state.choice()? })
    }
}

#[derive(Deserialize, ToSchema)]
pub struct GuardFields {
    /// Fail with 409 unless the state acted on is this `state_id`.
    if_state: Option<String>,
}

impl GuardFields {
    pub fn state(self) -> ApiResult<Option<StateId>> {
        name("if_state", self.if_state)
    }
}

#[derive(Deserialize, ToSchema)]
struct ReuseFields {
    /// `full`: the request carries the whole history. `append`: only what follows the head, or the branch.
    history: Option<HistoryMode>,
    /// States are reused only among requests with the same salt.
    cache_salt: Option<String>,
    /// `off`: compute everything. `require`: 409 rather than start cold.
    reuse: Option<ReuseMode>,
    /// False: keep nothing of this request, except a session's state as `--unstored-state` says.
    store: Option<bool>,
    /// Labels the request's state with a session, unless a header does. It does not limit reuse.
    prompt_cache_key: Option<String>,
    /// On an append, recompute an incompatible or damaged state.
    rebuild: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum HistoryMode {
    Full,
    Append,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ReuseMode {
    Auto,
    Off,
    Require,
}

request!(TurnFields {
    conversation: ConversationFields,
    choice: ChoiceFields,
    guard: GuardFields,
    reuse: ReuseFields
});

impl TurnFields {
    pub fn request(
        self,
        caller: Caller,
        mut input: Input,
        output: Output,
    ) -> ApiResult<GenerateRequest> {
        let ReuseFields { history, cache_salt, reuse, store, prompt_cache_key, rebuild } =
            self.reuse;
        let (conversation, rid) = self.conversation.names()?;
        at_most(
            "cache_salt",
            cache_salt.as_ref().map_or(0, String::len),
            limits::LABEL_BYTES,
            "bytes",
        )?;
        let mut follows = self.choice.choice()?;
        let selector = follows.selector.take();
        ensure(
            conversation.is_some() || follows.is_empty(),
            "conversation_id",
            "a `snapshot_id`, a `state_id` or the `head` is chosen within one",
        )?;
        let turn = TurnOptions {
            conversation,
            selector,
            follows,
            history: history.map(|mode| match mode {
                HistoryMode::Full => History::Full,
                HistoryMode::Append => History::Append,
            }),
            if_state: self.guard.state()?,
            may_read_stored: caller.may_read_stored,
            rebuild,
            response: None,
        };
        let reuse = match reuse {
            None | Some(ReuseMode::Auto) => ReusePolicy::Auto,
            Some(ReuseMode::Off) => ReusePolicy::Off,
            Some(ReuseMode::Require) => ReusePolicy::Require,
        };
        if let (Input::Chat(chat), true) = (&mut input, caller.compacts_arguments) {
            respace_arguments(chat);
        }
        let session = caller
            .session
            .or(prompt_cache_key)
            .filter(|it| !it.is_empty())
            .as_deref()
            .map(SessionId::of);
        let caching =
            Caching { salt: cache_salt, session, reuse, store_nothing: store == Some(false) };
        Ok(GenerateRequest {
            tenant: caller.tenant,
            rid,
            input,
            output: Output { memory: caller.reply_memory, ..output },
            turn,
            caching,
            key: caller.key,
        })
    }
}
