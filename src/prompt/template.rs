//! A model's chat template, and what was learned about it. The same chat always renders the same.

use super::dialect::REPLY_MARKERS;
use super::escape::Escaper;
use super::fold::{flatten, fold};
use super::jinja::{DATE, Jinja, check_arguments};
use super::marks::write_marks;
use super::probe::{self, ANSWER, CallSample, QUESTION, Reasoning, Tools};
use super::repair::Repair;
use super::tools::Tool;
use super::trials::{needed_repairs, passes};
use crate::domain::{Chat, ChatTraits, ErrorKind, Message, Result, Role};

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
    /// Empty unless the model wants its start token before every prompt.
    start: String,
    prints_date: bool,
    repairs: Vec<Repair>,
    /// The most messages that the template prints, if it is for another task than chat.
    most_messages: Option<usize>,
    pub escaper: Escaper,
    pub(super) tools: Tools,
    pub(super) reasoning: Option<Reasoning>,
    /// The markup before a reply's content, and what a call shows, in a format that the engine parses.
    pub(super) answer_lead: String,
    pub(super) call: CallSample,
}

impl Template {
    pub fn new(source: &str, traits: &ChatTraits) -> Result<Self> {
        let mut template = Self::without_repairs(source, traits)?;
        let render = |chat: &Chat, repairs: &[Repair]| {
            template.render_with(chat.clone(), repairs, true).ok()
        };
        let repairs = needed_repairs(render);
        let most_messages =
            ["u", "uau"].iter().position(|chat| !passes(chat, |it| render(it, &repairs)));
        (template.repairs, template.most_messages) = (repairs, most_messages);
        Ok(template)
    }

    fn without_repairs(source: &str, traits: &ChatTraits) -> Result<Self> {
        if source.trim().is_empty() {
            return Err(ErrorKind::Unsupported.because(
                "this model has no chat template; send a ready prompt to /v1/completions instead",
            ));
        }
        let mut jinja = Jinja::compile(source, &traits.bos, &traits.eos)?;
        if probe::generation_prompt(&jinja).is_none() {
            jinja.wants_parts = true;
            jinja.wants_parts = probe::generation_prompt(&jinja).is_some();
        }
        probe::learn_placeholder(&mut jinja);
        let tools = Tools::of(&jinja, traits.format.as_ref());
        let mut reasoning = Reasoning::of(&mut jinja, source, traits.format.as_ref());
        let (answer_lead, call) = match &tools {
            Tools::Foreign(it) => {
                (probe::answer_lead(&jinja, it).unwrap_or_default(), CallSample::of(&jinja))
            }
            _ => Default::default(),
        };
        if let Some(Reasoning { padding, .. }) = &mut reasoning {
            // Whitespace that ends the generation prompt is not the model's to write.
            let prompt = probe::generation_prompt(&jinja).unwrap_or_default();
            if prompt.ends_with(&padding.before_open) {
                padding.before_open.clear();
            }
            let before_lead = padding.after_close.strip_suffix(&answer_lead);
            padding.after_close = before_lead.unwrap_or(&padding.after_close).to_owned();
        }
        let family = FAMILIES.iter().find(|(marker, _)| source.contains(marker));
        Ok(Self {
            name: family.map_or("custom", |(_, name)| name),
            start: if traits.adds_bos { traits.bos.clone() } else { String::new() },
            prints_date: source.contains("strftime_now") || source.contains("date_string"),
            repairs: Vec::new(),
            most_messages: None,
            escaper: Escaper::default(),
            jinja,
            tools,
            reasoning,
            answer_lead,
            call,
        })
    }

    pub fn name(&self) -> &str {
        self.name
    }

    /// Gives a chat today's date, or that of the stored chat that it follows, so that its prompt
    /// goes on starting alike.
    pub fn set_date(&self, chat: &mut Chat, follows: Option<&Chat>) {
        let date = match follows {
            _ if !self.prints_date => None,
            Some(stored) => stored.template_arguments.get(DATE).cloned(),
            None => Some(jiff::ZonedDateTime::now().date().to_string().into()),
        };
        date.map(|date| chat.template_arguments.entry(DATE).or_insert(date));
    }

    /// Its pictures are marks, and the tokens between those go through `escaper.unescape`.
    pub fn render(&self, chat: &Chat, add_generation_prompt: bool) -> Result<String> {
        if chat.messages.is_empty() {
            return Err(ErrorKind::InvalidRequest.because("`messages` is empty; send at least one"));
        }
        Tool::read_all(&chat.tools)?;
        check_arguments(chat)?;
        let attempt = |is_flat: bool| {
            let mut chat = chat.clone();
            write_marks(&mut chat);
            self.escaper.escape_chat(&mut chat, !is_flat);
            if is_flat {
                flatten(&mut chat);
            }
            self.render_with(chat, &self.repairs, add_generation_prompt)
        };
        attempt(false).or_else(|refusal| match refusal.kind {
            ErrorKind::InvalidRequest => attempt(true).or(Err(refusal)),
            _ => Err(refusal),
        })
    }

