//! A model's chat template, and what was learned about it. The same chat always renders the same.

use super::constraint::ToolChoice;
use super::dialect::{END_THINK, THINK, opened_reasoning, short_id};
use super::fold::fold;
use super::jinja::Jinja;
use super::probe::{ANSWER, QUESTION, Reasoning, Tools};
use super::reply::{CallIds, CallReader, ReasoningReader, ReplyParser};
use super::tools::Tool;
use crate::domain::{Chat, ErrorKind, Message, Result, Role};

/// A template carries no name, so it goes by its turn markers.
const FAMILIES: [(&str, &str); 7] = [
    ("<|im_start|>", "chatml"),
    ("<|start_header_id|>", "llama3"),
    ("<|start_of_role|>", "granite"),
    ("<start_of_turn>", "gemma"),
    ("<｜Assistant｜>", "deepseek"),
    ("<<SYS>>", "llama2"),
    ("[INST]", "mistral"),
];

pub struct Template {
    name: &'static str,
    jinja: Jinja,
    pub(super) tools: Tools,
    pub(super) reasoning: Option<Reasoning>,
}

impl Template {
    pub fn new(source: &str, bos: &str, eos: &str) -> Result<Self> {
        if source.trim().is_empty() {
            return Err(ErrorKind::Unsupported.because(
                "this model has no chat template; send a ready prompt to /v1/completions instead",
            ));
        }
        let jinja = Jinja::compile(source, bos, eos)?;
        let family = FAMILIES.iter().find(|(marker, _)| source.contains(marker));
        Ok(Self {
            name: family.map_or("custom", |(_, name)| name),
            tools: Tools::of(&jinja),
            reasoning: Reasoning::of(&jinja, source),
            jinja,
        })
    }

    pub fn name(&self) -> &str {
        self.name
    }

    pub fn render(&self, chat: &Chat, add_generation_prompt: bool) -> Result<String> {
        if chat.messages.is_empty() {
            return Err(ErrorKind::InvalidRequest.because("`messages` is empty; send at least one"));
        }
        Tool::read_all(&chat.tools)?;
        let chat = fold(chat.clone(), &self.tools, self.reasoning.as_ref())?;
        self.jinja.render(&chat, add_generation_prompt)
    }

    /// The prompt that the model's next words follow: a new reply's, or the chat's open reply.
    pub fn render_prompt(&self, chat: &Chat, continues: bool) -> Result<String> {
        let Some(reply) = chat.open_reply().filter(|_| continues) else {
            return self.render(chat, true);
        };
        let earlier = chat.messages[..chat.messages.len() - 1].to_vec();
        if earlier.is_empty() {
            return Err(ErrorKind::InvalidRequest
                .because("the reply to continue is the only message; send a message before it"));
        }
        let mut text = self.render(&with_messages(chat, earlier), true)?;
        let opened = opened_reasoning(&text).is_some();
        if let Some(Reasoning { padding, .. }) = &self.reasoning
            && (opened || reply.reasoning.is_some())
        {
            if !opened {
                text += &format!("{THINK}{}", padding.after_open);
            }
            text += reply.reasoning.as_deref().unwrap_or_default();
            if !reply.content.is_empty() {
                text += &format!("{}{END_THINK}{}", padding.before_close, padding.after_close);
            }
        }
        Ok(text + &reply.content)
    }

    /// What follows a reply's text when the messages before it are unknown: the tokens that close
    /// it, the chat's messages less their system prompt, and the generation prompt.
    pub fn render_continuation(&self, chat: &Chat, continues: bool) -> Result<String> {
        let opening = [Message::new(Role::User, QUESTION), Message::new(Role::Assistant, ANSWER)];
        let new = chat.messages.iter().skip_while(|message| message.role == Role::System);
        let messages = opening.into_iter().chain(new.cloned()).collect();
        let rendered = self.render_prompt(&with_messages(chat, messages), continues)?;
        let (_, continuation) = rendered.split_once(ANSWER).ok_or_else(|| {
            ErrorKind::InvalidRequest.because(
                "the model's chat template leaves earlier replies out, so messages cannot follow \
                 one; send the whole chat, or continue with `text`",
            )
        })?;
        Ok(continuation.to_owned())
    }

    /// A parser for the reply to `rendered`, which is `chat` with its generation prompt.
    pub fn reply_parser(
        &self,
        chat: &Chat,
        rendered: &str,
        choice: &ToolChoice,
        call_id_seed: [u8; 16],
    ) -> ReplyParser {
        let reasoning = self
            .reasoning
            .as_ref()
            .map(|reasoning| ReasoningReader::new(&reasoning.padding, rendered));
        // Malformed tools never get here: rendering refused them.
        let tools = Tool::read_all(&chat.tools).unwrap_or_default();
        let dialect =
            self.tools.dialect().filter(|_| *choice != ToolChoice::None && !tools.is_empty());
        let ids = if dialect.is_some_and(|dialect| dialect.syntax.has_short_ids()) {
            let forced = matches!(choice, ToolChoice::Required | ToolChoice::Named(_));
            CallIds::short(call_id_seed, chat, forced.then(|| forced_call_id(rendered)))
        } else {
            CallIds::long(call_id_seed)
        };
        ReplyParser::new(reasoning, dialect.map(|dialect| CallReader::new(dialect, tools)), ids)
    }
}

/// The id that a constraint spells out for templates that print ids, and that the parser then reports.
pub(super) fn forced_call_id(rendered: &str) -> String {
    short_id(rendered.as_bytes())
}

pub(super) fn with_messages(chat: &Chat, messages: Vec<Message>) -> Chat {
    Chat {
        messages,
        tools: chat.tools.clone(),
        template_arguments: chat.template_arguments.clone(),
    }
}
