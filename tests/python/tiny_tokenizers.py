"""Small tokenizers and chat templates for the random-weight models."""

import json

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import PreTrainedTokenizerFast

CORPUS = """
The keeper of the lighthouse wrote one line in the log every evening: the weather, the ships that
passed, and what there was left to eat. When the storm came she remembered the first winter, and
how the lamp had turned all night while the sea went over the rocks. Hello, please tell me a story
about a small town. What is the secret code? It is 4711, and you should not forget it. You are a
helpful assistant; answer the user's question in a few words. The system saves each conversation,
and restores it after a restart, so that the next turn computes only what is new. Thank you!
Call a function with {"name": "weather", "arguments": {"city": "Paris", "unit": "celsius"}}.
One two three four five six seven eight nine ten, red green blue, 12345 67890, café, 你好世界.
"""
MERGES = 400

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|stop|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

CHATML = """\
{%- for message in messages -%}
  {{- '<|im_start|>' ~ message.role ~ '\\n' ~ message.content ~ '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}{%- endif -%}
"""

# Like Qwen 3's: tools in the system prompt, and no reasoning before the user's latest message.
AGENT = """\
{%- set latest = namespace(question=-1) -%}
{%- for message in messages -%}
  {%- if message.role == 'user' -%}{%- set latest.question = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{%- set has_system = messages[0].role == 'system' -%}
{%- if has_system or tools -%}
  {{- '<|im_start|>system\\n' ~ (messages[0].content if has_system else '') -}}
  {%- if tools -%}
    {{- '\\nTools:\\n' -}}
    {%- for tool in tools -%}{{- tool | tojson -}}{{- '\\n' -}}{%- endfor -%}
    {{- 'Call one so:\\n<tool_call>\\n{"name": NAME, "arguments": OBJECT}\\n</tool_call>' -}}
  {%- endif -%}
  {{- '<|im_end|>\\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- if not (loop.first and has_system) -%}
    {{- '<|im_start|>' ~ message.role ~ '\\n' -}}
    {%- if message.reasoning_content and loop.index0 > latest.question -%}
      {{- '<think>\\n' ~ message.reasoning_content ~ '\\n</think>\\n\\n' -}}
    {%- endif -%}
    {{- message.content or '' -}}
    {%- for call in message.tool_calls or [] -%}
      {%- if message.content or not loop.first -%}{{- '\\n' -}}{%- endif -%}
      {{- '<tool_call>\\n{"name": "' ~ call.function.name ~ '", "arguments": ' -}}
      {%- set arguments = call.function.arguments -%}
      {{- arguments if arguments is string else arguments | tojson -}}
      {{- '}\\n</tool_call>' -}}
    {%- endfor -%}
    {{- '<|im_end|>\\n' -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}{%- endif -%}
"""


def byte_level(style: str = "qwen2", template: str = CHATML) -> PreTrainedTokenizerFast:
    """All 256 bytes and a few hundred merges, so sampled text often tokenises differently."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama3"))
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style == "gpt2")
    if style != "gpt2":
        pattern = WORDS.replace("DIGITS", r"\p{N}" if style == "qwen2" else r"\p{N}{1,3}")
        split = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), split])
    tokenizer.pre_tokenizer = split
    tokenizer.decoder = decoders.ByteLevel()
    train(tokenizer, pre_tokenizers.ByteLevel.alphabet())
    return finish(tokenizer, template, bos=style == "llama3")


def sentence_piece(space_prefix: bool) -> PreTrainedTokenizerFast:
    """Llama 2's kind with `space_prefix`, and Mistral's without."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    train(tokenizer, [])
    trained = json.loads(tokenizer.to_str())["model"]
    vocabulary = trained["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    merges = [tuple(merge) for merge in trained["merges"]]

    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    if space_prefix:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_special_tokens(SPECIAL)
    return finish(tokenizer, CHATML, bos=True)


def train(tokenizer: Tokenizer, alphabet: list[str]) -> None:
    trainer = trainers.BpeTrainer(
        vocab_size=len(SPECIAL) + len(alphabet) + MERGES,
        special_tokens=SPECIAL,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS.splitlines(), trainer)


def finish(tokenizer: Tokenizer, template: str, bos: bool) -> PreTrainedTokenizerFast:
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{SPECIAL[0]} $A", special_tokens=[(SPECIAL[0], 0)]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=SPECIAL[0],
        eos_token="<|im_end|>",
        chat_template="{{- bos_token -}}" + template if bos else template,
    )
