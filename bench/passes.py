"""Reads a server's trace of forward passes, to tell the model's time from the server's own."""

import json
import os
from pathlib import Path

from .process import Failure
from .servers import Ours


class Passes:
    """Make it before the server starts, and start that with `--fpm-trace`."""

    def __init__(self, server: Ours, folder: Path) -> None:
        publisher = {"DYN_FPM_OUTPUT_PATH": str(folder), "DYN_FORWARDPASS_METRIC_PORT": "0"}
        server.environment = os.environ | publisher
        self.folder, self.position = folder, 0

    def new_lines(self) -> list[bytes]:
        with next(self.folder.iterdir()).open("rb") as trace:
            trace.seek(self.position)
            lines = trace.readlines()
            self.position = trace.tell()
        return lines

    def seconds(self) -> float:
        """Of the passes since the last read."""
        seconds = sum(float(json.loads(line)["wall_time"]) for line in self.new_lines())
        if not seconds:
            raise Failure("the trace has no forward pass of this request")
        return seconds
