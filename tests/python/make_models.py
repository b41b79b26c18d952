"""Writes small random-weight models into the folder given as the only argument.

transformers itself writes the checkpoints. The weights are scaled so that the models behave
enough like real ones for tests: the output depends on the whole context, replies are printable
text, and a turn ends by itself after some tens of tokens.
"""

import json
import sys
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from tiny_tokenizers import AGENT, CORPUS, SPECIAL, byte_level, sentence_piece
from transformers import PreTrainedModel, PreTrainedTokenizerFast

WIDTH = 128
CONTEXT = 8192
END_OF_TURN = SPECIAL.index("<|im_end|>")
# An end of turn that only generation_config.json names.
SECOND_END = SPECIAL.index("<|stop|>")
END_PROBABILITY = 0.03

ATTENTION = {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 192,
    "max_position_embeddings": CONTEXT,
}
MAMBA2 = {"num_heads": 8, "head_dim": 32, "state_size": 16, "n_groups": 1, "chunk_size": 32}
GRANITE = ATTENTION | {
    "layer_types": ["mamba", "attention", "mamba"],
    "num_hidden_layers": 3,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 160,
    "position_embedding_type": "nope",
    "attention_multiplier": 0.1,
    "embedding_multiplier": 1.5,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.25,
}
GRANITE_ROPE = GRANITE | {"position_embedding_type": "rope"}
# K-quants need rows of 256 weights.
WIDE = {"hidden_size": 256, "intermediate_size": 256}
WIDE_GRANITE = GRANITE_ROPE | WIDE | {"shared_intermediate_size": 256}


def rope(kind: str, **settings: float) -> dict[str, object]:
    return ATTENTION | {"rope_parameters": {"rope_type": kind, "rope_theta": 5e4, **settings}}


@dataclass
class Recipe:
    model_type: str
    settings: dict[str, object]
    tokenizer: PreTrainedTokenizerFast = field(default_factory=byte_level)
    printable: bool = True
    dtype: torch.dtype = torch.float32
    shard_size: str = "1GB"


def recipes() -> dict[str, Recipe]:
    llama3 = rope(
        "llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=256,
    )
    yarn = rope("yarn", factor=4.0, original_max_position_embeddings=2048)
    return {
        "llama": Recipe("llama", ATTENTION),
        "llama-twin": Recipe("llama", ATTENTION),
        "babbler": Recipe("llama", ATTENTION, printable=False),
        "long": Recipe("llama", ATTENTION | {"max_position_embeddings": 40_960}),
        "qwen2": Recipe("qwen2", ATTENTION),
        "qwen3": Recipe("qwen3", ATTENTION | {"head_dim": 128}, byte_level(template=AGENT)),
        "mamba2": Recipe("mamba2", MAMBA2),
        "hybrid": Recipe("granitemoehybrid", GRANITE),
        "hybrid-agent": Recipe("granitemoehybrid", GRANITE, byte_level(template=AGENT)),
        "wide": Recipe("llama", ATTENTION | WIDE),
        "wide-mamba2": Recipe("mamba2", MAMBA2 | {"hidden_size": 256, "head_dim": 64}),
        "wide-hybrid": Recipe("granitemoehybrid", WIDE_GRANITE),
        "wide-experts": Recipe(
            "granitemoehybrid", WIDE_GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2}
        ),
        # The rest exist for the branches of the converter.
        "llama2": Recipe(
            "llama",
            rope("linear", factor=2.0) | {"attention_bias": True, "mlp_bias": True},
            sentence_piece(space_prefix=True),
            dtype=torch.float16,
        ),
        "llama3": Recipe(
            "llama", llama3, byte_level("llama3"), dtype=torch.bfloat16, shard_size="300KB"
        ),
        "mistral": Recipe(
            "mistral", ATTENTION | {"sliding_window": 1024}, sentence_piece(space_prefix=False)
        ),
        "qwen2-yarn": Recipe("qwen2", yarn),
        "hybrid-experts": Recipe(
            "granitemoehybrid",
            GRANITE_ROPE | {"num_local_experts": 4, "num_experts_per_tok": 2},
            byte_level("granite"),
        ),
        "granite-attention": Recipe(
            "granitemoehybrid",
            GRANITE_ROPE | {"layer_types": ["attention"] * 3},
            byte_level("gpt2"),
        ),
    }


