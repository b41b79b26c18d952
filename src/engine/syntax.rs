//! Learns how a format spells calls from the engine's parser for one probe tool, so that a grammar
//! allows only what that parser reads. Pure.

use serde_json::{Value, json};

use super::rules::{ARGUMENT, ARGUMENTS, OTHER_VALUE, Rules, STRING_VALUE};
use crate::domain::{Arguments, CallSyntax, Form, Part, Strings, Tag, Tags};

const TEXT_KEY: &str = "snapserve_probe_text";
const DATA_KEY: &str = "snapserve_probe_data";
/// Deeper rules are taken to be recursive, which no markup around a call is.
const MAX_DEPTH: usize = 64;
/// For ids and attributes, which the parser would let run on for ever.
const LONGEST_WORD: u64 = 40;

pub fn probe_tool() -> Value {
    let properties = json!({TEXT_KEY: {"type": "string"}, DATA_KEY: {"type": "integer"}});
    let parameters = json!({"type": "object", "properties": properties});
    let function =
        json!({"name": CallSyntax::NAME, "description": "A probe.", "parameters": parameters});
    json!({"type": "function", "function": function})
}

/// `openers` are the words that the engine says a call begins with, if it has any.
pub fn call_syntax(rules: &Rules, mut openers: Vec<String>) -> Option<CallSyntax> {
    let has_all_calls = |rule: &&Value| rule["trigger"] == true || rule["name"] == "tool-calls";
    let all_calls = rules.below(rules.root()).find(has_all_calls)?;
    let mut walk = Walk { rules, has_call: false, lists_first_argument: false, arguments: None };
    let calls = walk.form(all_calls, 0)?;
    let mut starts = Vec::new();
    let unfinished = fixed_starts(&calls, vec![String::new()], &mut starts);
    starts.extend(unfinished);
    if openers.is_empty() {
        openers = starts;
    } else {
        // A tag that may enclose the calls comes before the engine's word.
        let tags = starts.iter().filter_map(|start| start.split_inclusive('>').next());
        let is_new =
            |tag: &&str| tag.ends_with('>') && !openers.iter().any(|word| word.starts_with(tag));
        openers.extend(Vec::from_iter(tags.filter(is_new).map(str::to_owned)));
    }
    let is_usable = walk.has_call && !openers.iter().any(String::is_empty);
    Some(CallSyntax { calls, arguments: walk.arguments.filter(|_| is_usable)?, openers })
}

/// Extends each of `starts` with the text of `form`. One that meets anything else is `finished`.
fn fixed_starts(form: &[Part], mut starts: Vec<String>, finished: &mut Vec<String>) -> Vec<String> {
    for part in form {
        match part {
            Part::Text(text) => {
                let fixed = text.split(CallSyntax::NAME).next().unwrap_or_default();
                starts.iter_mut().for_each(|start| *start += fixed);
                if fixed.len() < text.len() {
                    finished.append(&mut starts);
                }
            }
            Part::Call(inner) => starts = fixed_starts(inner, starts, finished),
            Part::OneOf(forms) => {
                starts = forms
                    .iter()
                    .flat_map(|form| fixed_starts(form, starts.clone(), finished))
                    .collect()
            }
            _ => finished.append(&mut starts),
        }
    }
    starts
}

struct Walk<'a> {
    rules: &'a Rules,
    has_call: bool,
    /// The first argument stands apart from the repeated rest, so their markup is a separator.
    lists_first_argument: bool,
    arguments: Option<Arguments>,
}

