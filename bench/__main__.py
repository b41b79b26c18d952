"""Runs the experiments, keeps their samples, and rewrites the manual's figures from them."""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

from . import experiments, page
from .lab import DEV_CACHE, SNAPSERVE, Lab, Samples
from .process import Failure, program


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "llama_server", nargs="?", type=program, help="built natively, as docs/performance.md says"
    )
    parser.add_argument("ik_server", nargs="?", type=program, help="that of ik_llama.cpp")
    parser.add_argument("--snapserve", type=program, default=SNAPSERVE)
    parser.add_argument("--baseline", type=program, help="another snapserve, to compare with")
    parser.add_argument("--cgroup", type=Path, help="an empty one with a memory limit")
    parser.add_argument("--threads", type=int, default=2, help="for every server (default: 2)")
    parser.add_argument(
        "--folder",
        type=Path,
        default=DEV_CACHE / "bench",
        help="for models, stores and samples: about 15 GB on the disk to be measured",
    )
    parser.add_argument(
        "--only",
        nargs="*",
        choices=experiments.NAMES,
        default=list(experiments.FOR_THE_PAGE),
        help="run these, and keep the other figures of the last run",
    )
    given = parser.parse_args()
    if not given.llama_server and set(given.only) & set(experiments.FOR_THE_PAGE):
        parser.error("these experiments need the path of llama-server")
    if "baseline" in given.only and not given.baseline:
        parser.error("--only baseline needs --baseline")
    return given


def main() -> None:
    given, began = arguments(), time.monotonic()
    lab = Lab(
        snapserve=given.snapserve,
        llama_server=given.llama_server,
        ik_server=given.ik_server,
        baseline=given.baseline,
        cgroup=given.cgroup,
        threads=given.threads,
        cache=given.folder / "models",
        scratch=given.folder / "stores",
    )
    record = given.folder / "samples.json"
    results: dict[str, Samples] = json.loads(record.read_text()) if record.exists() else {}
    for key, samples in experiments.run(lab, given.only):
        results[key] = samples
        record.write_text(json.dumps(results))
        medians = (f"{label} {statistics.median(it):.4g}" for label, it in samples.items())
        print(f"[{time.monotonic() - began:4.0f} s] {key}: {', '.join(medians)}", flush=True)
    if given.only and set(given.only) <= set(experiments.PRINTED):
        return
    if missing := page.missing(results):
        print(f"The manual is unchanged, because these have never run: {' '.join(missing)}")
    else:
        page.write(results, lab)


try:
    main()
except Failure as failure:
    sys.exit(f"bench: {failure}")
