"""`TrainingGuard` on drawn runs: does it harm clean ones, and does it save disturbed ones?

Each run is added to a file of results, so that a long job can be split and resumed.
"""

import argparse
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import common
import drawn_runs
import keras
import numpy as np

import keras_vanish as kv

TOLERANCE = 0.03
# Below this R^2 or accuracy, a run has not gone well even without the guard.
GOES_WELL = 0.5


def measure(kind, seed):
    run, guard = getattr(drawn_runs, kind)(seed), kv.callbacks.TrainingGuard(verbose=0)
    found = {"plain": drawn_runs.score(run), "guarded": drawn_runs.score(run, guard)}
    found["twin"] = (
        drawn_runs.score(replace(run, disturbance=None)) if run.disturbance else found["plain"]
    )
    actions = sorted({event.action for event in guard.events})
    return {"kind": kind, "seed": seed, "disturbance": run.disturbance, "actions": actions, **found}


def report_clean(results):
    good = [run for run in results if run["twin"] >= GOES_WELL]
    common.header("clean runs", "go well", "with an event", "harmed", "largest loss", "helped")
    losses = np.array([run["twin"] - run["guarded"] for run in good])
    helped = sum(run["guarded"] > run["twin"] + TOLERANCE for run in results)
    events, harmed = sum(bool(run["actions"]) for run in good), (losses > TOLERANCE).sum()
    common.row(len(results), len(good), events, harmed, f"{losses.max(initial=0):.3f}", helped)


def report_disturbed(results):
    counts = defaultdict(lambda: np.zeros(3, int))
    for run in results:
        if run["twin"] >= GOES_WELL:
            near = [run[variant] >= run["twin"] - TOLERANCE for variant in ("plain", "guarded")]
            counts[run["disturbance"]] += [1, *near]
    common.header(f"within {TOLERANCE} of the undisturbed twin", "runs", "plain", "guarded")
    for name, row in [*counts.items(), ("all", sum(counts.values(), np.zeros(3, int)))]:
        common.row(name, *row)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clean", type=int, default=200)
    parser.add_argument("--disturbed", type=int, default=96)
    parser.add_argument("--first-seed", type=int, default=20_000)
    parser.add_argument("--results", type=Path, default=Path(f"{keras.backend.backend()}.jsonl"))
    args = parser.parse_args()
    lines = args.results.read_text().splitlines() if args.results.exists() else []
    known = {(run["kind"], run["seed"]): run for run in map(json.loads, lines)}
    for kind, report in (("clean", report_clean), ("disturbed", report_disturbed)):
        keys = [(kind, args.first_seed + index) for index in range(getattr(args, kind))]
        for key in keys:
            if key not in known:
                known[key] = measure(*key)
                with args.results.open("a") as file:
                    print(json.dumps(known[key]), file=file)
        report([known[key] for key in keys])


if __name__ == "__main__":
    main()
