"""The task that each agent must complete, and the reuse that its prompts must get."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path
from tempfile import TemporaryDirectory

from ..process import Failure, Json, expect
from .models import ANSWER, TEMPLATE, write_caller
from .programs import KEY, Agent, Workspace, workspace

EXCESS_LIMIT = 100
LEAST_SHARE = 0.8


def complete_task(agent: Agent, snapserve: Path) -> None:
    """The agent runs the model's command, and sends back what only that command could tell it."""
    with TemporaryDirectory() as folder:
        model, note = Path(folder, "caller.gguf"), secrets.token_hex(8)
        write_caller(model, agent.shell_call)
        with workspace(agent, snapserve, model) as work:
            project = work.project("orchard")
            (project / "note.txt").write_text(note)
            turns = work.ask(project, agent.start, "Read the note.")
    has_note = [note in json.dumps(turn.request) for turn in turns]
    expect(f"whether each of {agent.name}'s requests holds the note", has_note, [False, True])
    first, second = (turn.reuse for turn in turns)
    first_prompt = first["reused_tokens"] + first["computed_tokens"]
    if second["miss_reason"] or second["reused_tokens"] <= first_prompt:
        raise Failure(f"{agent.name}'s call was not reused with its result: {first}, {second}")


@dataclass
class Figure:
    reused: int
    computed: int
    # The tokens from the first that no earlier prompt and reply had in that place.
    changed: int

    @property
    def prompt(self) -> int:
        return self.reused + self.computed

    @property
    def excess(self) -> int:
        return self.computed - self.changed

    @property
    def share(self) -> float:
        """Of the tokens that still match, those that were reused."""
        return self.reused / (self.prompt - self.changed)


class Meter:
    def __init__(self, work: Workspace) -> None:
        self.work = work
        self.earlier: list[list[int]] = [[]]

    def tokens(self, chat: Json) -> list[int]:
        return list(self.work.server.call("/tokenize_chat", chat, KEY)["token_ids"])

    def measure(self, project: Path, arguments: list[str], prompt: str) -> Figure:
        turns = self.work.ask(project, arguments, prompt)
        expect("the number of requests for one answer", len(turns), 1)
        chat, reuse = self.work.agent.as_chat(turns[0].request), turns[0].reuse
        tokens = self.tokens(chat)
        matching = max(len(commonprefix([tokens, earlier])) for earlier in self.earlier)
        answered = [*chat["messages"], {"role": "assistant", "content": ANSWER}]
        self.earlier += [self.tokens(chat | {"messages": answered, "add_generation_prompt": False})]
        figure = Figure(reuse["reused_tokens"], reuse["computed_tokens"], len(tokens) - matching)
        # The server adds a few words to a namespace's tools.
        if abs(len(tokens) - figure.prompt) > figure.prompt / 50:
            raise Failure(f"the prompt has {figure.prompt} tokens, and as a chat {len(tokens)}")
        return figure


def measure_reuse(agent: Agent, snapserve: Path, model: Path) -> Iterator[tuple[str, Figure, bool]]:
    """Each step, its figure, and whether that meets the step's aim."""
    with workspace(agent, snapserve, model, "--chat-template", str(TEMPLATE)) as work:
        meter, project = Meter(work), work.project("orchard")
        figure = meter.measure(project, agent.start, "Describe this project.")
        yield "First turn", figure, figure.reused < EXCESS_LIMIT
        figure = meter.measure(project, agent.resume, "Now list its tests.")
        yield "Second turn", figure, figure.excess < EXCESS_LIMIT
        work.server.start()
        figure = meter.measure(project, agent.resume, "Which of them is the slowest?")
        yield "After a restart", figure, figure.excess < EXCESS_LIMIT
        figure = meter.measure(project, agent.start, "Find the oldest file.")
        yield "New session", figure, figure.excess < EXCESS_LIMIT
        figure = meter.measure(work.project("harbour"), agent.start, "Count the lines of code.")
        yield "Another folder", figure, figure.share >= LEAST_SHARE
