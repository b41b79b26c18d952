"""Random-weight GGUF files. They borrow the tokenizer and the chat template of a real model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from .servers import CONTEXT

Type = gguf.GGMLQuantizationType


def q4_k_m(name: str, layers: int) -> Type:
    """The type that llama-quantize gives a matrix in that mix, where embeddings are tied."""
    if name == "token_embd.weight":
        return Type.Q6_K
    layer, eighth = int(name.split(".")[1]), layers // 8
    favoured = not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
    return Type.Q6_K if favoured and ("attn_v" in name or "ffn_down" in name) else Type.Q4_K


class Draft:
    def __init__(
        self, path: Path, architecture: str, width: int, layers: int, inner: int, quantised: bool
    ) -> None:
        self.gguf = gguf.GGUFWriter(path, architecture)
        self.width, self.inner, self.layers, self.quantised = width, inner, layers, quantised
        self.random = np.random.default_rng(0)
        self.gguf.add_context_length(CONTEXT)
        self.gguf.add_embedding_length(width)
        self.gguf.add_block_count(layers)
        self.gguf.add_feed_forward_length(inner)
        self.gguf.add_layer_norm_rms_eps(1e-5)
        self.constant("output_norm.weight", 1, width)
        for layer in range(layers):
            self.constant(f"blk.{layer}.attn_norm.weight", 1, width)
            self.constant(f"blk.{layer}.ffn_norm.weight", 1, width)
            self.matrix(f"blk.{layer}.ffn_gate.weight", inner, width)
            self.matrix(f"blk.{layer}.ffn_up.weight", inner, width)
            self.matrix(f"blk.{layer}.ffn_down.weight", width, inner)

    def constant(self, name: str, value: float, *shape: int) -> None:
        self.gguf.add_tensor(name, np.full(shape, value, np.float32))

    def matrix(self, name: str, rows: int, columns: int) -> None:
        self.weights(name, np.full((rows, 1), columns**-0.5), columns)

    def weights(self, name: str, spreads: NDArray[np.float64], columns: int) -> None:
        """A row for each standard deviation in `spreads`."""
        if not self.quantised:
            weights = self.random.standard_normal((len(spreads), columns), np.float32) * spreads
            self.gguf.add_tensor(name, weights.astype(np.float16))
            return
        # Random quants. Each group's own scale is the largest, and the block's gives the spread.
        kind = q4_k_m(name, self.layers)
        width, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = self.random.integers(256, size=(len(spreads), columns // width, size), dtype="u1")
        halves = blocks.view(np.float16)
        if kind == Type.Q4_K:
            step = spreads / (63 * 4.6)
            halves[..., 0], halves[..., 1], blocks[..., 4:16] = step, 7.5 * step, 255
        else:
            blocks[..., 192:208], halves[..., -1] = 127, spreads / (127 * 18.5)
        self.gguf.add_tensor(name, blocks.reshape(len(spreads), -1), raw_dtype=kind)

    def attention(self, layer: int, heads: int, key_heads: int, head_width: int) -> None:
        for part, count in ("q", heads), ("k", key_heads), ("v", key_heads):
            self.matrix(f"blk.{layer}.attn_{part}.weight", count * head_width, self.width)
        self.matrix(f"blk.{layer}.attn_output.weight", self.width, heads * head_width)

    def vocabulary(self, donor: Path, size: int, script: Sequence[str] = ()) -> None:
        """The donor's first tokens, padded to `size`.

        Replies consist of plain words, or else each token of `script` is followed by the next.
        """
        fields = gguf.GGUFReader(donor).fields

        def field(name: str) -> list[str]:
            return list(fields[f"tokenizer.ggml.{name}"].contents())

        tokens = field("tokens")[:size]
        known, padding = set(tokens), size - len(tokens)
        merges = [merge for merge in field("merges") if merge.replace(" ", "") in known]
        self.gguf.add_tokenizer_model("gpt2")
        self.gguf.add_tokenizer_pre(fields["tokenizer.ggml.pre"].contents())
        self.gguf.add_token_list(tokens + [f"[PAD{index}]" for index in range(padding)])
        kinds = [int(kind) for kind in field("token_type")[:size]]
        self.gguf.add_token_types(kinds + [gguf.TokenType.UNUSED] * padding)
        self.gguf.add_token_merges(merges)
        self.gguf.add_bos_token_id(fields["tokenizer.ggml.bos_token_id"].contents())
        self.gguf.add_eos_token_id(fields["tokenizer.ggml.eos_token_id"].contents())
        self.gguf.add_chat_template(fields["tokenizer.chat_template"].contents())

        bare = (token.removeprefix("Ġ") for token in tokens)
        words = [token.isascii() and token.isalpha() for token in bare]
        scales = np.where(words + [False] * padding, 0.05, 0.005)[:, None]
        if not script:
            self.weights("token_embd.weight", scales, self.width)
            return
        embedding = self.random.standard_normal((size, self.width), np.float32) * scales
        output = np.zeros_like(embedding, np.float16)
        for channel, (token, following) in enumerate(pairwise(map(tokens.index, script))):
            embedding[token, channel], output[following, channel] = 100, 10
        self.gguf.add_tensor("output.weight", output)
        self.gguf.add_tensor("token_embd.weight", embedding.astype(np.float16))


@contextmanager
def drafting(
    path: Path, architecture: str, width: int, layers: int, inner: int, quantised: bool = False
) -> Iterator[Draft]:
    unfinished = path.with_suffix(".partial")
    draft = Draft(unfinished, architecture, width, layers, inner, quantised)
    yield draft
    draft.gguf.write_header_to_file()
    draft.gguf.write_kv_data_to_file()
    draft.gguf.write_tensors_to_file()
    draft.gguf.close()
    unfinished.rename(path)


@dataclass(frozen=True)
class HybridShape:
    width: int
    feed_forward: int
    layers: int
    attending: set[int]
    key_heads: int
    state: int
    vocabulary: int


# Granite 4.0 H 350M: 28 Mamba2 layers and 4 attention layers.
GRANITE = HybridShape(768, 2048, 32, {10, 13, 17, 27}, key_heads=4, state=128, vocabulary=100_352)
# All its tokens but one are single bytes, so a chat has one tokenisation.
TINY = HybridShape(64, 64, 3, {1}, key_heads=1, state=32, vocabulary=253)


def write_hybrid(
    path: Path, donor: Path, shape: HybridShape = GRANITE, script: Sequence[str] = ()
) -> None:
    width, layers, attending, state = shape.width, shape.layers, shape.attending, shape.state
    inner, heads, kernel = 2 * width, width // 16, 4
    channels = inner + 2 * state
    with drafting(path, "granitehybrid", width, layers, shape.feed_forward) as draft:
        draft.vocabulary(donor, shape.vocabulary, script)
        draft.gguf.add_head_count(width // 64)
        draft.gguf.add_head_count_kv([shape.key_heads * (n in attending) for n in range(layers)])
        draft.gguf.add_rope_scaling_finetuned(False)
        draft.gguf.add_residual_scale(0.25)
        draft.gguf.add_ssm_conv_kernel(kernel)
        draft.gguf.add_ssm_inner_size(inner)
        draft.gguf.add_ssm_state_size(state)
        draft.gguf.add_ssm_time_step_rank(heads)
        draft.gguf.add_ssm_group_count(1)
        for layer in range(layers):
            if layer in attending:
                draft.attention(layer, width // 64, shape.key_heads, head_width=64)
                continue
            mixer = f"blk.{layer}.ssm"
            draft.matrix(f"{mixer}_in.weight", inner + channels + heads, width)
            draft.matrix(f"{mixer}_out.weight", width, inner)
            draft.constant(f"{mixer}_conv1d.weight", 1 / kernel, channels, kernel)
            draft.constant(f"{mixer}_conv1d.bias", 0, channels)
            draft.constant(f"{mixer}_dt.bias", -2, heads)
            draft.constant(f"{mixer}_a", -0.1, heads, 1)
            draft.constant(f"{mixer}_d", 1, heads, 1)
            draft.constant(f"{mixer}_norm.weight", 1, 1, inner)


def write_quantised(path: Path, donor: Path) -> None:
    """The layers of Qwen3-0.6B in Q4_K_M, with a vocabulary of SmolLM2's size."""
    with drafting(path, "qwen3", width=1024, layers=28, inner=3072, quantised=True) as draft:
        draft.vocabulary(donor, 49_152)
        draft.gguf.add_head_count(16)
        draft.gguf.add_head_count_kv(8)
        draft.gguf.add_key_length(128)
        draft.gguf.add_value_length(128)
        for layer in range(draft.layers):
            draft.attention(layer, 16, 8, head_width=128)
            for part in "qk":
                draft.constant(f"blk.{layer}.attn_{part}_norm.weight", 1, 128)


def write_small(
    path: Path, donor: Path, heads: int, vocabulary: int = 1024, script: Sequence[str] = ()
) -> None:
    """One narrow layer that costs next to nothing, and keeps 256 bytes a token for each head."""
    with drafting(path, "llama", width=64, layers=1, inner=64) as draft:
        draft.vocabulary(donor, vocabulary, script)
        draft.gguf.add_head_count(heads)
        draft.gguf.add_key_length(64)
        draft.gguf.add_value_length(64)
        draft.attention(0, heads, heads, head_width=64)
