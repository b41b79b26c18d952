"""Writes a tiny random-weight model that sees, and its projector, into a folder.

seeing.py NAME FOLDER
"""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from architectures import WIDTH, Model, Type, Value, gemma4, heads, qwen35

PATCH, LAYERS = 4, 2


class Projector(Model):
    """An encoder of two heads. What follows it depends on the kind."""

    def __init__(self, path: Path, width: int, side: int, keys: Mapping[str, Value]) -> None:
        usual = {
            "has_vision_encoder": True,
            "use_gelu": True,
            "vision.image_size": side,
            "vision.patch_size": PATCH,
            "vision.block_count": LAYERS,
            "vision.embedding_length": width,
            "vision.feed_forward_length": 2 * width,
            "vision.projection_dim": WIDTH,
            "vision.attention.head_count": 2,
            "vision.attention.layer_norm_epsilon": 1e-6,
        }
        super().__init__(path, "clip", LAYERS, {**usual, **keys})
        self.out.add_array("clip.vision.image_mean", [0.5] * 3)
        self.out.add_array("clip.vision.image_std", [0.5] * 3)
        self.exact("v.patch_embd.weight", self.random.normal(0, 0.2, (width, 3, PATCH, PATCH)))
        self.bias("v.patch_embd", width)
        self.matrix("v.position_embd", (side // PATCH) ** 2, width, gain=4, kind=Type.F32)
        self.layer_norm("v.post_ln", width)
        for _, at in self.blocks():
            self.layer_norm(f"v.{at}ln1", width)
            self.layer_norm(f"v.{at}ln2", width)
            self.linear(f"v.{at}attn_out", width, width)
            self.linear(f"v.{at}ffn_up", 2 * width, width)
            self.linear(f"v.{at}ffn_down", width, 2 * width)

    def tokenizer(self) -> None:
        """It has none."""

    def layer_norm(self, name: str, width: int) -> None:
        self.norms("", name, width=width)
        self.bias(name, width)

    def linear(self, name: str, height: int, width: int) -> None:
        self.matrix(name, height, width)
        self.bias(name, height)


def gemma_projector(path: Path) -> Projector:
    """Every picture has 64 rows, which attend both ways. Our attention takes its heads."""
    width = 64
    keys: dict[str, Value] = {"projector_type": "gemma3", "vision.projector.scale_factor": 2}
    projector = Projector(path, width, 16 * PATCH, keys)
    for _, at in projector.blocks():
        for part in "qkv":
            projector.linear(f"v.{at}attn_{part}", width, width)
    projector.norms("mm.", "soft_emb_norm", width=width)
    projector.matrix("mm.input_projection", width, WIDTH, gain=8)
    return projector


def qwen_projector(path: Path, has_deep_stack: bool = False) -> Projector:
    """A row for each 8 by 8 pixels, on a grid. Its heads of 40 are left to the engine."""
    width = 80
    projector = Projector(path, width, 8 * PATCH, {"projector_type": "qwen3vl_merger"})
    second_frame = projector.random.normal(0, 0.2, (width, 3, PATCH, PATCH))
    projector.exact("v.patch_embd.weight.1", second_frame)
    for _, at in projector.blocks():
        projector.linear(f"v.{at}attn_qkv", 3 * width, width)
    projector.linear("mm.0", 4 * width, 4 * width)
    projector.linear("mm.2", WIDTH, 4 * width)
    if has_deep_stack:
        projector.layer_norm("v.deepstack.0.norm", 4 * width)
        projector.linear("v.deepstack.0.fc1", 4 * width, 4 * width)
        projector.linear("v.deepstack.0.fc2", WIDTH, 4 * width)
    return projector


def qwen3vl(path: Path) -> Model:
    """Only attention. A picture's rows are twice as wide as a token's, and add to a later layer."""
    keys = {**heads(4, 2, 64), "rope.dimension_sections": [12, 10, 10, 0], "n_deepstack_layers": 1}
    model = Model(path, "qwen3vl", 2, keys)
    model.ends()
    for _, at in model.blocks():
        model.norms(at, "attn_norm", "ffn_norm")
        model.norms(at, "attn_q_norm", "attn_k_norm", width=64)
        model.attention(at, 4, 2, 64)
        model.feed_forward(at)
    return model


Writer = Callable[[Path], Model]
KINDS: dict[str, tuple[Writer, Writer]] = {
    "gemma": (lambda path: gemma4(path, "wfwf", window=96, shared=0), gemma_projector),
    "qwen": (qwen3vl, lambda path: qwen_projector(path, has_deep_stack=True)),
    "qwen-hybrid": (qwen35, qwen_projector),
}

if __name__ == "__main__":
    name, folder = sys.argv[1:]
    for write, file in zip(KINDS[name], ["tiny-F16.gguf", "mmproj-F16.gguf"], strict=True):
        write(Path(folder) / file).write()
