"""Reads launch lines with SGLang's own parser: a JSON list on stdin, their settings on stdout."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

SETTINGS = [
    "enable_memory_saver",
    "enable_forward_pass_metrics",
    "enable_weights_cpu_backup",
    "host",
    "api_key",
    "admin_api_key",
    "max_total_tokens",
    "disable_radix_cache",
]


def parse(launch: dict[str, Any], folder: Path) -> dict[str, object]:
    from sglang.srt.server_args import prepare_server_args

    arguments = launch["arguments"]
    # The server removed the file once it had been read.
    config = folder / "config.yaml"
    config.write_text(launch["config"])
    arguments[arguments.index("--config") + 1] = str(config)
    parsed = prepare_server_args(arguments)
    return {name: getattr(parsed, name) for name in SETTINGS}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        settings = [parse(launch, Path(folder)) for launch in json.load(sys.stdin)]
    json.dump(settings, sys.stdout)