impl Walk<'_> {
    fn form(&mut self, rule: &Value, depth: usize) -> Option<Form> {
        if depth > MAX_DEPTH {
            return None;
        }
        let tag = rule["tag"].as_str().unwrap_or_default();
        Some(match rule["type"].as_str()? {
            "literal" => {
                let text = rule["literal"].as_str()?;
                vec![Part::Text(
                    text.replace(TEXT_KEY, CallSyntax::KEY).replace(DATA_KEY, CallSyntax::KEY),
                )]
            }
            "space" => vec![Part::Space],
            "epsilon" | "start" | "end" | "and" | "not" => Vec::new(),
            "chars" => word(&class(rule)?, rule["min_count"].as_u64()?, rule["max_count"].as_u64()),
            "string" => word("[a-zA-Z0-9_-]", 1, None),
            "until" => {
                let firsts = rule["delimiters"]
                    .as_array()?
                    .iter()
                    .filter_map(|it| it.as_str()?.chars().next());
                word(
                    &format!("[^\\n{}]", String::from_iter(firsts.map(|c| code(c.into())))),
                    0,
                    None,
                )
            }
            "choice" => {
                let forms = self
                    .rules
                    .children(rule)
                    .into_iter()
                    .map(|choice| self.form(choice, depth + 1));
                let mut forms = forms.collect::<Option<Vec<_>>>()?;
                forms.dedup();
                if forms.len() == 1 { forms.remove(0) } else { vec![Part::OneOf(forms)] }
            }
            "repetition" => self.repetition(rule, depth)?,
            "rule" if self.is_call(rule) => {
                self.has_call = true;
                vec![Part::Call(self.sequence(rule, depth)?)]
            }
            "tag" if tag == ARGUMENTS && !self.rules.has_tag(rule, ARGUMENT) => {
                let is_gemma = self.rules.below(rule).any(|inner| inner["name"] == "gemma4-dict");
                self.arguments = Some(if is_gemma { Arguments::Gemma } else { Arguments::Json });
                vec![Part::Arguments]
            }
            "tag" if tag == ARGUMENT => {
                self.lists_first_argument = true;
                Vec::new()
            }
            "tag" if tag == STRING_VALUE || tag == OTHER_VALUE => vec![Part::Arguments],
            "sequence" | "rule" | "ref" | "tag" | "atomic" | "schema" | "gbnf" | "ac" => {
                self.sequence(rule, depth)?
            }
            _ => return None,
        })
    }

    fn sequence(&mut self, rule: &Value, depth: usize) -> Option<Form> {
        let mut form = Form::new();
        for child in self.rules.children(rule) {
            for part in self.form(child, depth + 1)? {
                match (form.last_mut(), part) {
                    (Some(Part::Text(before)), Part::Text(text)) => *before += &text,
                    (Some(Part::Space), Part::Space) => {}
                    (_, part) => form.push(part),
                }
            }
        }
        Some(form)
    }

    fn repetition(&mut self, rule: &Value, depth: usize) -> Option<Form> {
        let repeats = rule["max_count"] != 1;
        if self.names_tool(rule) {
            // The first call is needed even where the parser would do without it.
            let is_first = !self.has_call;
            let form = self.sequence(rule, depth)?;
            let further = (repeats || !is_first).then(|| Part::Further(form.clone()));
            return Some(form.into_iter().filter(|_| is_first).chain(further).collect());
        }
        if self.rules.has_tag(rule, ARGUMENT) {
            return if repeats {
                self.tagged_arguments(rule, depth)
            } else {
                self.sequence(rule, depth)
            };
        }
        let form = self.sequence(rule, depth)?;
        Some(if rule["min_count"] == 0 { vec![Part::optional(form)] } else { form })
    }

    fn tagged_arguments(&mut self, repetition: &Value, depth: usize) -> Option<Form> {
        let is_separator = self.lists_first_argument;
        let between = self.sequence(repetition, depth)?;
        self.lists_first_argument = false;
        let text = self.tag(repetition, TEXT_KEY)?;
        let data = self.tag(repetition, DATA_KEY)?;
        let strings = match (self.rules.has_tag(repetition, STRING_VALUE), text.open == data.open) {
            (false, _) => Strings::Quoted,
            (true, false) => Strings::Declared,
            (true, true) => Strings::Bare,
        };
        let lead = if is_separator { Vec::new() } else { between.clone() };
        self.arguments = Some(Arguments::Tagged(
            Tags { text, data, between, strings, takes_json: false }.into(),
        ));
        Some([lead, vec![Part::Arguments]].concat())
    }

    fn tag(&mut self, arguments: &Value, key: &str) -> Option<Tag> {
        let rules = self.rules;
        let argument = rules
            .below(arguments)
            .find(|rule| rule["tag"] == ARGUMENT && self.spells(rule, key))?;
        let mut open = self.sequence(argument, 0)?;
        let value = open.iter().position(|part| *part == Part::Arguments)?;
        let after = open.split_off(value).into_iter();
        let close =
            after.filter_map(|part| if let Part::Text(text) = part { Some(text) } else { None });
        Some(Tag { open, close: close.collect() })
    }

    fn spells(&self, rule: &Value, word: &str) -> bool {
        self.rules
            .below(rule)
            .any(|inner| inner["literal"].as_str().is_some_and(|text| text.contains(word)))
    }

    fn names_tool(&self, rule: &Value) -> bool {
        self.spells(rule, CallSyntax::NAME)
    }

    /// Whether it is the innermost named rule that has the tool's name.
    fn is_call(&self, rule: &Value) -> bool {
        let mut inner = self.rules.below(rule).skip(1);
        self.names_tool(rule)
            && !inner.any(|inner| inner["type"] == "rule" && self.names_tool(inner))
    }
}

fn word(class: &str, least: u64, most: Option<u64>) -> Form {
    let some = vec![Part::Pattern(format!(
        "{class}{{{},{}}}",
        least.max(1),
        most.unwrap_or(LONGEST_WORD)
    ))];
    if least == 0 { vec![Part::optional(some)] } else { some }
}

fn class(rule: &Value) -> Option<String> {
    let range = |range: &Value| {
        Some(format!("{}-{}", code(range["start"].as_u64()?), code(range["end"].as_u64()?)))
    };
    let ranges = rule["ranges"].as_array()?.iter().map(range).collect::<Option<String>>()?;
    Some(format!("[{}{ranges}]", if rule["negated"] == true { "^" } else { "" }))
}

fn code(character: u64) -> String {
    format!("\\x{{{character:X}}}")
}
