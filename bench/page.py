"""Turns samples into the tables of docs/performance.md. It leaves the prose alone."""

import os
import re
import statistics
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from . import plot, speed
from .experiments import ALONE, LENGTH, LENGTHS, SHARED, STORE_SIZES
from .fleet import STORES
from .growth import MIB, RAM_TIER_BYTES
from .lab import ROOT, Lab, Samples
from .servers import PEER_SETTINGS

PAGE = ROOT / "docs/performance.md"
TIERS = ["resident", "ram", "disk", "cold"]
# Each row of `speed`: its title, and how many times as fast as llama-server it should be.
PASSES: dict[str, tuple[str, float]] = {
    "prefill": ("Cold prefill of {}", 2),
    "turn": ("Restore and first token at {}", 2.5),
    "short": (f"Decode at {speed.SHORT}", 1.1),
    "long": ("Decode at {}", 1),
    "streams": ("Four streams at {}", 1),
}

Row = list[str]


def missing(results: dict[str, Samples]) -> list[str]:
    last_key = {model: f"{model}/{LENGTHS[-1]}/save" for model in ("smollm2", "hybrid")}
    last_key |= {name: f"{name}/streams" for name in speed.MODELS}
    return [name for name in [*SHARED, *ALONE] if last_key.get(name, name) not in results]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def table(header: Row, rows: Iterable[Row]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def at_least(measure: str, value: float, aim: float, unit: str = "×") -> Row:
    return [measure, figure(value) + unit, f"at least {aim}{unit}", verdict(value >= aim)]


def at_most(measure: str, value: float, aim: float, unit: str = "×") -> Row:
    return [measure, figure(value) + unit, f"at most {aim}{unit}", verdict(value <= aim)]


def verdict(met: bool) -> str:
    return "yes" if met else "**no**"


@dataclass
class Figures:
    results: dict[str, Samples]

    def median(self, key: str, label: str) -> float:
        return statistics.median(self.results[key][label])

    def ratio(self, key: str, label: str, base: str) -> float:
        return self.median(key, label) / self.median(key, base)

    def ms(self, key: str, label: str) -> str:
        return figure(1000 * self.median(key, label)) if label in self.results[key] else ""

    def p99(self, label: str) -> float:
        return statistics.quantiles(self.results["gaps"][label], n=100)[98]

    def cases(self) -> Iterator[tuple[str, int, str]]:
        """Each model and length, and how its keys begin."""
        for length in sorted([*LENGTHS, LENGTH]):
            yield "SmolLM2", length, "" if length == LENGTH else f"smollm2/{length}/"
        for length in LENGTHS:
            yield "Hybrid", length, f"hybrid/{length}/"

    def best(self, key: str) -> str:
        """llama-server's fastest setting."""
        return min(PEER_SETTINGS, key=lambda setting: self.median(key, setting))

    def passes(self) -> str:
        def row(name: str, measure: str) -> Row:
            (model, length), key = speed.MODELS[name], f"{name}/{measure}"
            (title, aim), best = PASSES[measure], self.best(key)
            cells = [model, title.format(f"{length:,}"), self.ms(key, "snapserve")]
            cells += [f"{self.ms(key, best)} ({best})"]
            cells += at_least(
                "", self.ratio(key, best, "snapserve"), 1 if "hybrid" in name else aim
            )[1:]
            shares = (f"{self.ratio(key, 'limit', side):.0%}" for side in ("snapserve", best))
            return [*cells, self.ms(key, "limit"), ", ".join(shares)]

        header = ["Model", "Measure", "snapserve", "llama-server", "Speed", "Aim", "Met"]
        rows = (row(name, measure) for name in speed.MODELS for measure in PASSES)
        return table([*header, "Limit", "Shares of the limit"], rows)

    def peaks(self) -> str:
        def row(name: str) -> Row:
            peaks = self.results[f"{name}/peaks"].values()
            return [speed.MODELS[name][0], *(figure(peak / 1e9) for [peak] in peaks)]

        header = ["Measured before", "GFLOPS", "Billions of 8-bit operations a second", "GB/s"]
        return table(header, map(row, speed.MODELS))

    def aims(self) -> str:
        ratio, (few, many) = self.ratio, STORE_SIZES
        sixteen = min(ratio("sixteen", "snapserve", setting) for setting in PEER_SETTINGS)
        memory = [bytes / MIB for bytes in self.results["memory"]["beyond budget"]]
        gap = self.p99("restores") / self.p99("alone")
        start = self.median("scale", f"{many}/start") - self.median("scale", "0/start")
        rows = []
        for tier, name, aim in ("ram", "RAM", 1.1), ("disk", "disk", 1.25):
            value = ratio("turn", f"snapserve/{tier}", "snapserve/resident")
            rows.append(
                at_most(f"A resumed turn from {name}: time against our resident one", value, aim)
            )
        rows += [
            at_least("Durable save: speed", ratio("save", "default", "snapserve"), 10),
            at_least(
                "Durable save: fewer bytes", ratio("save", "default/bytes", "snapserve/bytes"), 50
            ),
            at_most(
                "Restore alone: time against a `memcpy`", ratio("restore", "snapserve", "memcpy"), 3
            ),
            at_least(
                "Regenerate on the hybrid: speed", ratio("regenerate", "default", "snapserve"), 20
            ),
            at_least("Sixteen conversations: speed", sixteen, 1.5),
            at_most("99th-percentile token gap: beside restores and saves, against alone", gap, 2),
            at_most("Server memory beyond the RAM tier's budget", max(memory), 64, " MiB"),
        ]
        for action, name in ("listing", "List"), ("restore", "Restore"), ("save", "Save"):
            value = ratio("scale", f"{many}/{action}", f"{few}/{action}")
            rows.append(at_most(f"{name}: time at {many:,} snapshots against {few:,}", value, 2))
        rows.append(at_most(f"Start at {many:,} snapshots: later than empty", start, 2, " s"))
        return table(["Measure", "Result", "Aim", "Met"], rows)

    def turns(self) -> str:
        labels = [f"snapserve/{tier}" for tier in TIERS]
        labels += [f"default/{tier}" for tier in TIERS if tier != "ram"]
        labels += [f"{setting}/disk" for setting in PEER_SETTINGS if setting != "default"]
        return table(
            ["Model", "Tokens", *(label.replace("/", ", ") for label in labels)],
            (
                [model, f"{length:,}", *(self.ms(f"{key}turn", label) for label in labels)]
                for model, length, key in self.cases()
            ),
        )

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
            (f"Cold prefill, {model}, {length:,} tokens (s)", f"{key}prefill")
            for model, length, key in self.cases()
        ]
        measures += [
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
        names = {"alone": "Nothing", "restores": "Restores and saves", "turns": "Whole turns"}
        rows = (
            [name, self.ms("gaps", it), figure(1000 * self.p99(it))] for it, name in names.items()
        )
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
