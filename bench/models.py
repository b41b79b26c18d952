"""Random-weight GGUF files. They borrow the tokenizer and the chat template of a real model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from .servers import CONTEXT

Type = gguf.GGMLQuantizationType

SMOLLM2_VOCABULARY = 49_152

# The type of a matrix, from its name and the number of layers. Those below are llama-quantize's,
# for a model whose embeddings are tied.
Mix = Callable[[str, int], Type]


def f16(name: str, layers: int) -> Type:
    return Type.F16


def q4_k_m(name: str, layers: int) -> Type:
    if name == "token_embd.weight":
        return Type.Q6_K
    layer, eighth = int(name.split(".")[1]), layers // 8
    favoured = not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
    sensitive = any(part in name for part in ("attn_v", "attn_qkv", "ffn_down"))
    return Type.Q6_K if favoured and sensitive else Type.Q4_K


def iq4_xs(name: str, layers: int) -> Type:
    return Type.Q6_K if name == "token_embd.weight" else Type.IQ4_XS


def mxfp4_moe(name: str, layers: int) -> Type:
    return Type.MXFP4 if "_exps" in name else Type.Q8_0


def random_rows(
    random: np.random.Generator, kind: Type, spreads: NDArray[np.float64], columns: int
) -> NDArray[np.uint8]:
    """The bytes of a row for each standard deviation in `spreads`."""
    if kind in (Type.F32, Type.F16, Type.Q8_0):
        weights = random.standard_normal((len(spreads), columns), np.float32) * spreads
        return gguf.quants.quantize(weights.astype(np.float32), kind).view(np.uint8)
    # Random quants. Each group's own scale is the largest, and the block's gives the spread.
    width, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(256, size=(len(spreads), columns // width, size), dtype=np.uint8)
    if kind == Type.MXFP4:
        blocks[..., 0] = 128 + np.round(np.log2(spreads / 5.85))
        return blocks.reshape(len(spreads), -1)
    halves = blocks.view(np.float16)
    if kind == Type.Q4_K:
        step = spreads / (63 * 4.6)
        halves[..., 0] = step
        halves[..., 1] = 7.5 * step
        blocks[..., 4:16] = 255
    elif kind == Type.Q6_K:
        halves[..., -1] = spreads / (127 * 18.5)
        blocks[..., 192:208] = 127
    else:
        # IQ4_XS's values do not average zero, so its scales take both signs.
        halves[..., 0] = spreads / (31 * 69) * random.choice([-1, 1], halves.shape[:2])
        blocks[..., 2:8] = 255
    return blocks.reshape(len(spreads), -1)


class Draft:
    def __init__(
        self, path: Path, architecture: str, width: int, layers: int, inner: int, mix: Mix
    ) -> None:
        self.gguf = gguf.GGUFWriter(path, architecture)
        self.width, self.inner, self.layers, self.mix = width, inner, layers, mix
        self.random = np.random.default_rng(0)
        self.gguf.add_context_length(CONTEXT)
        self.gguf.add_embedding_length(width)
        self.gguf.add_block_count(layers)
        self.gguf.add_feed_forward_length(inner)
        self.gguf.add_layer_norm_rms_eps(1e-5)
        self.constant("output_norm.weight", 1, width)
        for layer in range(layers):
            self.constant(f"blk.{layer}.attn_norm.weight", 1, width)

    def constant(self, name: str, value: float, *shape: int) -> None:
        self.gguf.add_tensor(name, np.full(shape, value, np.float32))

    def matrix(self, name: str, *shape: int, kind: Type | None = None) -> None:
        *rows, columns = shape
        self.weights(name, np.full((*rows, 1), columns**-0.5), columns, kind)

    def weights(
        self, name: str, spreads: NDArray[np.float64], columns: int, kind: Type | None = None
    ) -> None:
        """A row for each standard deviation in `spreads`."""
        kind = self.mix(name, self.layers) if kind is None else kind
        rows = random_rows(self.random, kind, spreads.reshape(-1, 1), columns)
        self.gguf.add_tensor(name, rows.reshape(*spreads.shape[:-1], -1), raw_dtype=kind)

    def feed_forward(self, layer: int, norm: str = "ffn_norm", experts: int = 0) -> None:
        self.constant(f"blk.{layer}.{norm}.weight", 1, self.width)
        if experts:
            self.matrix(f"blk.{layer}.ffn_gate_inp.weight", experts, self.width, kind=Type.F32)
        suffix, stack = ("_exps", [experts]) if experts else ("", [])
        self.matrix(f"blk.{layer}.ffn_gate{suffix}.weight", *stack, self.inner, self.width)
        self.matrix(f"blk.{layer}.ffn_up{suffix}.weight", *stack, self.inner, self.width)
        self.matrix(f"blk.{layer}.ffn_down{suffix}.weight", *stack, self.width, self.inner)

    def heads(self, heads: int, key_heads: int, head_width: int) -> None:
        self.gguf.add_head_count(heads)
        self.gguf.add_head_count_kv(key_heads)
        self.gguf.add_key_length(head_width)
        self.gguf.add_value_length(head_width)

    def head_norms(self, layer: int, head_width: int) -> None:
        for part in "qk":
            self.constant(f"blk.{layer}.attn_{part}_norm.weight", 1, head_width)

    def attention(
        self, layer: int, heads: int, key_heads: int, head_width: int, gated: bool = False
    ) -> None:
        for part, count in ("q", heads * (1 + gated)), ("k", key_heads), ("v", key_heads):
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
    path: Path, architecture: str, width: int, layers: int, inner: int, mix: Mix = f16
) -> Iterator[Draft]:
    unfinished = path.with_suffix(".partial")
    draft = Draft(unfinished, architecture, width, layers, inner, mix)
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
    path: Path,
    donor: Path,
    shape: HybridShape = GRANITE,
    script: Sequence[str] = (),
    mix: Mix = f16,
) -> None:
    width, layers, attending, state = shape.width, shape.layers, shape.attending, shape.state
    inner, heads, kernel = 2 * width, width // 16, 4
    channels = inner + 2 * state
    with drafting(path, "granitehybrid", width, layers, shape.feed_forward, mix) as draft:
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
            draft.feed_forward(layer)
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


def write_qwen3(path: Path, donor: Path, mix: Mix) -> None:
    """The layers of Qwen3-0.6B."""
    with drafting(path, "qwen3", width=1024, layers=28, inner=3072, mix=mix) as draft:
        draft.vocabulary(donor, SMOLLM2_VOCABULARY)
        draft.heads(16, 8, head_width=128)
        for layer in range(draft.layers):
            draft.attention(layer, 16, 8, head_width=128)
            draft.head_norms(layer, 128)
            draft.feed_forward(layer)


def write_experts(path: Path, donor: Path) -> None:
    """Each token takes 4 of 32 experts."""
    with drafting(path, "qwen3moe", width=1024, layers=12, inner=512, mix=mxfp4_moe) as draft:
        draft.vocabulary(donor, SMOLLM2_VOCABULARY)
        draft.heads(16, 4, head_width=64)
        draft.gguf.add_expert_count(32)
        draft.gguf.add_expert_used_count(4)
        draft.gguf.add_expert_feed_forward_length(draft.inner)
        for layer in range(draft.layers):
            draft.attention(layer, 16, 4, head_width=64)
            draft.head_norms(layer, 64)
            draft.feed_forward(layer, experts=32)


def write_qwen35(path: Path, donor: Path) -> None:
    """The layers of Qwen3.5-0.8B: three delta nets to one gated attention."""
    width, heads, state, kernel = 1024, 16, 128, 4
    inner = heads * state
    with drafting(path, "qwen35", width, layers=24, inner=3584, mix=q4_k_m) as draft:
        draft.vocabulary(donor, SMOLLM2_VOCABULARY)
        draft.heads(8, 2, head_width=256)
        draft.gguf.add_rope_dimension_count(64)
        draft.gguf.add_rope_dimension_sections([11, 11, 10, 0])
        draft.gguf.add_full_attention_interval(4)
        draft.gguf.add_ssm_conv_kernel(kernel)
        draft.gguf.add_ssm_inner_size(inner)
        draft.gguf.add_ssm_state_size(state)
        draft.gguf.add_ssm_time_step_rank(heads)
        draft.gguf.add_ssm_group_count(heads)
        for layer in range(draft.layers):
            at = f"blk.{layer}"
            draft.feed_forward(layer, norm="post_attention_norm")
            if layer % 4 == 3:
                draft.attention(layer, 8, 2, head_width=256, gated=True)
                draft.head_norms(layer, 256)
                continue
            draft.matrix(f"{at}.attn_qkv.weight", 3 * inner, width)
            draft.matrix(f"{at}.attn_gate.weight", inner, width)
            draft.matrix(f"{at}.ssm_alpha.weight", heads, width)
            draft.matrix(f"{at}.ssm_beta.weight", heads, width)
            draft.matrix(f"{at}.ssm_out.weight", width, inner)
            draft.constant(f"{at}.ssm_conv1d.weight", 1 / kernel, 3 * inner, kernel)
            draft.constant(f"{at}.ssm_dt.bias", -2, heads)
            draft.constant(f"{at}.ssm_a", -0.1, heads)
            draft.constant(f"{at}.ssm_norm.weight", 1, state)


def write_small(
    path: Path, donor: Path, heads: int, vocabulary: int = 1024, script: Sequence[str] = ()
) -> None:
    """One narrow layer that costs next to nothing, and keeps 256 bytes a token for each head."""
    with drafting(path, "llama", width=64, layers=1, inner=64) as draft:
        draft.vocabulary(donor, vocabulary, script)
        draft.heads(heads, heads, head_width=64)
        draft.attention(0, heads, heads, head_width=64)
        draft.feed_forward(0)
