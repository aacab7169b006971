"""Run each benchmark whose results are from another release, quickest first, and rewrite the docs' tables.

A table is kept as soon as it is finished, so the command resumes where it was stopped.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import results
import scalerfm


class Benchmark(NamedTuple):
    command: str  # a script of this folder, and its arguments
    tables: str  # the names of its results
    threads: int | None = 1  # None is every core, which must then be idle

    @property
    def is_current(self):
        return all(results.release_of(name) == scalerfm.__version__ for name in self.tables.split())

    def run(self, data):
        script, *arguments = (word.replace("DATA", str(data)) for word in self.command.split())
        limit = {} if self.threads is None else {"OMP_NUM_THREADS": str(self.threads)}
        command = [sys.executable, Path(__file__).with_name(script), *arguments]
        subprocess.run(command, env=os.environ | limit, cwd=results.ROOT, check=True)


BENCHMARKS = [
    Benchmark("first_fit.py", "first-fit", None),
    Benchmark("explaining.py DATA", "explaining-truth serving", None),
    Benchmark("peer.py DATA --only speed", "peer-speed", None),
    Benchmark("cores.py DATA", "cores", None),
    Benchmark("totals.py DATA --only gaps", "totals-in-gaps"),
    Benchmark("counts.py DATA", "counts-generated counts-motor"),
    Benchmark("gaps.py DATA", "gaps variances"),
    Benchmark("processors.py", "processors"),
    Benchmark("draws.py DATA", "draws"),
    Benchmark("calibration.py", "calibration-kinds calibration-memory"),
    Benchmark("rules.py", "rules"),
    Benchmark("outputs.py DATA/targets", "outputs"),
    Benchmark("smooth.py DATA", "simulators kin40k"),
    Benchmark("totals.py DATA --only shared", "totals"),
    Benchmark("growth.py", "growth"),
    Benchmark("short_tables.py", "short-tables"),
    Benchmark("targets.py", "ten-classes embedding known-noise"),
    Benchmark("drift.py DATA", "drift"),
    Benchmark("optimising.py", "optimising"),
    Benchmark("without_rows.py DATA", "without-rows"),
    Benchmark("peer.py DATA --only tables", "peer-tables headline"),
    Benchmark("numerics.py DATA", "kernel-products nystrom-solve neighbour-search", None),
    Benchmark("classes.py DATA/targets", "classes"),
    Benchmark("speed.py DATA", "taxi-fits california-fits", None),
    Benchmark("scaling.py", "beyond-memory every-row", None),
    Benchmark("cluster.py", "nothing-shared update", None),
    Benchmark("solvers.py DATA", "solver-agreement solver-race largest-solves", None),
    Benchmark("tables.py DATA --only sharp", "sharp-tables"),
    Benchmark("tables.py DATA --only ablation", "ablation"),
    Benchmark("tables.py DATA --only future", "future-interval-score future-coverage future-rmse"),
    Benchmark(
        "tables.py DATA --only boosters",
        "tables-score tables-ratios tables-rmse tables-crps tables-nll",
    ),
    Benchmark("tables.py DATA --only tuned", "harder-score harder-rmse harder-seconds"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of tables")
    parser.add_argument("--list", action="store_true", help="only say what is left to run")
    options = parser.parse_args()
    for benchmark in BENCHMARKS:
        if benchmark.is_current:
            continue
        print(benchmark.command, flush=True)
        if not options.list:
            benchmark.run(options.data.resolve())
            results.write_docs()


if __name__ == "__main__":
    main()
