"""Models that cost little and say the same each time, so that an agent's run can be repeated."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from ..lab import DEV_CACHE, ROOT, Lab
from ..models import TINY, write_hybrid, write_small
from ..process import Json

FOLDER = DEV_CACHE / "bench/models/agents"
TEMPLATE = Path(__file__).with_name("template.jinja")
MEASURED = {kind: FOLDER / f"{kind}.gguf" for kind in ("attention", "hybrid")}
ANSWER = "Done."

SMOLLM2_VOCABULARY = 49_152
# The line break that ends a prompt, and then the answer, as SmolLM2's vocabulary spells them.
SCRIPT = ["Ċ", "Done", ".", "<|im_end|>"]

# The scripted model takes a token for each byte, so an agent's whole prompt would take it minutes.
SHORTEN = "{%- set most_characters = 400 -%}"
# It sees only the last tokens, so the template tells it that a result has come.
CUE = """
{%- if add_generation_prompt and messages | selectattr('role', 'eq', 'tool') | list -%}
  {{- '<|answer|>' -}}
{%- endif -%}"""


def write_measured(lab: Lab) -> None:
    """Both have SmolLM2's tokenizer, so that token counts are those of a real model."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    write_small(MEASURED["attention"], lab.smollm2, 1, SMOLLM2_VOCABULARY, SCRIPT)
    shape = replace(TINY, vocabulary=SMOLLM2_VOCABULARY)
    write_hybrid(MEASURED["hybrid"], lab.smollm2, shape, SCRIPT)


def write_caller(path: Path, call: Json) -> None:
    """A model that thinks, makes this call, and answers once it has the result."""
    reply = f"<think>\nRead it.\n</think>\n\n<tool_call>\n{json.dumps(call)}\n</tool_call>"
    reply += f"<|im_end|><|answer|>{ANSWER}</s>"
    settings = {"path": str(path), "reply": reply, "lead": "assistant\n"}
    settings["template"] = SHORTEN + TEMPLATE.read_text() + CUE
    command = [sys.executable, str(ROOT / "tests/python/parrot.py")]
    subprocess.run(command, input=json.dumps(settings).encode(), stdout=subprocess.PIPE, check=True)