def build(name: str, recipe: Recipe) -> PreTrainedModel:
    torch.manual_seed(zlib.crc32(name.encode()))
    common = {
        "hidden_size": WIDTH,
        "num_hidden_layers": 2,
        # Padded, as real embedding tables are.
        "vocab_size": len(recipe.tokenizer) + 5,
        "tie_word_embeddings": False,
        "bos_token_id": 0,
        "eos_token_id": END_OF_TURN,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(recipe.model_type, **common | recipe.settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.eos_token_id = [END_OF_TURN, SECOND_END]
    for parameter_name, parameter in model.named_parameters():
        randomise(parameter_name, parameter)
    shape_replies(model, recipe)
    return model.to(recipe.dtype)


def randomise(name: str, weight: torch.Tensor) -> None:
    """No weight keeps a neutral value, so a converter that drops or swaps one is caught."""
    if name.endswith("A_log"):
        # From heads that remember thousands of tokens to heads that remember a few.
        weight.copy_(torch.linspace(-8, 1, len(weight)))
    elif name.endswith("dt_bias"):
        weight.normal_(-2, 0.3)
    elif name.endswith(("bias", ".D")):
        weight.normal_(0, 0.2)
    elif weight.dim() == 1:
        weight.normal_(1, 0.1)
    elif "embed" in name:
        weight.normal_(0, 1)
    else:
        gain = 2.5 if "lm_head" in name else 1.5 if "q_proj" in name or "k_proj" in name else 1
        weight.normal_(0, gain / weight.shape[-1] ** 0.5)

    # The first channel stays constant through the layers, so the head can use it as a bias.
    if "embed" in name:
        weight[:, 0] = 3
    elif any(part in name for part in ("o_proj", "out_proj", "down_proj", "output_linear")):
        weight.select(max(weight.dim() - 2, 0), 0).zero_()


def shape_replies(model: PreTrainedModel, recipe: Recipe) -> None:
    tokenizer, head = recipe.tokenizer, model.lm_head.weight
    head[:, 0] = 0
    for token in range(len(head)):
        text = tokenizer.decode([token])
        structural = token >= len(tokenizer) or token in tokenizer.added_tokens_decoder
        printable = text.isascii() and text.isprintable()
        if token != END_OF_TURN and (structural or (recipe.printable and not printable)):
            head[token] = 0
            head[token, 0] = -12

    sample = torch.tensor([tokenizer.encode(CORPUS)])
    hidden = model.base_model(sample, use_cache=False).last_hidden_state[0]
    hidden /= getattr(model.config, "logits_scaling", 1)
    while (hidden @ head.T).softmax(-1)[:, END_OF_TURN].mean() < END_PROBABILITY:
        head[END_OF_TURN, 0] += 0.05


def write_gguf(path: Path, architecture: str, split_max_tensors: int = 0) -> None:
    """A model that exists only as GGUF, and names a window of 64 tokens.

    A `gemma3` uses it in its first layer. A small `exaone4` keeps no cache for it, so its state is
    not what its settings promise, and is stored whole. A `gemma2` caps its scores, and is wide.
    """
    recipe = Recipe(
        "qwen3", ATTENTION | {"head_dim": 64} | (WIDE if architecture == "gemma2" else {})
    )
    model = build("sliding-window", recipe)
    width = model.config.hidden_size
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split_max_tensors)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(width)
    writer.add_block_count(2)
    writer.add_feed_forward_length(model.config.intermediate_size)
    writer.add_head_count(2)
    writer.add_head_count_kv(1)
    writer.add_key_length(64)
    writer.add_value_length(64)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_sliding_window(64)
    writer.add_sliding_window_pattern(2)

    tokenizer = recipe.tokenizer
    ids = range(len(tokenizer))
    kinds = dict.fromkeys(tokenizer.added_tokens_decoder, gguf.TokenType.USER_DEFINED)
    kinds |= dict.fromkeys(range(len(SPECIAL)), gguf.TokenType.CONTROL)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([kinds.get(token, gguf.TokenType.NORMAL) for token in ids])
    writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(END_OF_TURN)
    writer.add_chat_template(tokenizer.chat_template)

    # Qwen 3 has their tensors, but for where the norms stand and the embedding's scale.
    scale = width**0.5 if architecture.startswith("gemma") else 1
    lacks = {
        "exaone4": ["attn_norm", "ffn_norm"],
        "gemma2": ["attn_q_norm", "attn_k_norm", "output"],
    }
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    for source, weight in model.state_dict().items():
        name = names.get_name(source, try_suffixes=[".weight"])
        if name.split(".")[-2] in lacks.get(architecture, []):
            continue
        if name in ("token_embd.weight", "output.weight"):
            weight = weight[: len(ids)] / (scale if name == "token_embd.weight" else 1)
        writer.add_tensor(name, (weight.half() if weight.dim() == 2 else weight).numpy())
    for layer in range(2):
        for norm in ("post_attention_norm", "post_ffw_norm"):
            writer.add_tensor(f"blk.{layer}.{norm}.weight", np.full(width, 0.7, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder: Path) -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for name, recipe in recipes().items():
        build(name, recipe).save_pretrained(folder / name, max_shard_size=recipe.shard_size)
        recipe.tokenizer.save_pretrained(folder / name)
    write_gguf(folder / "sliding-window.gguf", "gemma3")
    write_gguf(folder / "opaque.gguf", "exaone4")
    write_gguf(folder / "wide-window.gguf", "gemma2")
    (folder / "split").mkdir()
    write_gguf(folder / "split" / "model.gguf", "gemma3", split_max_tensors=15)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
