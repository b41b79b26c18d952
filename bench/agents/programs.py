"""The three agents, and one of them at work in a home folder of its own."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ..process import PATIENCE_SECONDS, Failure, Json, Process
from . import chats
from .models import ANSWER
from .recorder import Exchange, Recorder

KEY = "a-key-for-this-check"
CONTEXT = 65_536
READ_NOTE = "cat note.txt"


@dataclass(frozen=True)
class Agent:
    name: str
    program: str
    # The arguments before a prompt, for a new session and for the latest one.
    start: list[str]
    resume: list[str]
    shell_call: Json
    as_chat: Callable[[Json], Json]
    server_flags: tuple[str, ...] = ()


AGENTS = [
    Agent(
        "Codex",
        "codex",
        ["exec"],
        ["exec", "resume", "--last"],
        {"name": "exec_command", "arguments": {"cmd": READ_NOTE}},
        chats.from_responses,
        ("--unstored-state", "disk"),
    ),
    Agent(
        "Claude Code",
        "claude",
        ["-p"],
        ["--continue", "-p"],
        {"name": "Bash", "arguments": {"command": READ_NOTE}},
        chats.from_messages,
    ),
    Agent(
        "OpenCode",
        "opencode",
        ["run"],
        ["run", "--continue"],
        {"name": "bash", "arguments": {"command": READ_NOTE}},
        chats.from_chat_completions,
    ),
]


class Workspace:
    def __init__(self, agent: Agent, snapserve: Path, server: Process, folder: Path) -> None:
        self.agent, self.snapserve, self.server, self.folder = agent, snapserve, server, folder
        self.recorder = Recorder(server)
        self.environment = {"PATH": os.environ["PATH"], "SNAPSERVE_API_KEY": KEY}
        for variable in "HOME", "TMPDIR":
            (folder / variable.lower()).mkdir()
            self.environment[variable] = str(folder / variable.lower())

    def project(self, name: str) -> Path:
        path = self.folder / "home" / name
        subprocess.run(["git", "init", "-q", path], env=self.environment, check=True)
        return path

    def ask(self, project: Path, arguments: list[str], prompt: str) -> list[Exchange]:
        """Runs the agent to its end. Returns its turns, without side requests such as titles."""
        self.recorder.exchanges.clear()
        command = [str(self.snapserve), "launch", self.agent.program, "--url", self.recorder.url]
        run = subprocess.run(
            [*command, *arguments, prompt],
            cwd=project,
            env=self.environment | {"PWD": str(project)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )
        for exchange in self.recorder.exchanges:
            if exchange.status != 200:
                raise Failure(f"{exchange.path} gave {exchange.status}: {exchange.reply!r}")
        if run.returncode != 0 or ANSWER not in run.stdout:
            printed = (run.stdout + run.stderr)[-2000:]
            raise Failure(f"{self.agent.name} gave no answer (status {run.returncode}):\n{printed}")
        return [exchange for exchange in self.recorder.exchanges if exchange.request.get("tools")]


@contextmanager
def workspace(agent: Agent, snapserve: Path, model: Path, *flags: str) -> Iterator[Workspace]:
    with TemporaryDirectory() as name:
        folder = Path(name)
        command = [str(snapserve), "serve", "--model-path", str(model), "--api-key", KEY]
        command += ["--snapshot-dir", str(folder / "store"), "--context-length", str(CONTEXT)]
        command += ["--model-cache-dir", str(folder / "cache"), "--threads", "1"]
        server = Process("snapserve", [*command, *agent.server_flags, *flags], folder / "store")
        try:
            server.start()
            yield Workspace(agent, snapserve, server, folder)
        finally:
            server.stop()
