"""Writes a tiny random-weight GGUF file in one of the architectures that people run.

    architectures.py NAME FILE

Each keeps what matters to the kernels and the cache: its kinds of layer, its head sizes and its
windows. Rows are multiples of 256 where the real model's are, so they can be quantised to any
type. The tokens are the 256 bytes, ChatML's two markers and filler, so nothing is downloaded.
"""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

VOCAB, WIDTH, HIDDEN = 512, 256, 256
EXPERTS, EXPERTS_USED = 8, 2
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

Value = bool | int | float | str | list[int] | list[bool]


def byte_tokens() -> list[str]:
    """GPT-2's spelling of each byte."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


class Model:
    """One file. Shapes are in numpy's order: the engine's, reversed."""

    def __init__(self, path: Path, arch: str, layers: int, keys: Mapping[str, Value]) -> None:
        self.out = gguf.GGUFWriter(path, arch)
        self.random = np.random.default_rng(1)
        self.layers = range(layers)
        usual = {
            "block_count": layers,
            "context_length": 32768,
            "embedding_length": WIDTH,
            "feed_forward_length": HIDDEN,
            "attention.layer_norm_rms_epsilon": 1e-5,
        }
        for key, value in {**usual, **keys}.items():
            self.key(f"{arch}.{key}", value)
        self.tokenizer()

    def key(self, name: str, value: Value) -> None:
        add: dict[type, Callable[..., None]] = {
            bool: self.out.add_bool,
            int: self.out.add_uint32,
            float: self.out.add_float32,
            str: self.out.add_string,
            list: self.out.add_array,
        }
        add[type(value)](name, value)

    def tokenizer(self) -> None:
        tokens = [*byte_tokens(), "<|im_start|>", "<|im_end|>", "ab"]
        tokens += [f"w{index}" for index in range(len(tokens), VOCAB)]
        kinds = [
            gguf.TokenType.CONTROL if token.startswith("<|") else gguf.TokenType.NORMAL
            for token in tokens
        ]
        self.out.add_tokenizer_model("gpt2")
        self.out.add_tokenizer_pre("gpt-2")
        self.out.add_token_list(tokens)
        self.out.add_token_types(kinds)
        self.out.add_token_merges(["a b"])
        self.out.add_bos_token_id(256)
        self.out.add_eos_token_id(257)
        self.out.add_add_bos_token(False)
        self.out.add_chat_template(TEMPLATE)

    def exact(self, name: str, values: np.ndarray) -> None:
        self.out.add_tensor(name, np.ascontiguousarray(values, dtype=np.float32))

    def matrix(self, name: str, *shape: int, gain: float = 1, kind: Type = Type.F16) -> None:
        values = self.random.standard_normal(shape, dtype=np.float32) * np.float32(
            gain / shape[-1] ** 0.5
        )
        self.out.add_tensor(f"{name}.weight", gguf.quants.quantize(values, kind), raw_dtype=kind)

    def norms(self, prefix: str, *names: str, width: int = WIDTH) -> None:
        for name in names:
            self.exact(f"{prefix}{name}.weight", self.random.uniform(0.8, 1.2, width))

    def bias(self, name: str, *shape: int) -> None:
        self.exact(f"{name}.bias", self.random.normal(0, 0.1, shape))

    def ends(self, norm: str = "output_norm") -> None:
        self.matrix("token_embd", VOCAB, WIDTH, gain=4)
        self.matrix("output", VOCAB, WIDTH, gain=3)
        self.norms("", norm)

    def attention(
        self, at: str, heads: int, key_heads: int, head: int, gated: bool = False
    ) -> None:
        self.matrix(f"{at}attn_q", heads * head * (1 + gated), WIDTH, gain=2)
        self.matrix(f"{at}attn_k", key_heads * head, WIDTH)
        self.matrix(f"{at}attn_v", key_heads * head, WIDTH)
        self.matrix(f"{at}attn_output", WIDTH, heads * head)

    def feed_forward(self, at: str, suffix: str = "", *experts: int, kind: Type = Type.F16) -> None:
        self.matrix(f"{at}ffn_gate{suffix}", *experts, HIDDEN, WIDTH, kind=kind)
        self.matrix(f"{at}ffn_up{suffix}", *experts, HIDDEN, WIDTH, kind=kind)
        self.matrix(f"{at}ffn_down{suffix}", *experts, WIDTH, HIDDEN, kind=kind)

    def experts(self, at: str, kind: Type = Type.F16) -> None:
        self.matrix(f"{at}ffn_gate_inp", EXPERTS, WIDTH, kind=Type.F32)
        self.feed_forward(at, "_exps", EXPERTS, kind=kind)

    def blocks(self) -> list[tuple[int, str]]:
        return [(layer, f"blk.{layer}.") for layer in self.layers]

    def write(self) -> None:
        self.out.write_header_to_file()
        self.out.write_kv_data_to_file()
        self.out.write_tensors_to_file()
        self.out.close()


def heads(count: int | list[int], key_count: int | list[int], size: int) -> dict[str, Value]:
    return {
        "attention.head_count": count,
        "attention.head_count_kv": key_count,
        "attention.key_length": size,
        "attention.value_length": size,
        "rope.dimension_count": size,
    }


def recurrence(inner: int, state: int, count: int, groups: int) -> dict[str, Value]:
    sizes = {
        "conv_kernel": 4,
        "inner_size": inner,
        "state_size": state,
        "time_step_rank": count,
        "group_count": groups,
    }
    return {f"ssm.{key}": value for key, value in sizes.items()}


MIXTURE: dict[str, Value] = {
    "expert_count": EXPERTS,
    "expert_used_count": EXPERTS_USED,
    "expert_feed_forward_length": HIDDEN,
}
LATENT: dict[str, Value] = {
    **heads(16, 1, 576),
    **MIXTURE,
    "attention.value_length": 512,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
    "attention.kv_lora_rank": 512,
    "rope.dimension_count": 64,
    "expert_shared_count": 1,
    "expert_gating_func": 2,
    "leading_dense_block_count": 1,
}


def qwen35(path: Path, mixture: bool = False) -> Model:
    """Gated delta nets, and gated attention with multi-axis RoPE."""
    keys = {**heads(4, 2, 256), **recurrence(512, 128, 4, 2), **(MIXTURE if mixture else {})}
    keys |= {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    model = Model(path, "qwen35moe" if mixture else "qwen35", 4, keys)
    model.ends()
    for layer, at in model.blocks():
        model.norms(at, "attn_norm", "post_attention_norm")
        if layer == 3:
            model.attention(at, 4, 2, 256, gated=True)
            model.norms(at, "attn_q_norm", "attn_k_norm", width=256)
        else:
            for name, rows in {
                "attn_qkv": 1024,
                "attn_gate": 512,
                "ssm_alpha": 4,
                "ssm_beta": 4,
            }.items():
                model.matrix(at + name, rows, WIDTH)
            model.matrix(f"{at}ssm_conv1d", 1024, 4, kind=Type.F32)
            model.matrix(f"{at}ssm_out", WIDTH, 512)
            model.exact(f"{at}ssm_a", -np.geomspace(0.002, 0.5, 4))
            model.bias(f"{at}ssm_dt", 4)
            model.norms(at, "ssm_norm", width=128)
        model.feed_forward(at, "_shexp" if mixture else "")
        if mixture:
            model.experts(at)
            model.matrix(f"{at}ffn_gate_inp_shexp", WIDTH, kind=Type.F32)
    return model


def per_layer_embeddings(model: Model, width: int) -> None:
    model.matrix("per_layer_token_embd", VOCAB, width * len(model.layers))
    model.matrix("per_layer_model_proj", width * len(model.layers), WIDTH)
    model.norms("", "per_layer_proj_norm", width=width)
    for _, at in model.blocks():
        model.matrix(f"{at}inp_gate", width, WIDTH)
        model.matrix(f"{at}proj", WIDTH, width)
        model.norms(at, "post_norm")


def gemma_block(model: Model, at: str, count: int, key_count: int, head: int) -> None:
    model.norms(at, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    model.attention(at, count, key_count, head)
    # Gemma 3n and 4 do not scale their scores.
    for name in ("attn_q_norm", "attn_k_norm"):
        model.exact(f"{at}{name}.weight", np.full(head, (2 / head**0.5) ** 0.5))
    model.feed_forward(at)


def gemma4(
    path: Path, pattern: str = "wwfwwf", key_heads: int = 4, window: int = 512, shared: int = 3
) -> Model:
    """Windows with heads of 256, full layers with heads of 512, and layers that share caches."""
    slides = [kind == "w" for kind in pattern]
    keys = {
        **heads(key_heads, [key_heads if it else key_heads // 4 for it in slides], 512),
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "rope.dimension_count_swa": 256,
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": 256,
        "final_logit_softcapping": 30.0,
    }
    model = Model(path, "gemma4", len(slides), keys)
    model.ends()
    per_layer_embeddings(model, 256)
    model.exact("rope_freqs.weight", np.repeat([1, 1e30], [64, 192]))
    for layer, at in model.blocks():
        gemma_block(
            model, at, key_heads, *((key_heads, 256) if slides[layer] else (key_heads // 4, 512))
        )
    return model


def gemma3n(path: Path) -> Model:
    """Four residual streams, mixed by products of activations. The first 20 layers have caches."""
    model = Model(path, "gemma3n", 25, {**heads(2, 1, 256), "attention.sliding_window": 512})
    model.ends()
    per_layer_embeddings(model, 256)
    model.matrix("altup_proj", 3, WIDTH, WIDTH)
    model.matrix("altup_unembd_proj", 3, WIDTH, WIDTH)
    for _, at in model.blocks():
        gemma_block(model, at, 2, 1, 256)
        model.norms(at, "altup_correct_scale", "altup_router_norm", "laurel_post_norm")
        model.matrix(f"{at}altup_correct_coef", 4, 4, kind=Type.F32)
        model.matrix(f"{at}altup_predict_coef", 16, 4, kind=Type.F32)
        model.matrix(f"{at}altup_router", 4, WIDTH)
        model.matrix(f"{at}laurel_l", 64, WIDTH)
        model.matrix(f"{at}laurel_r", WIDTH, 64)
    return model


def gpt_oss(path: Path, experts: Type = Type.MXFP4) -> Model:
    """Sinks, biases, and a window of 128 on every other layer."""
    model = Model(
        path, "gpt-oss", 4, {**heads(8, 1, 64), **MIXTURE, "attention.sliding_window": 128}
    )
    model.ends()
    for _, at in model.blocks():
        model.norms(at, "attn_norm", "post_attention_norm")
        model.attention(at, 8, 1, 64)
        model.exact(f"{at}attn_sinks.weight", model.random.normal(2, 2, 8))
        model.experts(at, experts)
        for name, rows in {"attn_q": 512, "attn_k": 64, "attn_v": 64, "attn_output": WIDTH}.items():
            model.bias(at + name, rows)
        model.bias(f"{at}ffn_gate_inp", EXPERTS)
        for name, rows in {"gate": HIDDEN, "up": HIDDEN, "down": WIDTH}.items():
            model.bias(f"{at}ffn_{name}_exps", EXPERTS, rows)
    return model


def lfm2(path: Path, window: int = 0) -> Model:
    """Convolutions of three taps. With a window, no layer keeps every token."""
    key_heads = [0, 0, 2, 0]
    keys = {**heads(4, key_heads, 64), "shortconv.l_cache": 3, "attention.sliding_window": window}
    model = Model(path, "lfm2", len(key_heads), keys)
    model.ends("token_embd_norm")
    for layer, at in model.blocks():
        model.norms(at, "attn_norm", "ffn_norm")
        model.feed_forward(at)
        if key_heads[layer]:
            model.attention(at, 4, 2, 64)
            model.norms(at, "attn_q_norm", "attn_k_norm", width=64)
        else:
            model.matrix(f"{at}shortconv.conv", WIDTH, 3, kind=Type.F32)
            model.matrix(f"{at}shortconv.in_proj", 3 * WIDTH, WIDTH)
            model.matrix(f"{at}shortconv.out_proj", WIDTH, WIDTH)
    return model


def nemotron_h(path: Path) -> Model:
    """Each layer is only one of: Mamba2 in several groups, attention, or a feed-forward network."""
    kinds, inner, count, groups = "M-M*-", 1280, 16, 4
    keys = {
        **heads(4, [2 * (it == "*") for it in kinds], 128),
        **recurrence(inner, 128, count, groups),
    }
    keys |= {
        "feed_forward_length": [HIDDEN * (it == "-") for it in kinds],
        "attention.layer_norm_epsilon": 1e-5,
    }
    model = Model(path, "nemotron_h", len(kinds), keys)
    model.ends()
    channels = inner + 2 * groups * 128
    for layer, at in model.blocks():
        model.norms(at, "attn_norm")
        if kinds[layer] == "*":
            model.attention(at, 4, 2, 128)
        elif kinds[layer] == "-":
            model.matrix(f"{at}ffn_up", HIDDEN, WIDTH)
            model.matrix(f"{at}ffn_down", WIDTH, HIDDEN)
        else:
            model.matrix(f"{at}ssm_in", inner + channels + count, WIDTH)
            model.matrix(f"{at}ssm_out", WIDTH, inner)
            model.matrix(f"{at}ssm_conv1d", channels, 4, kind=Type.F32)
            model.bias(f"{at}ssm_conv1d", channels)
            model.exact(f"{at}ssm_dt.bias", model.random.uniform(-5, -2, count))
            model.exact(f"{at}ssm_a", -np.geomspace(0.02, 3, count)[:, None])
            model.exact(f"{at}ssm_d", np.ones((count, 1)))
            model.exact(f"{at}ssm_norm.weight", np.ones((groups, inner // groups)))
    return model


def latent_attention(model: Model, at: str, count: int) -> None:
    model.norms(at, "attn_kv_a_norm", width=512)
    model.matrix(f"{at}attn_kv_a_mqa", 576, WIDTH)
    model.matrix(f"{at}attn_k_b", count, 512, 128, gain=0.5)
    model.matrix(f"{at}attn_v_b", count, 128, 512)
    model.matrix(f"{at}attn_output", WIDTH, count * 128)


def dense_then_experts(model: Model) -> None:
    for layer, at in model.blocks():
        model.norms(at, "attn_norm", "ffn_norm")
        model.feed_forward(at, "_shexp" if layer else "")
        if layer:
            model.experts(at)
            model.bias(f"{at}exp_probs_b", EXPERTS)


def deepseek(path: Path, sparse: bool = False) -> Model:
    """Latent attention, as in DeepSeek V3 and Kimi K2. V3.2 adds an indexer with its own cache."""
    keys = {
        **LATENT,
        "attention.q_lora_rank": 256,
        "expert_group_count": 2,
        "expert_group_used_count": 1,
    }
    if sparse:
        keys |= {
            f"attention.indexer.{key}": it
            for key, it in (("head_count", 4), ("key_length", 128), ("top_k", 256))
        }
    model = Model(path, "deepseek32" if sparse else "deepseek2", 3, keys)
    model.ends()
    dense_then_experts(model)
    for _, at in model.blocks():
        latent_attention(model, at, 16)
        model.norms(at, "attn_q_a_norm", width=256)
        model.matrix(f"{at}attn_q_a", 256, WIDTH)
        model.matrix(f"{at}attn_q_b", 16 * 192, 256, gain=2)
        if sparse:
            model.norms(at, "indexer.k_norm", width=128)
            model.bias(f"{at}indexer.k_norm", 128)
            model.matrix(f"{at}indexer.proj", 4, WIDTH)
            model.matrix(f"{at}indexer.attn_k", 128, WIDTH)
            model.matrix(f"{at}indexer.attn_q_b", 4 * 128, 256)
    return model


def kimi_linear(path: Path) -> Model:
    """Delta nets with a decay for each channel, and latent attention."""
    key_heads = [0, 0, 1]
    keys = {**LATENT, "attention.head_count": 4, "attention.head_count_kv": key_heads}
    model = Model(
        path, "kimi-linear", len(key_heads), keys | {"ssm.conv_kernel": 4, "kda.head_dim": 128}
    )
    model.ends()
    dense_then_experts(model)
    for layer, at in model.blocks():
        if key_heads[layer]:
            latent_attention(model, at, 4)
            model.matrix(f"{at}attn_q", 4 * 192, WIDTH, gain=2)
            continue
        model.attention(at, 4, 4, 128)
        for part in "qkv":
            model.matrix(f"{at}ssm_conv1d_{part}", 512, 1, 4, kind=Type.F32)
        for gate in "fg":
            model.matrix(f"{at}ssm_{gate}_a", 128, WIDTH)
            model.matrix(f"{at}ssm_{gate}_b", 512, 128)
        model.matrix(f"{at}ssm_beta", 4, WIDTH)
        model.exact(f"{at}ssm_a", -np.geomspace(0.002, 0.5, 4)[:, None])
        model.bias(f"{at}ssm_dt", 512)
        model.norms(at, "ssm_norm", width=128)
    return model


def phi3(path: Path) -> Model:
    """LongRoPE, as in Phi-4-mini: a context over 4,096 tokens turns every key by other angles."""
    keys = {
        **heads(2, 2, 128),
        "rope.dimension_count": 96,
        "rope.scaling.original_context_length": 4096,
    }
    model = Model(path, "phi3", 3, keys | {"rope.scaling.attn_factor": 1.19})
    model.ends()
    model.exact("rope_factors_short.weight", np.ones(48))
    model.exact("rope_factors_long.weight", np.geomspace(1, 48, 48))
    for _, at in model.blocks():
        model.norms(at, "attn_norm", "ffn_norm")
        model.matrix(f"{at}attn_qkv", 3 * WIDTH, WIDTH, gain=1.3)
        model.matrix(f"{at}attn_output", WIDTH, WIDTH)
        model.matrix(f"{at}ffn_up", 2 * HIDDEN, WIDTH)
        model.matrix(f"{at}ffn_down", WIDTH, HIDDEN)
    return model


def llama4(path: Path) -> Model:
    """Three layers in four attend within chunks, which the engine fixes at 8,192 tokens."""
    model = Model(
        path,
        "llama4",
        4,
        {**heads(2, 1, 128), **MIXTURE, "expert_used_count": 1, "interleave_moe_layer_step": 1},
    )
    model.ends()
    for _, at in model.blocks():
        model.norms(at, "attn_norm", "ffn_norm")
        model.attention(at, 2, 1, 128)
        model.experts(at)
        model.feed_forward(at, "_shexp")
    return model


def plamo2(path: Path) -> Model:
    """Mamba layers whose states the engine mixes up when requests share a pass."""
    key_heads, inner, state, count, rank = [0, 2, 0], 512, 64, 8, 64
    keys = {**heads(4, key_heads, 64), **recurrence(inner, state, count, 0)}
    model = Model(path, "plamo2", len(key_heads), keys)
    model.ends()
    for layer, at in model.blocks():
        model.norms(at, "attn_norm", "ffn_norm")
        model.exact(f"{at}post_attention_norm", np.ones(WIDTH))
        model.exact(f"{at}post_ffw_norm", np.ones(WIDTH))
        model.matrix(f"{at}ffn_up", 2 * HIDDEN, WIDTH)
        model.matrix(f"{at}ffn_down", WIDTH, HIDDEN)
        if key_heads[layer]:
            model.matrix(f"{at}attn_qkv", 8 * 64, WIDTH)
            model.exact(f"{at}attn_q_norm.weight", np.ones((4, 64)))
            model.exact(f"{at}attn_k_norm.weight", np.ones((2, 64)))
            model.matrix(f"{at}attn_output", WIDTH, 4 * 64)
            continue
        model.matrix(f"{at}ssm_in", 2 * inner, WIDTH)
        model.matrix(f"{at}ssm_conv1d", inner, 4, kind=Type.F32)
        model.matrix(f"{at}ssm_x", rank + 2 * state, inner)
        model.matrix(f"{at}ssm_dt", count, rank)
        model.matrix(f"{at}ssm_out", WIDTH, inner)
        model.exact(f"{at}ssm_dt.bias", model.random.uniform(-5, -2, count))
        model.exact(f"{at}ssm_a", -np.geomspace(0.02, 3, count))
        model.exact(f"{at}ssm_d", np.ones(count))
        for name, width in {"dt": rank, "b": state, "c": state}.items():
            model.exact(f"{at}ssm_{name}_norm", np.ones(width))
    return model


def minimax01(path: Path) -> Model:
    """Lightning attention, which sums a chunk in another order than its single tokens."""
    keys = {**heads(4, 2, 64), **MIXTURE, "full_attention_interval": 3, "residual_scale": 1.0}
    model = Model(path, "minimax-01", 3, keys)
    model.ends()
    for layer, at in model.blocks():
        model.norms(at, "attn_norm", "ffn_norm")
        model.experts(at)
        if layer == 2:
            model.attention(at, 4, 2, 64)
            continue
        model.norms(at, "attn_norm_2")
        for name, rows in {"attn_qkv": 3 * WIDTH, "attn_gate": WIDTH, "attn_output": WIDTH}.items():
            model.matrix(at + name, rows, WIDTH)
    return model


def narrow_heads(path: Path) -> Model:
    """A Llama whose heads our kernels leave to the engine's attention."""
    model = Model(path, "llama", 2, heads(4, 2, 40))
    model.ends()
    for _, at in model.blocks():
        model.norms(at, "attn_norm", "ffn_norm")
        model.attention(at, 4, 2, 40)
        model.feed_forward(at)
    return model


