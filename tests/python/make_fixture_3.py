"""How tests/fixtures/format-3 was made: `make_fixture_3.py SNAPSERVE NEW_FOLDER`.

That folder is never made again. Its tree has format-1's hybrid model, tenants and keys. Its
pictures have a model of their own, whose sliding window is stored as spans.
"""

import base64
import io
import re
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from architectures import Type
from make_fixture import ADMIN, TENANT, Json, Maker, Recorder, Server, seaweed, user
from make_fixture_window import WIDTH, write_model
from PIL import Image
from seeing import PATCH, Projector

FIRST = Path(__file__).parents[1] / "fixtures/format-1"
TREE: Json = {"conversation_id": "tree"}
SEEN: Json = {"conversation_id": "seen"}
# More than a page of a ledger holds.
TURNS = 36


def grow_tree(server: Server) -> None:
    """Most turns get no checkpoint, as their replay is short."""
    server.say([user("Turn 1")], **TREE)
    for number in range(2, TURNS + 1):
        server.say([user(f"Turn {number}")], history="append", **TREE)
        if number == 3:
            server.post("/save_snapshot", snapshot_id="kept", metadata={"step": 3}, **TREE)
    server.post("/fork_snapshot", turn_number=3, to_branch_name="side", **TREE)
    server.say([user("Aside")], history="append", branch_name="side", **TREE)
    server.post("/delete_snapshot", turn_number=5, **TREE)
    server.post("/restore_snapshot", turn_number=3, **TREE)
    server.say([user("Another beginning")], history="full", **TREE)
    server.http.headers["idempotency-key"] = "turn"
    server.say([user("Once")], history="append", **TREE)
    del server.http.headers["idempotency-key"]
    server.say([user("A tenant's own")], TENANT, **TREE)


def record_tree(to: Recorder, is_whole_store: bool) -> None:
    to.read("/list_turns", "turns", **TREE)
    to.read("/get_messages", "messages", **TREE)
    to.read("/get_messages", "messages", turn_number=TURNS, **TREE)
    to.read("/get_snapshot_info", "metadata", snapshot_id="kept", **TREE)
    if is_whole_store:
        to.read("/list_snapshots", "snapshots", **TREE)
        to.read("/get_messages", "messages", TENANT, **TREE)
    to.chat([], history="append", **TREE)
    to.restore(snapshot_id="kept", **TREE)
    to.restore(branch_name="side", **TREE)


def write_projector(path: Path) -> None:
    keys = {"projector_type": "gemma3", "vision.projector.scale_factor": 2}
    projector = Projector(path, WIDTH, 8 * PATCH, keys | {"vision.projection_dim": WIDTH})
    for _, at in projector.blocks():
        for part in "qkv":
            projector.linear(f"v.{at}attn_{part}", WIDTH, WIDTH)
    projector.norms("mm.", "soft_emb_norm", width=WIDTH)
    projector.matrix("mm.input_projection", WIDTH, WIDTH, gain=8, kind=Type.F16)
    projector.write()


def show_picture(server: Server) -> None:
    file = io.BytesIO()
    Image.linear_gradient("L").resize((24, 16)).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "This?"}]
    server.say([{"role": "user", "content": parts}], **SEEN)
    server.post("/save_snapshot", **SEEN)
    server.say([user("And then?")], history="append", **SEEN)


def record_picture(to: Recorder) -> None:
    to.read("/list_turns", "turns", **SEEN)
    to.read("/get_messages", "messages", **SEEN)
    to.chat([], history="append", **SEEN)
    to.restore(turn_number=1, **SEEN)


def keep_folder(store: Path, to: Path) -> Path:
    """Gives a copy, from which answers may be recorded."""
    shutil.copytree(store, to, ignore=shutil.ignore_patterns("ballast", "lock", "index.sqlite-*"))
    return Path(shutil.copytree(to, store.with_name(f"{store.name}-copy")))


def make_tree(maker: Maker, out: Path, scratch: Path) -> None:
    with maker.serve(scratch / "plain") as server:
        grow_tree(server)
    with maker.serve(keep_folder(scratch / "plain", out / "plain")) as server:
        (out / "tree.export").write_bytes(server.send("/export_snapshot", **TREE).content)
        record_tree(Recorder(server, out / "plain.jsonl"), is_whole_store=True)
    with maker.serve(scratch / "imported") as server:
        file = (out / "tree.export").read_bytes()
        headers = {"authorization": f"Bearer {ADMIN}"}
        server.http.post("/import_snapshot", content=file, headers=headers).raise_for_status()
        record_tree(Recorder(server, out / "export.jsonl"), is_whole_store=False)


def make_bucket(maker: Maker, out: Path, scratch: Path) -> None:
    flags = ["--snapshot-remote", "s3://fixture", "--encryption-key-file", FIRST / "keys"]
    with seaweed(scratch / "seaweed") as s3:
        maker.environment |= {"AWS_ENDPOINT_URL": str(s3.base_url), "AWS_SKIP_SIGNATURE": "true"}
        with maker.serve(scratch / "writer", *flags) as server:
            grow_tree(server)
        for path in re.findall(r"<Key>(.*?)</Key>", s3.get("/fixture?list-type=2").text):
            file = out / "bucket" / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(s3.get(f"/fixture/{path}").raise_for_status().content)
        with maker.serve(scratch / "reader", *flags) as server:
            record_tree(Recorder(server, out / "bucket.jsonl"), is_whole_store=True)


def make_pictures(maker: Maker, out: Path, scratch: Path) -> None:
    folder = out / "seeing"
    folder.mkdir()
    maker.model = folder / "model.gguf"
    write_model(maker.model)
    write_projector(folder / "mmproj.gguf")
    with maker.serve(scratch / "pictures") as server:
        show_picture(server)
    with maker.serve(keep_folder(scratch / "pictures", out / "pictures")) as server:
        (out / "seen.export").write_bytes(server.send("/export_snapshot", **SEEN).content)
        record_picture(Recorder(server, out / "pictures.jsonl"))


if __name__ == "__main__":
    binary, new_folder = (Path(argument).resolve() for argument in sys.argv[1:])
    new_folder.mkdir()
    with TemporaryDirectory() as temporary:
        for make in (make_tree, make_bucket, make_pictures):
            make(Maker(binary, FIRST, Path(temporary)), new_folder, Path(temporary))
