//! How each family spells a call's arguments.

use super::*;

#[derive(Clone, Copy)]
pub enum Style {
    Json,
    Xml,
    Gemma,
    /// With what follows each tag.
    Glm(&'static str),
    DeepSeek,
    KimiK3,
    MiniMax,
    /// With its quote.
    Python(char),
}

impl Style {
    pub fn spell(self, arguments: &Value) -> String {
        let each =
            arguments.as_object().unwrap().iter().map(|(key, value)| self.argument(key, value));
        let each = Vec::from_iter(each);
        match self {
            Self::Json => format!("{{{}}}", each.join(", ")),
            Self::Gemma => format!("{{{}}}", each.join(",")),
            Self::Python(_) => each.join(", "),
            _ => each.concat(),
        }
    }

    fn argument(self, key: &str, value: &Value) -> String {
        let bare = value.as_str().map_or(value.to_string(), str::to_owned);
        let python = match value {
            Value::Null => "None",
            Value::Bool(true) => "True",
            _ => &bare,
        };
        let is_text = value.is_string();
        match self {
            Self::Json => format!("\"{key}\": {value}"),
            Self::Xml => format!("<parameter={key}>\n{python}\n</parameter>\n"),
            Self::Gemma => format!("{key}:{}", gemma(value)),
            Self::Glm(gap) => {
                format!("<arg_key>{key}</arg_key>{gap}<arg_value>{bare}</arg_value>{gap}")
            }
            Self::DeepSeek => {
                format!(
                    "<｜DSML｜parameter name=\"{key}\" string=\"{is_text}\">{bare}</｜DSML｜parameter>\n"
                )
            }
            Self::KimiK3 => {
                let kind = if is_text { "string" } else { "number" };
                format!(
                    "<|open|>argument key=\"{key}\" type=\"{kind}\"<|sep|>{bare}<|close|>argument<|sep|>"
                )
            }
            Self::MiniMax => format!("<parameter name=\"{key}\">{bare}</parameter>\n"),
            Self::Python(quote) if is_text => {
                let json = value.to_string();
                let inner = &json[1..json.len() - 1];
                let inner = if quote == '"' { inner } else { &inner.replace("\\\"", "\"") };
                format!("{key}={quote}{inner}{quote}")
            }
            Self::Python(_) => format!("{key}={python}"),
        }
    }
}

fn gemma(value: &Value) -> String {
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(gemma)).join(",")),
        Value::Object(_) => Style::Gemma.spell(value),
        other => other.to_string(),
    }
}
