//! Chat templates, and the formats in which models reason and call tools.

mod answers;
mod apis;
mod arguments;
mod calls;
mod continuing;
mod formats;
mod schemas;
mod sweep;
mod text;

use std::path::{Path, PathBuf};

use crate::support::*;

const CHAT: &str = "/v1/chat/completions";

fn assistant(content: &str) -> Value {
    json!({"role": "assistant", "content": content})
}

/// Has no tools of its own, and no reasoning.
const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// A launch of the scripted model that `tests/python/parrot.py` writes from these settings.
pub fn parrot(settings: Value) -> Launch {
    let launch = Launch::model_path("");
    let path = launch.path("parrot.gguf");
    let usual = json!({"path": path, "template": CHATML, "lead": "assistant\n"});
    run_python("parrot.py", &with(usual, settings));
    launch.set("--model-path", path)
}

fn tools() -> Value {
    let properties = json!({
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "description": "How long."},
    });
    let parameters = json!({"type": "object", "properties": properties, "required": ["city"]});
    let function =
        json!({"name": "weather", "description": "Forecasts.", "parameters": parameters});
    json!([{"type": "function", "function": function}])
}

fn real_templates() -> PathBuf {
    let folder = dev_cache().join("templates");
    assert!(folder.exists(), "{folder:?} is missing; scripts/test fetches it");
    folder
}

fn real_template(name: &str) -> String {
    std::fs::read_to_string(real_templates().join(format!("llama.cpp/{name}.jinja"))).unwrap()
}

/// The text of what `/tokenize_chat` gave, with its control tokens.
fn prompt_text(server: &Server, tokenized: &Value) -> String {
    let request = json!({"tokens": tokenized["token_ids"], "skip_special_tokens": false});
    server.post("/detokenize", request).ok()["text"].as_str().unwrap().into()
}
