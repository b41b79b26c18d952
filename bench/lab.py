"""What the experiments share: models, servers, prompts, and the way that samples are taken."""

import itertools
import os
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from random import Random

from . import models
from .process import Failure
from .servers import IK_SETTINGS, LLAMA_SETTINGS, Conversation, Ours, Peer, Server, Tokens

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parent.parent
SNAPSERVE = str(ROOT / "target/release/snapserve")
DEV_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "snapserve-dev"

# After a reply of a hybrid, snapserve gets memory ready for the next checkpoints.
SETTLING_SECONDS = 0.3

# Samples by label, such as "default/disk". Seconds, unless the label names another unit.
Samples = dict[str, list[float]]
# Prepares what it must, and returns the figure.
Trial = Callable[[], float]


def timed(action: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def interleave(trials: dict[str, Trial], rounds: int, warm_up: int = 1) -> Samples:
    """Every round runs each trial once, starting one further along than the round before."""
    samples: Samples = defaultdict(list)
    labels = list(trials)
    for index in range(warm_up + rounds):
        first = index % len(labels)
        for label in labels[first:] + labels[:first]:
            samples[label].append(trials[label]())
            rest()
    return {label: samples[label][warm_up:] for label in labels}


def rest(seconds: float = 0.06) -> None:
    """What a server does behind its reply must not be charged to the next one."""
    time.sleep(seconds)


@dataclass
class Lab:
    snapserve: Path
    threads: int
    # Models stay here between runs.
    cache: Path
    # Emptied after each experiment.
    scratch: Path
    llama_server: Path | None = None
    ik_server: Path | None = None
    # Another snapserve binary, for the experiments that compare two.
    baseline: Path | None = None
    # An empty cgroup with a memory limit, for the experiment that needs one.
    cgroup: Path | None = None
    random: Random = field(default_factory=lambda: Random(0))
    calls: Iterator[int] = field(default_factory=itertools.count)
    running: ExitStack = field(default_factory=ExitStack)

    @contextmanager
    def experiment(self) -> Iterator[None]:
        shutil.rmtree(self.scratch, ignore_errors=True)
        with self.running:
            yield
        shutil.rmtree(self.scratch)

    def ours(self, model: Path | str, folder: str = "snapserve") -> Ours:
        server = Ours(self.snapserve, str(model), self.threads, self.scratch / folder, self.cache)
        self.running.callback(server.stop)
        return server

    def builds(self, model: Path) -> list[Ours]:
        """snapserve, and the baseline if there is one."""
        servers = [self.ours(model)]
        if self.baseline:
            servers.append(replace(self, snapserve=self.baseline).ours(model, "baseline"))
            servers[-1].name = "baseline"
        return servers

    def settings(self, with_ik: bool) -> list[str]:
        """Those of the peers that were given."""
        llama = LLAMA_SETTINGS if self.llama_server else {}
        return list(llama | (IK_SETTINGS if self.ik_server and with_ik else {}))

    def peer(self, model: Path, setting: str, context: int) -> Peer:
        binary = self.ik_server if setting in IK_SETTINGS else self.llama_server
        if not binary:
            raise Failure(f"the setting {setting} needs the path of its server")
        server = Peer(binary, model, self.threads, self.scratch / setting, setting, context)
        self.running.callback(server.stop)
        server.start()
        return server

    def ours_small(self, heads: int, folder: str = "snapserve") -> Ours:
        """On one thread: a second would only spin, on a core that the store needs."""
        return replace(self, threads=1).ours(self.small(heads), folder)

    def converted(self, model: str) -> Path:
        """The GGUF file that snapserve makes of a model on the hub, which every server can load."""
        folder = self.cache / model.replace("/", "--")
        server = replace(self, cache=folder).ours(model, "conversion")
        server.start()
        server.stop()
        return max(folder.glob("converted/*.gguf"), key=lambda path: path.stat().st_mtime)

    @cached_property
    def smollm2(self) -> Path:
        return self.converted(SMOLLM2)

    @property
    def smollm2_q4_k_m(self) -> Path:
        path = self.cache / "smollm2-1.7b-q4_k_m.gguf"
        if not path.exists():
            if not self.llama_server:
                raise Failure("this model needs llama-quantize, beside the llama-server given")
            source = self.converted("HuggingFaceTB/SmolLM2-1.7B-Instruct")
            unfinished = path.with_suffix(".partial")
            quantiser = self.llama_server.with_name("llama-quantize")
            subprocess.run(
                [quantiser, source, unfinished, "Q4_K_M"], check=True, capture_output=True
            )
            unfinished.rename(path)
        return path

    def written(self, name: str, write: Callable[[Path, Path], None]) -> Path:
        """A random-weight model. `write` gets its path, and that of its tokenizer's donor."""
        path = self.cache / f"{name}.gguf"
        if not path.exists():
            write(path, self.smollm2)
        return path

    @property
    def hybrid(self) -> Path:
        return self.written("granite-q4_k_m", partial(models.write_hybrid, mix=models.q4_k_m))

    @property
    def qwen35(self) -> Path:
        return self.written("qwen35-q4_k_m", models.write_qwen35)

    @property
    def qwen3(self) -> Path:
        return self.written("qwen3-iq4_xs", partial(models.write_qwen3, mix=models.iq4_xs))

    @property
    def experts(self) -> Path:
        return self.written("experts-mxfp4", models.write_experts)

    def tiny_hybrid(self, vocabulary: int = models.TINY.vocabulary) -> Path:
        shape = replace(models.TINY, vocabulary=vocabulary)
        return self.written(f"tiny-hybrid-{vocabulary}", partial(models.write_hybrid, shape=shape))

    def small(self, heads: int) -> Path:
        return self.written(f"small-{heads}", partial(models.write_small, heads=heads))

    def prose(self, words: int) -> str:
        return " ".join(self.random.choices((ROOT / "LICENSE").read_text().split(), k=words))

    def tokens(self, count: int, below: int = 20_000) -> Tokens:
        """Ordinary tokens. The first differs from call to call, so that no cache has it by luck."""
        ordinary = range(300, below)
        first = ordinary[next(self.calls) % len(ordinary)]
        return [first, *self.random.choices(ordinary, k=count - 1)]

    def branch(self, server: Server, start: Conversation, name: str) -> Conversation:
        """A saved copy. Its last token is new, as other branches have evaluated the old one."""
        server.fork(start.name, name)
        return Conversation(name, start.tokens[:-1] + self.tokens(1))
