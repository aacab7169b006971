"""Tables of results, which benchmarks keep in `results/` and the docs show.

Run this file to write them into the docs, wherever a page has

    <!-- results: NAME -->
    <!-- end -->
"""

import json
import platform
import re
import subprocess
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from harness import header, row

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGES = ("lightgbm", "numba", "numpy", "torch")
_PLACE = re.compile(r"(<!-- results: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


@contextmanager
def table(name, *columns):
    """Yields a function that prints a row. A finished table replaces the last one of its name, if it has one."""
    made_by = _circumstances()
    rows = []

    def add(*cells):
        rows.append(list(map(str, cells)))
        row(*cells)

    header(*columns)
    yield add
    if name is not None:
        content = json.dumps(
            made_by | {"columns": columns, "rows": rows}, ensure_ascii=False, indent=1
        )
        FOLDER.mkdir(exist_ok=True)
        (FOLDER / f"{name}.json").write_text(content + "\n", "utf-8")


def _circumstances():
    describe = ["git", "-C", ROOT, "describe", "--always", "--dirty"]
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "commit": subprocess.run(
            describe, capture_output=True, text=True, check=False
        ).stdout.strip(),
        "processor": processor[1] if processor else platform.machine(),
        "versions": {"python": platform.python_version()}
        | {each: version(each) for each in PACKAGES},
    }


def markdown(name):
    kept = json.loads((FOLDER / f"{name}.json").read_text("utf-8"))
    names, *rows = (f"| {' | '.join(cells)} |" for cells in [kept["columns"], *kept["rows"]])
    return "\n".join([names, "|---|" + "--:|" * (len(kept["columns"]) - 1), *rows])


def shown_in(text):
    return [name for _, name, _ in _PLACE.findall(text)]


def with_results(text):
    return _PLACE.sub(lambda place: f"{place[1]}\n{markdown(place[2])}\n\n{place[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_results(page.read_text("utf-8")), "utf-8")
