"""What snapserve needs to render prompts and read replies. It uses little of SGLang but its
tokenizer, so it serves in versions whose cache the plug-in does not know."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from transformers import PreTrainedTokenizerBase as Tokenizer

SAMPLE = "a b\né 猫"


def describe(scheduler: "Scheduler") -> dict[str, object]:
    tokenizer = scheduler.tokenizer
    config = scheduler.model_config
    if tokenizer is None or not config.is_generation:
        raise NotImplementedError("this model does not generate text")
    added = tokenizer.added_tokens_decoder
    ends = {tokenizer.eos_token_id, *(config.hf_eos_token_id or ())}
    ends.update(getattr(tokenizer, "additional_stop_token_ids", None) or ())
    spellings = spell_all(tokenizer, config.vocab_size)
    return {
        "spellings": [spelling.hex() for spelling in spellings],
        "added": list(added),
        "controls": [token for token, entry in added.items() if entry.special],
        "ends": sorted(ends - {None}),
        "bos": tokenizer.bos_token or "",
        "eos": tokenizer.eos_token or "",
        "adds_bos": tokenizer.encode("a")[0] == tokenizer.bos_token_id,
        "chat_template": chat_template(scheduler),
        "sampling": config.get_default_sampling_params(),
    }


def chat_template(scheduler: "Scheduler") -> str | None:
    if chosen := scheduler.server_args.chat_template:
        # Its other kinds of template are Python, which snapserve cannot render.
        return Path(chosen).read_text() if chosen.endswith(".jinja") else None
    processor = getattr(scheduler, "processor", None)
    template = getattr(processor, "chat_template", None)
    template = template or scheduler.tokenizer.chat_template
    source = template.get("default") if isinstance(template, dict) else template
    return source if isinstance(source, str) else None


def spell_all(tokenizer: "Tokenizer", size: int) -> list[bytes]:
    """Each token's bytes. A model's table may be longer than its tokenizer's."""
    spell = find_spelling(tokenizer)
    added = tokenizer.added_tokens_decoder
    spellings = [b""] * size
    for name, token in tokenizer.get_vocab().items():
        if token < size:
            spellings[token] = name.encode() if token in added else spell(name)
    return spellings


def find_spelling(tokenizer: "Tokenizer") -> Callable[[str], bytes]:
    names = tokenizer.convert_ids_to_tokens(tokenizer.encode(SAMPLE, add_special_tokens=False))
    for spell in (byte_level, sentence_piece):
        if b"".join(map(spell, names)).lstrip() == SAMPLE.encode():
            return spell
    raise NotImplementedError("it does not know how this tokenizer spells its tokens")


# A byte-level tokenizer names a printable byte by itself, and numbers the others from U+0100.
PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
UNPRINTABLE = [byte for byte in range(256) if byte not in PRINTABLE]
BYTES = {chr(byte): bytes([byte]) for byte in PRINTABLE}
BYTES |= {chr(0x100 + index): bytes([byte]) for index, byte in enumerate(UNPRINTABLE)}


def byte_level(name: str) -> bytes:
    return b"".join(BYTES.get(character) or character.encode() for character in name)


def sentence_piece(name: str) -> bytes:
    byte = re.fullmatch(r"<0x([0-9A-F]{2})>", name)
    return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()
