"""Turns samples into the tables of docs/performance.md. It leaves the prose alone."""

import os
import re
import statistics
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from . import plot, speed
from .experiments import FOR_THE_PAGE, LADDERS, STORE_SIZES
from .fleet import STORES
from .growth import MIB, RAM_TIER_BYTES
from .lab import ROOT, Lab, Samples
from .servers import PEER_SETTINGS

PAGE = ROOT / "docs/performance.md"
TIERS = ["resident", "ram", "disk", "cold"]
PASSES = {
    "prefill": "Cold prefill of {}",
    "turn": "Restore and first token at {}",
    "short": f"Decode at {speed.SHORT}",
    "long": "Decode at {}",
    "streams": "Four streams at {}",
}

Row = list[str]


def missing(results: dict[str, Samples]) -> list[str]:
    last_key = {name: f"{name}/{lengths[-1]}/save" for name, (_, lengths) in LADDERS.items()}
    last_key |= {name: f"{name}/streams" for name in speed.MODELS}
    return [name for name in FOR_THE_PAGE if last_key.get(name, name) not in results]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def table(header: Row, rows: Iterable[Row]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


@dataclass
class Figures:
    results: dict[str, Samples]

    def median(self, key: str, label: str) -> float:
        return statistics.median(self.results[key][label])

    def ratio(self, key: str, label: str, base: str) -> float:
        return self.median(key, label) / self.median(key, base)

    def ms(self, key: str, label: str) -> str:
        return figure(1000 * self.median(key, label)) if label in self.results[key] else ""

    def against_resident(self, key: str, tier: str) -> str:
        """The median of each round's own ratio, since the machine's speed drifts between rounds."""
        times, resident = (self.results[key][f"snapserve/{it}"] for it in (tier, "resident"))
        ratios = (time / base for time, base in zip(times, resident, strict=True))
        return f"{figure(statistics.median(ratios))}×"

    def cases(self) -> Iterator[tuple[str, int, str]]:
        """Each model and length, and how its keys begin."""
        for name, (model, lengths) in LADDERS.items():
            yield from ((model, length, f"{name}/{length}/") for length in lengths)

    def best(self, key: str) -> str:
        """llama-server's fastest setting."""
        return min(PEER_SETTINGS, key=lambda setting: self.median(key, setting))

    def passes(self) -> str:
        def row(name: str, measure: str) -> Row:
            (model, length), key = speed.MODELS[name], f"{name}/{measure}"
            best = self.best(key)
            cells = [model, PASSES[measure].format(f"{length:,}"), self.ms(key, "snapserve")]
            cells += [
                f"{self.ms(key, best)} ({best})",
                f"{self.ratio(key, best, 'snapserve'):.2f}×",
            ]
            shares = (f"{self.ratio(key, 'limit', side):.0%}" for side in ("snapserve", best))
            return [*cells, self.ms(key, "limit"), ", ".join(shares)]

        header = ["Model", "Measure", "snapserve", "llama-server", "Speed"]
        rows = (row(name, measure) for name in speed.MODELS for measure in PASSES)
        return table([*header, "Limit", "Shares of the limit"], rows)

    def peaks(self) -> str:
        def row(name: str) -> Row:
            peaks = self.results[f"{name}/peaks"].values()
            return [speed.MODELS[name][0], *(figure(peak / 1e9) for [peak] in peaks)]

        header = ["Measured before", "GFLOPS", "Billions of 8-bit operations a second", "GB/s"]
        return table(header, map(row, speed.MODELS))

    def turns(self) -> str:
        def row(model: str, length: int, key: str) -> Row:
            key = f"{key}turn"
            cells = [model, f"{length:,}", *(self.ms(key, f"snapserve/{tier}") for tier in TIERS)]
            cells += [self.against_resident(key, tier) for tier in ("ram", "disk")]
            return cells + [self.ms(key, f"{setting}/disk") for setting in ("default", "unfused")]

        header = ["Model", "Tokens", "Resident", "RAM", "Disk", "Cold", "RAM to resident"]
        header += ["Disk to resident", "llama-server, default", "llama-server, unfused"]
        return table(header, (row(*case) for case in self.cases()))

    def transfers(self) -> str:
        def row(model: str, length: int, key: str) -> Row:
            save, restore, sides = f"{key}save", f"{key}restore", ["snapserve", "default"]
            cells = [model, f"{length:,}", *(self.ms(save, side) for side in sides)]
            cells += [figure(self.median(save, f"{side}/bytes") / 1e6) for side in sides]
            return cells + [self.ms(restore, side) for side in [*sides, "memcpy"]]

        header = ["Model", "Tokens", "Save, snapserve", "Save, default"]
        header += ["MB, snapserve", "MB, default", "Restore, snapserve", "Restore, default"]
        return table([*header, "`memcpy`"], (row(*case) for case in self.cases()))

    def throughput(self) -> str:
        sides = ["snapserve", *PEER_SETTINGS]
        measures = [
            ("Regenerate on the hybrid after a restart (s)", "regenerate"),
            ("Sixteen conversations (turns/s)", "sixteen"),
        ]

        def cell(key: str, side: str) -> str:
            return figure(self.median(key, side)) if side in self.results[key] else ""

        rows = [[name, *(cell(key, side) for side in sides)] for name, key in measures]
        counts = (self.results["regenerate"].get(f"{side}/tokens") for side in sides)
        rows.insert(
            -1, ["Tokens computed for that", *(f"{it[0]:,}" if it else "" for it in counts)]
        )
        return table(["Measure", *sides], rows)

    def gaps(self) -> str:
        def p99(label: str) -> float:
            return statistics.quantiles(self.results["gaps"][label], n=100)[98]

        names = {"alone": "Nothing", "restores": "Restores and saves", "turns": "Whole turns"}
        rows = ([name, self.ms("gaps", it), figure(1000 * p99(it))] for it, name in names.items())
        return table(["Beside the stream", "Median", "99th percentile"], rows)

    def scale(self) -> str:
        def row(count: int) -> Row:
            actions = ["listing", "restore", "save", "start"]
            memory = self.results["scale"].get(f"{count}/memory")
            cells = [f"{count:,}", *(self.ms("scale", f"{count}/{it}") for it in actions)]
            return [*cells, figure(memory[0] / MIB) if memory else ""]

        header = ["Snapshots", "List 100", "Restore", "Save", "Start", "Server memory (MiB)"]
        return table(header, map(row, [0, *STORE_SIZES]))

    def fleet(self) -> str:
        def row(store: str) -> Row:
            cells = [store.capitalize()]
            for action in "restore", "turn":
                label, base = f"{store}/{action}", f"{STORES[0]}/{action}"
                cells += [self.ms("fleet", label), f"{figure(self.ratio('fleet', label, base))}×"]
            return cells

        header = ["Store", "Restore", "Against disk", "Turn and save", "Against disk"]
        return table(header, map(row, STORES))

    def memory(self) -> str:
        pairs = zip(
            self.results["memory"]["store"], self.results["memory"]["beyond budget"], strict=True
        )
        rows = ([figure(store / MIB), figure((own + RAM_TIER_BYTES) / MIB)] for store, own in pairs)
        return table(["Store (MiB)", "Server memory with the RAM tier (MiB)"], rows)


def machine(lab: Lab) -> str:
    def version(binary: Path) -> str:
        done = subprocess.run([binary, "--version"], capture_output=True, text=True, check=True)
        return next(
            it for it in (done.stdout + done.stderr).splitlines() if re.search(r"\d\.\d", it)
        )

    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"Measured on {os.cpu_count()} cores ({cpu[1] if cpu else os.uname().machine}) with "
        f"{lab.threads} threads: {version(lab.snapserve)}, and llama-server "
        f"{version(lab.llama_server).removeprefix('version: ')}."
    )


def write(results: dict[str, Samples], lab: Lab) -> None:
    """Fills each `<!-- NAME -->` to `<!-- end -->` of the page."""
    figures = Figures(results)

    def fill(block: re.Match[str]) -> str:
        text = machine(lab) if block[1] == "machine" else getattr(figures, block[1])()
        return f"<!-- {block[1]} -->\n{text}\n<!-- end -->"

    PAGE.write_text(re.sub(r"<!-- (\w+) -->.*?<!-- end -->", fill, PAGE.read_text(), flags=re.S))
    curves: plot.Curves = {}
    for model, length, key in figures.cases():
        for label in results[f"{key}turn"]:
            point = length, 1000 * figures.median(f"{key}turn", label)
            curves.setdefault(model, {}).setdefault(label, []).append(point)
    plot.draw(curves, PAGE.with_suffix(".svg"))
