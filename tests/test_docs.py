"""The documentation's code and the examples run, and the reference lists the real defaults."""

import ast
import importlib
import os
import re
import runpy
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from scalerfm import RFMGPClassifier, RFMGPRegressor, RFMRegressor
from synthetic import trips

ROOT = Path(__file__).parent.parent
third_party_noise = pytest.mark.filterwarnings(
    "ignore::ResourceWarning",
    "ignore::pytest.PytestUnraisableExceptionWarning",
    "ignore:.*torch.jit.script",
    "ignore:::mlflow",
)
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # which MLflow reads when it is imported


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.syspath_prepend(ROOT / "examples")
    for seed, (name, rows) in enumerate(
        {"trips": 300, "new": 300, "recent": 300, "houses": 600}.items()
    ):
        trips(rows, seed).to_parquet(f"{name}.parquet")


@pytest.fixture
def hurried(monkeypatch):
    """The default effort is left to the demo."""
    for estimator in RFMGPRegressor, RFMGPClassifier:
        monkeypatch.setitem(estimator.__init__.__kwdefaults__, "effort", "fast")


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/tutorial.md",
        "docs/large-data.md",
        "docs/guide.md",
        "docs/time-series.md",
        "docs/without-rows.md",
        *(
            f"docs/{name}.md"
            for name in (
                "method",
                "reference",
                "solvers",
                "scaling",
                "classes",
                "counts",
                "targets",
            )
        ),
        *(f"docs/{name}.md" for name in ("serving", "explaining", "drift", "totals", "optimising")),
        *(f"docs/{name}.md" for name in ("draws", "files", "index", "uncertainty")),
    ],
)
@third_party_noise
def test_the_code_in_the_docs_runs(page, hurried):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_every_table_of_results_is_shown_as_its_file_has_it(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    results = importlib.import_module("results")
    pages = [page.read_text("utf-8") for page in results.PAGES]
    assert [results.with_results(page) for page in pages] == pages
    shown = {name for page in pages for name in results.shown_in(page)}
    assert shown == {path.stem for path in results.FOLDER.glob("*.json")}


def test_the_reference_lists_every_parameter_with_its_default():
    table = (ROOT / "docs/reference.md").read_text().split("### Parameters")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)`( †)? \| `(.+?)` \|", table, re.MULTILINE)
    assert {
        name: ast.literal_eval(value) for name, _, value in rows
    } == RFMGPRegressor().get_params()
    assert {
        name: ast.literal_eval(value) for name, shared, value in rows if shared
    } == RFMRegressor().get_params()


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("flights.py --rows 3000", r"95% coverage +0\.9"),
        ("out_of_core.py --rows 3000", r"passes[\s\S]*coverage +0\.9"),
        ("on_dask.py --rows 3000 --workers 1", r"coverage of the lazy intervals: 0\.9"),
        ("multi_gpu.py --rows 1000 --devices cpu cpu", r"coverage +0\.9"),
        ("gpytorch_kernel.py", r"learned metric +0\.[3-9]\d+\nlearned metric \+ periodic +0\.[01]"),
        ("optimise.py --evaluations 12", r"Regret after 12 evaluations: [0-3]\.\d"),
        ("classify.py", r"accuracy +0\.9[\s\S]*could be any of \[\d"),
        ("claims.py --rows 3000", r"deviance +0\.\d+[\s\S]*power +1\.[4-7]"),
        ("several_outputs.py", r"joint coverage +0\.9"),
        ("embeddings.py", r"importance of description: 0\.[1-4]"),
        ("known_noise.py", r"None: error 0\.[12].*\n.*variance: error 0\.0[0-4]"),
        (
            "without_rows.py",
            r"True: .*directors: True\n.*False: .* coverage 0\.9.*directors: False",
        ),
        ("toy_problem.py --columns 12 20", r"\n +20 +0\.\d+"),
        (
            "feature_matrices.py trips.parquet --target minutes",
            "full: the most important column is km",
        ),
        (
            "house_shift.py houses.parquet --target minutes --covariate km",
            "covariate shift: shifted, recalibrated",
        ),
    ],
)
@third_party_noise
def test_the_examples_run(command, printed, monkeypatch, capsys, request):
    script, *arguments = command.split()
    if script != "flights.py":
        request.getfixturevalue("hurried")
    monkeypatch.setattr("sys.argv", [script, *arguments])
    runpy.run_path(str(ROOT / "examples" / script))["main"]()
    assert re.search(printed, capsys.readouterr().out)


def test_the_benchmark_of_gpu_check_runs(monkeypatch, capsys):
    """It is otherwise run only where there is a card."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(
        "sys.argv", ["gpu.py", "--device", "cpu", "--rows", "2400", "--effort", "fast"]
    )
    runpy.run_path(str(ROOT / "benchmarks/gpu.py"))["main"]()
    assert re.search(
        r"(?s)queries a second \| [\d,]+ .*Refining.*coverage.* 0\.9\d+ \|", capsys.readouterr().out
    )


@third_party_noise
def test_the_notebook_runs(monkeypatch, request):
    # Starting a kernel imports this, and later fits would then take themselves to be in a notebook.
    request.addfinalizer(lambda: sys.modules.pop("ipykernel", None))
    monkeypatch.delenv("MPLBACKEND")
    text = (ROOT / "examples/flights.ipynb").read_text().replace("ROWS = 60_000", "ROWS = 3_000")
    text = text.replace("RFMGPRegressor(random_state", "RFMGPRegressor(effort='fast', random_state")
    notebook = nbclient.execute(nbformat.reads(text, 4), cwd=str(ROOT / "examples"))
    shown = [
        kind
        for cell in notebook.cells
        for output in cell.get("outputs", [])
        for kind in output.get("data", {})
    ]
    assert shown.count("image/png") == 8
    assert "text/html" in shown


def test_every_page_is_in_the_navigation():
    listed = re.findall(r"[\w-]+\.md", (ROOT / "mkdocs.yml").read_text())
    assert sorted(listed) == sorted(page.name for page in (ROOT / "docs").glob("*.md"))


def test_refresh_knows_the_benchmark_of_every_table(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    refresh = importlib.import_module("refresh")
    listed = [name for benchmark in refresh.BENCHMARKS for name in benchmark.tables.split()]
    assert sorted(listed) == sorted(path.stem for path in refresh.results.FOLDER.glob("*.json"))
