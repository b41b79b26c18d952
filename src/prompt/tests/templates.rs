//! Templates written for these tests. Turns are `<role>...<end>`; only the markers inside a reply
//! are those of real models.

/// Knows no tools, and supplies a system prompt where the chat has none.
pub const PLAIN: &str = r"
{%- if messages[0].role != 'system' %}<system>Be kind.<end>{% endif %}
{%- for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}";

/// Takes only a user and an assistant, strictly in turn.
pub const STRICT: &str = r"
{%- for m in messages %}
{%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Speak in turn.') }}{% endif -%}
<{{ m.role }}>{{ m.content }}<end>
{%- endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}";

/// Puts the system prompt inside the first user turn, and always ends on a generation prompt.
pub const FOLDING: &str = r"
{%- for m in messages if m.role != 'system' %}<{{ m.role }}>
{%- if loop.first and messages[0].role == 'system' %}({{ messages[0].content }}) {% endif %}
{{- m.content }}<end>
{%- endfor %}<assistant>";

/// Mentions reasoning, but prints only content.
pub const INLINE_REASONING: &str = r"<rules>Use <think> if you like.<end>
{%- for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}";

/// Opens the reasoning block itself, and drops reasoning from all but the last message.
pub const OPENS_REASONING: &str = r"
{%- for m in messages %}<{{ m.role }}>
{%- if loop.last and m.reasoning_content %}{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}{% endif %}
{{- m.content }}<end>
{%- endfor %}
{%- if add_generation_prompt %}{{ '<assistant><think>\n' }}{% endif %}";

/// Describes tools and asks for this marker, but prints no calls.
pub const GRANITE: &str = r"
{%- if tools %}<tools>Call with <|tool_call|>: {{ tools | tojson }}<end>{% endif %}
{%- for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}";

/// A template that describes tools, keeps reasoning, and prints each `call` to `f` as given.
macro_rules! with_calls {
    ($call:literal) => {
        concat!(
            r"{%- if tools %}<tools>{{ tools | tojson }}<end>{% endif %}
            {%- for m in messages %}<{{ m.role }}>
            {%- if m.reasoning_content %}{{ '<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' }}{% endif %}
            {{- m.content }}
            {%- for call in m.tool_calls %}{% set f = call.function %}",
            $call,
            r"{%- endfor %}<end>{% endfor %}
            {%- if add_generation_prompt %}<assistant>{% endif %}"
        )
    };
}

pub const HERMES: &str = with_calls!(
    r"{{ '\n' if m.content or not loop.first }}{{ '<tool_call>\n' ~ f | tojson ~ '\n</tool_call>' }}"
);

pub const XML: &str = with_calls!(
    r"{{ '\n' if not loop.first else '\n\n' if m.content }}{{ '<tool_call>\n<function=' ~ f.name ~ '>\n' }}
    {%- for key, value in f.arguments | items %}
    {{- '<parameter=' ~ key ~ '>\n' }}
    {{- value | tojson if value is sequence and value is not string else value }}
    {{- '\n</parameter>\n' }}
    {%- endfor %}{{ '</function>\n</tool_call>' }}"
);

pub const LLAMA: &str = with_calls!(r"{{ {'name': f.name, 'parameters': f.arguments} | tojson }}");

pub const MISTRAL_LIST: &str = with_calls!(
    r"{% if call.id | length != 9 %}{{ raise_exception('Nine, please.') }}{% endif %}
    {{- '[TOOL_CALLS][' if loop.first else ', ' }}{{ dict(f, id=call.id) | tojson }}{{ ']' if loop.last }}"
);

pub const MISTRAL_NAMED: &str =
    with_calls!(r"[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}");

pub const FOREIGN: &str = with_calls!(r"<<run {{ f.name }} with {{ f.arguments | tojson }}>>");

/// Every template here whose calls can be parsed.
pub const WITH_TOOLS: [&str; 9] =
    [PLAIN, STRICT, OPENS_REASONING, GRANITE, HERMES, XML, LLAMA, MISTRAL_LIST, MISTRAL_NAMED];
