"""Turns samples into the tables of the README and the performance page, leaving the prose alone."""

import os
import re
import statistics
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from .lab import ROOT, Lab, Samples
from .servers import PEER_SETTINGS, SLOTS
from .speed import PASS_WIDTHS, SHORT, SUBJECTS

PAGES = [ROOT / "README.md", ROOT / "docs/performance.md"]
MEASURES = {
    "prefill": "Cold prefill",
    "turn": "Resumed turn",
    "short": f"Decode at {SHORT}",
    "long": "Decode at full length",
    "streams": f"{SLOTS} streams",
    "save": "Durable save",
}
HEADLINES = ["prefill", "turn", "short", "save"]

Row = list[str]


def missing(results: dict[str, Samples]) -> list[str]:
    last_keys = {name: f"{name}/streams" for name in SUBJECTS} | {"passes": "passes"}
    return [name for name, key in last_keys.items() if key not in results]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def table(header: Row, rows: Iterable[Row]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def by_model(header: Row, cells: Callable[[str], Row]) -> str:
    rows = ([subject.title, *cells(name)] for name, subject in SUBJECTS.items())
    return table(["Model", *header], rows)


@dataclass
class Figures:
    results: dict[str, Samples]

    def median(self, key: str, label: str) -> float:
        return statistics.median(self.results[key][label])

    def ms(self, key: str, label: str) -> str:
        return figure(1000 * self.median(key, label))

    def best(self, key: str) -> str:
        """The fastest setting of any peer."""
        settings = (setting for setting in PEER_SETTINGS if setting in self.results[key])
        return min(settings, key=lambda setting: self.median(key, setting))

    def speed(self, key: str) -> str:
        return figure(self.median(key, self.best(key)) / self.median(key, "snapserve"))

    def headline(self) -> str:
        header = [MEASURES[measure] for measure in HEADLINES]
        return by_model(header, lambda name: [self.speed(f"{name}/{it}") for it in HEADLINES])

    def times(self) -> str:
        def cell(key: str) -> str:
            best = self.best(key)
            peer = "ik" if best.startswith("ik") else "llama"
            return (
                f"{self.ms(key, 'snapserve')}, {self.ms(key, best)} {peer}: **{self.speed(key)}**"
            )

        def cells(name: str) -> Row:
            return [f"{SUBJECTS[name].length:,}", *(cell(f"{name}/{it}") for it in MEASURES)]

        return by_model(["Tokens", *MEASURES.values()], cells)

    def tiers(self) -> str:
        def cells(name: str) -> Row:
            save = f"{name}/save"
            turns = (self.ms(f"{name}/turn", tier) for tier in ("resident", "snapserve", "disk"))
            sides = "snapserve", self.best(save)
            return [*turns, *(figure(self.median(save, f"{side}/bytes") / 1e6) for side in sides)]

        return by_model(["Resident", "RAM", "Disk", "MB for a saved turn", "The peer's MB"], cells)

    def passes(self) -> str:
        widths = [str(width) for width in PASS_WIDTHS]
        ratios = (self.median("passes", it) / self.median("passes", "1") for it in widths)
        rows = [
            ["Milliseconds", *(self.ms("passes", it) for it in widths)],
            ["Against one token", *map(figure, ratios)],
        ]
        return table(["Tokens in the pass", *widths], rows)


def machine(lab: Lab) -> str:
    def version(binary: Path) -> str:
        done = subprocess.run([binary, "--version"], capture_output=True, text=True, check=True)
        lines = (done.stdout + done.stderr).splitlines()
        return next(it for it in lines if re.search(r"\d\.\d", it)).removeprefix("version: ")

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    peer = f", beside llama-server {version(lab.llama_server)}" if lab.llama_server else ""
    return (
        f"Measured on {os.cpu_count()} cores ({cpu[1] if cpu else os.uname().machine}) with "
        f"{lab.threads} threads{peer}."
    )


def write(results: dict[str, Samples], lab: Lab) -> None:
    """Fills each `<!-- NAME -->` to `<!-- end -->` of the pages."""
    figures = Figures(results)

    def fill(block: re.Match[str]) -> str:
        text = machine(lab) if block[1] == "machine" else getattr(figures, block[1])()
        return f"<!-- {block[1]} -->\n{text}\n<!-- end -->"

    for page in PAGES:
        page.write_text(
            re.sub(r"<!-- (\w+) -->.*?<!-- end -->", fill, page.read_text(), flags=re.S)
        )
