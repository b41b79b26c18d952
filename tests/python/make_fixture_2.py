"""How tests/fixtures/format-2 was made: `make_fixture_2.py SNAPSERVE NEW_FOLDER`.

That folder is never made again. It holds a bucket and one replica's folder, with each thing that
version 2 adds to a ledger. Its model and tenants are those of format-1.
"""

import json
import re
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from make_fixture import Maker, seaweed, user, wait_for

FIRST = Path(__file__).parents[1] / "fixtures/format-1"
REMOTE = ["--snapshot-remote", "s3://fixture"]
AWAY = {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}


def main(binary: Path, out: Path, scratch: Path) -> None:
    maker, folder = Maker(binary, FIRST, scratch), scratch / "replica"
    out.mkdir()
    with seaweed(scratch / "seaweed") as s3:
        there = {"AWS_ENDPOINT_URL": str(s3.base_url), "AWS_SKIP_SIGNATURE": "true"}
        # A century ahead, as the first fixture is.
        there = maker.environment = maker.environment | there
        with maker.serve(folder, *REMOTE) as server:
            chats = {
                name: server.say([user(name)], conversation_id=name)
                for name in ("rival", "unsent", "unrecorded")
            }
            server.post("/v1/responses", input="Hi", max_output_tokens=2, conversation_id="owner")
            server.say([user("Hi")], conversation_id="keyed")
            server.http.headers["idempotency-key"] = "turn"
            server.say([user("Once")], conversation_id="keyed", history="append")
            server.http.headers["idempotency-key"] = "save"
            server.post("/save_snapshot", conversation_id="keyed", metadata={"step": 2})
            del server.http.headers["idempotency-key"]
            opened = server.post("/v1/conversations", metadata={"topic": "demo"})["id"]
            asked = server.post(
                "/v1/responses", input="Hi", max_output_tokens=2, conversation=opened
            )
            (out / "ids.json").write_text(json.dumps([opened, asked["id"]]))
            file = server.send("/export_snapshot", conversation_id="keyed").content
            (out / "keyed.export").write_bytes(file)
        with maker.serve(scratch / "other", *REMOTE) as server:
            server.say([*chats["rival"], user("The winner")], conversation_id="rival")

        # The kill comes before the pieces are written.
        maker.environment = there | AWAY
        with maker.serve(folder, *REMOTE) as server:
            server.say([*chats["rival"], user("The loser")], conversation_id="rival")
            server.process.kill()
        maker.environment = there
        with maker.serve(folder, *REMOTE) as server:
            listed = {"conversation_id": "rival"}
            wait_for(
                lambda: server.post("/list_snapshots", **listed)["snapshots"][-1]["branch_name"]
            )
            assert server.post("/list_snapshots", **listed)["snapshots"][-1]["tier"] == "none"

        maker.environment = there | AWAY
        with maker.serve(folder, *REMOTE) as server:
            server.say([*chats["unsent"], user("During the outage")], conversation_id="unsent")
            server.process.kill()
        with maker.serve(folder, *REMOTE, "--max-disk-gb", "0.0001") as server:
            server.say([*chats["unrecorded"], user("No room")], conversation_id="unrecorded")
            server.process.kill()

        for path in re.findall(r"<Key>(.*?)</Key>", s3.get("/fixture?list-type=2").text):
            file = out / "bucket" / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(s3.get(f"/fixture/{path}").raise_for_status().content)
    spare = shutil.ignore_patterns("ballast", "lock", "index.sqlite*")
    shutil.copytree(folder, out / "replica", ignore=spare)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]), Path(temporary))
