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

import scalerfm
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
    is_edited = _git("status", "--porcelain", "scalerfm", "solvers", "distributed")
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "release": scalerfm.__version__,
        "commit": _git("rev-parse", "--short", "HEAD") + ("-dirty" if is_edited else ""),
        "processor": processor[1] if processor else platform.machine(),
        "versions": {"python": platform.python_version()}
        | {each: version(each) for each in PACKAGES},
    }


def _git(*arguments):
    command = ["git", "-C", ROOT, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_text("utf-8"))


def release_of(name):
    """None if there are no such results yet."""
    return read(name)["release"] if (FOLDER / f"{name}.json").exists() else None


def markdown(name):
    kept = read(name)
    names, *rows = (f"| {' | '.join(cells)} |" for cells in [kept["columns"], *kept["rows"]])
    rule = "|---|" + "--:|" * (len(kept["columns"]) - 1)
    caption = f"*Measured with scalerfm {kept['release']} on {kept['processor']}.*"
    return "\n".join([names, rule, *rows, "", caption])


def shown_in(text):
    return [name for _, name, _ in _PLACE.findall(text)]


def with_results(text):
    return _PLACE.sub(lambda place: f"{place[1]}\n{markdown(place[2])}\n\n{place[3]}", text)


def write_docs():
    for page in PAGES:
        page.write_text(with_results(page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    write_docs()