    fn render_with(
        &self,
        mut chat: Chat,
        repairs: &[Repair],
        add_generation_prompt: bool,
    ) -> Result<String> {
        repairs.iter().for_each(|repair| repair.apply(&mut chat));
        let chat = fold(chat, &self.tools, self.reasoning.as_ref())?;
        let text = self.jinja.render(&chat, add_generation_prompt)?;
        Ok(if text.trim_start().starts_with(&self.start) {
            text
        } else {
            format!("{}{text}", self.start)
        })
    }

    /// Refuses a chat of which the template would leave messages out, whatever is repaired.
    pub fn check(&self, chat: &Chat) -> Result<()> {
        let prints = match self.most_messages {
            Some(0) => "does not print a user's message",
            Some(most)
                if chat.messages.iter().filter(|it| it.role != Role::System).count() > most =>
            {
                "prints only one message"
            }
            _ => return Ok(()),
        };
        // Its own words say more, if it has any.
        self.render(chat, true)?;
        Err(ErrorKind::InvalidRequest.because(format!(
            "the model's chat template {prints}, so it cannot take this chat; send a ready prompt \
             to /v1/completions, or launch with --chat-template"
        )))
    }

    /// The prompt that the model's next words follow: a new reply's, or the chat's open reply.
    pub fn render_prompt(&self, chat: &Chat, continues: bool) -> Result<String> {
        self.check(chat)?;
        let Some(reply) = chat.open_reply().filter(|_| continues) else {
            return self.render(chat, true);
        };
        let earlier = chat.messages[..chat.messages.len() - 1].to_vec();
        if earlier.is_empty() {
            return Err(ErrorKind::InvalidRequest
                .because("the reply to continue is the only message; send a message before it"));
        }
        let mut text = self.render(&chat.with_messages(earlier), true)?;
        let mut begun = Chat { messages: vec![reply.clone()], ..Chat::default() };
        self.escaper.escape_chat(&mut begun, true);
        let Message { content, reasoning, .. } = &begun.messages[0];
        if let Some(Reasoning { padding, .. }) = &self.reasoning {
            let is_open = text.trim_end().ends_with(&padding.open);
            if !is_open && reasoning.is_some() {
                text.extend([&*padding.before_open, &padding.open, &padding.after_open]);
            }
            text += reasoning.as_deref().unwrap_or_default();
            if !content.is_empty() && (is_open || reasoning.is_some()) {
                text.extend([&*padding.before_close, &padding.close, &padding.after_close]);
            }
        }
        Ok(if content.is_empty() { text } else { text + &self.answer_lead + content })
    }

    /// What follows a reply's text when the messages before it are unknown: the tokens that close
    /// it, the chat's messages less their system prompt, and the generation prompt.
    pub fn render_continuation(&self, chat: &Chat, continues: bool) -> Result<String> {
        let opening = [Message::new(Role::User, QUESTION), Message::new(Role::Assistant, ANSWER)];
        let new = chat.messages.iter().skip_while(|message| message.role == Role::System);
        let messages = opening.into_iter().chain(new.cloned());
        let rendered = self.render_prompt(&chat.with_messages(messages), continues)?;
        let (_, continuation) = rendered.split_once(ANSWER).ok_or_else(|| {
            ErrorKind::InvalidRequest.because(
                "the model's chat template leaves earlier replies out, so messages cannot follow \
                 one; send the whole chat, or continue with `text`",
            )
        })?;
        Ok(continuation.to_owned())
    }
}

/// The special tokens that replies must show, because a parser reads them.
#[derive(Default)]
pub struct Markers {
    listed: Vec<String>,
    /// The engine's list leaves out tokens that it expects to be visible already.
    in_calls: String,
}

impl Markers {
    pub fn of(source: &str, traits: &ChatTraits) -> Self {
        let Ok(template) = Template::without_repairs(source, traits) else {
            return Self::default();
        };
        let listed = match (template.tools, template.reasoning) {
            (Tools::Foreign(format), _) => format.markers,
            (_, Some(Reasoning { padding, .. })) => vec![padding.open, padding.close],
            _ => Vec::new(),
        };
        Self { listed, in_calls: template.call.before_value }
    }

    pub fn has(&self, spelling: &[u8], is_control: bool) -> bool {
        let Ok(spelling) = str::from_utf8(spelling) else { return false };
        if REPLY_MARKERS.contains(&spelling) || spelling.trim().is_empty() {
            return is_control && !spelling.is_empty();
        }
        self.listed.iter().chain([&self.in_calls]).any(|text| text.contains(spelling))
    }
}