def narrow_opaque(path: Path) -> Model:
    """Narrow heads too. It names a window and keeps none, so its state is stored whole."""
    model = Model(path, "exaone4", 2, {**heads(32, 2, 8), "attention.sliding_window": 64})
    model.ends()
    for _, at in model.blocks():
        model.norms(at, "post_attention_norm", "post_ffw_norm")
        model.norms(at, "attn_q_norm", "attn_k_norm", width=8)
        model.attention(at, 32, 2, 8)
        model.feed_forward(at)
    return model


def wide_output(path: Path) -> Model:
    """States an embedding of four streams and leaves one, as `deepseek4` and `qwen4exp` do."""
    model = lfm2(path)
    model.key("lfm2.embedding_length_out", 4 * WIDTH)
    return model


ARCHITECTURES: dict[str, Callable[[Path], Model]] = {
    "qwen35": qwen35,
    "qwen35moe": lambda path: qwen35(path, mixture=True),
    "gemma3n": gemma3n,
    "gemma4": gemma4,
    # For the benchmark: the caches of two real models, around narrow layers.
    "gemma4-26b-cache": lambda path: gemma4(path, "wwwwwf" * 5, 8, window=1024, shared=0),
    "gemma4-31b-cache": lambda path: gemma4(path, "wwwwwf" * 10, 16, window=1024, shared=0),
    "gpt-oss": gpt_oss,
    "gpt-oss-f16": lambda path: gpt_oss(path, Type.F16),
    "lfm2": lfm2,
    "lfm2-window": lambda path: lfm2(path, window=256),
    "nemotron-h": nemotron_h,
    "deepseek2": deepseek,
    "deepseek32": lambda path: deepseek(path, sparse=True),
    "kimi-linear": kimi_linear,
    "phi3": phi3,
    "llama4": llama4,
    "plamo2": plamo2,
    "minimax-01": minimax01,
    "narrow-heads": narrow_heads,
    "narrow-opaque": narrow_opaque,
    "wide-output": wide_output,
}

if __name__ == "__main__":
    name, file = sys.argv[1:]
    ARCHITECTURES[name](Path(file)).write()
