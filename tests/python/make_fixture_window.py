"""How tests/fixtures/window was made: `make_fixture_window.py SNAPSERVE NEW_FOLDER`, by 0.2.0.

That folder is never made again. Its export has checkpoints that each hold a whole window.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from architectures import VOCAB, Model

sys.path.insert(0, str(Path(__file__).parents[2]))
from bench.servers import Ours

WIDTH = 32


def write_model(path: Path) -> None:
    keys = {"embedding_length": WIDTH, "feed_forward_length": WIDTH, "attention.sliding_window": 16}
    keys |= {f"attention.{name}": 1 for name in ("head_count", "head_count_kv")}
    model = Model(path, "gemma3", 6, keys)
    model.matrix("token_embd", VOCAB, WIDTH)
    model.norms("", "output_norm", width=WIDTH)
    for _, at in model.blocks():
        for name in "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down":
            model.matrix(f"{at}{name}", WIDTH, WIDTH)
        norms = "attn", "attn_q", "attn_k", "post_attention", "ffn", "post_ffw"
        model.norms(at, *(f"{name}_norm" for name in norms), width=WIDTH)
    model.write()


def main(binary: Path, out: Path, scratch: Path) -> None:
    out.mkdir()
    write_model(out / "model.gguf")
    server = Ours(binary, str(out / "model.gguf"), 1, scratch / "store", scratch / "cache")
    server.start()
    server.complete("c", list(range(40, 80)), 40, 8, 0)
    with server.request("/export_snapshot", {"conversation_id": "c"}) as response:
        (out / "c.export").write_bytes(response.read())
    server.stop()


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(folder))
