"""Run every timing on every backend. Give it an idle machine and about an hour and a half."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

IMPORT_COST = """
import time, keras
started = time.perf_counter()
import keras_vanish
print(f"import keras_vanish after keras: {time.perf_counter() - started:.3f} s")
"""
TIMED_CASES = ["sigmoid_7_momentum", "sigmoid_14_rmsprop", "conv_sigmoid_7", "mlp", "lstm"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backends", nargs="+", default=["tensorflow", "jax", "torch"])
parser.add_argument("--data", help="an .npz file with the keys of Keras's mnist.npz")
args = parser.parse_args()
here, data = Path(__file__).parent, ["--data", args.data] if args.data else []
for backend in args.backends:
    for command in (
        ["-c", IMPORT_COST],
        [here / "step_cost.py"],
        [here / "long_runs.py"],
        [here / "compare_speed.py"],
        [here / "depth_speed.py", *data],
        [here / "diagnosis.py", *data, "--cases", *TIMED_CASES, "--applications", "ResNet50:224"],
    ):
        environment = {**os.environ, "KERAS_BACKEND": backend}
        subprocess.run([sys.executable, *command], env=environment, check=True)
