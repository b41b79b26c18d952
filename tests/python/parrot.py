"""Writes a model that says a given reply, so that reply formats go through the real engine.

Reads JSON from standard input: `path`, `reply` (it ends with the token that ends the turn), `lead`
(the text that prompts end with), `template`, and optionally `add_bos`, `pooling` (by its name in
GGUF) and `size` (the bytes in each token of the reply).

The model has one layer. Its heads each copy the token at a fixed distance, so the last five tokens
choose the next. Whatever looks like a marker in the reply or the template is a control token.
"""

import json
import re
import sys

import gguf
import numpy as np

MARKER = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[^<>\s]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|\[e~\[|\]~!?b[\[\]]|</?s>"
    r"|</?(?:think|(?:minimax:)?tool_call|tool_response|arg_key|arg_value|start_of_turn|end_of_turn)>"
)
HEADS, HEAD = 5, 128
WIDTH = HEADS * HEAD
CONSTANT, OTHER = 0, 1
START = "<s>"

PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
LETTERS = {byte: chr(byte) for byte in PRINTABLE} | {
    byte: chr(256 + at) for at, byte in enumerate(sorted(set(range(256)) - set(PRINTABLE)))
}


def pieces(text: str, size: int) -> list[str]:
    """Each marker, and the bytes between them `size` at a time, as the vocabulary spells them."""
    found = []
    for at, part in enumerate(re.split(f"({MARKER.pattern})", text)):
        spelt = "".join(LETTERS[byte] for byte in part.encode())
        found += [part] if at % 2 else [spelt[i : i + size] for i in range(0, len(spelt), size)]
    return found


def weights(tokens: list[str], lead: list[str], script: list[str]) -> dict[str, np.ndarray]:
    axis = {token: 2 + at for at, token in enumerate(dict.fromkeys(lead + script))}
    assert len(axis) <= HEAD - 2, "the reply is too long"
    embedding = np.zeros((len(tokens), WIDTH))
    embedding[:, CONSTANT] = 1
    embedding[range(len(tokens)), [axis.get(token, OTHER) for token in tokens]] = 1

    # A nearer token counts for more than all before it.
    said = [OTHER] * HEADS + [axis[token] for token in lead + script]
    contexts = np.zeros((len(script), WIDTH))
    output = np.zeros((len(tokens), WIDTH))
    for at, token in enumerate(script):
        for back in range(HEADS):
            column = back * HEAD + said[HEADS + len(lead) + at - 1 - back]
            contexts[at, column] = 1
            output[tokens.index(token), column] = 2 ** (HEADS - 1 - back) / 2
    # Where a constraint has led it astray, it finds its way back by the longest piece that fits.
    contexts[:, CONSTANT] = 1
    output[:, CONSTANT] = [len(token) / 100 * (token in script) for token in tokens]
    # Tokens that the reply repeats may need their weights moved apart.
    for at in list(range(len(script))) * 100:
        wanted, scores = tokens.index(script[at]), output @ contexts[at]
        rival = np.where(np.arange(len(tokens)) == wanted, -np.inf, scores).argmax()
        if scores[wanted] < scores[rival] + 1.5:
            output[wanted, 1:] += contexts[at, 1:]
            output[rival, 1:] -= contexts[at, 1:]
    chosen = [tokens[best] for best in (contexts @ output.T).argmax(axis=1)]
    assert chosen == script, "the reply repeats itself too much"

    # Rotary positions turn a constant query so that it meets a constant key `back` tokens earlier.
    query, key, value = np.zeros((3, WIDTH, WIDTH))
    unit, angles = np.sqrt(2 / WIDTH), 10000 ** (-np.arange(0, HEAD, 2) / HEAD)
    for back in range(1, HEADS):
        start, end = back * HEAD, (back + 1) * HEAD
        query[start:end:2, CONSTANT] = 200 * unit * np.cos(back * angles)
        query[start + 1 : end : 2, CONSTANT] = -200 * unit * np.sin(back * angles)
        key[start:end:2, CONSTANT] = unit
        value[start + 1 : end, 1:HEAD] = unit * np.eye(HEAD - 1)
    layer = {"attn_q": query, "attn_k": key, "attn_v": value, "attn_output": np.eye(WIDTH)}
    layer |= {"ffn_gate": np.zeros((32, WIDTH)), "ffn_up": np.zeros((32, WIDTH))}
    layer |= {"ffn_down": np.zeros((WIDTH, 32))}
    layer |= {"attn_norm": np.ones(WIDTH), "ffn_norm": np.ones(WIDTH)}
    whole = {"token_embd": embedding, "output": output, "output_norm": np.ones(WIDTH)}
    return whole | {f"blk.0.{name}": tensor for name, tensor in layer.items()}


def write(
    path: str,
    reply: str,
    lead: str,
    template: str,
    add_bos: bool = False,
    size: int = 7,
    pooling: str | None = None,
) -> None:
    script = pieces(reply, size)
    markers = [START, *MARKER.findall(template + lead + reply)]
    # The engine wants one merge at least. No merge makes a longer piece, so prompts are bytes.
    tokens = list(dict.fromkeys([*LETTERS.values(), "zq", *markers, *script]))
    file = gguf.GGUFWriter(path, "llama")
    file.add_context_length(8192)
    file.add_embedding_length(WIDTH)
    file.add_block_count(1)
    file.add_feed_forward_length(32)
    file.add_head_count(HEADS)
    file.add_layer_norm_rms_eps(1e-9)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("gpt-2")
    file.add_token_list(tokens)
    file.add_token_merges(["z q"])
    kinds = gguf.TokenType
    file.add_token_types([kinds.CONTROL if it in markers else kinds.NORMAL for it in tokens])
    file.add_bos_token_id(tokens.index(START))
    file.add_eos_token_id(tokens.index(script[-1]))
    file.add_add_bos_token(add_bos)
    file.add_chat_template(template)
    if pooling:
        file.add_pooling_type(gguf.PoolingType[pooling])
    for name, tensor in weights(tokens, pieces(lead, 1)[-HEADS:], script).items():
        file.add_tensor(f"{name}.weight", tensor.astype(np.float32))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


if __name__ == "__main__":
    write(**json.load(sys.stdin))
    print("null")
