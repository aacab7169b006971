"""The report that `evaluate` returns, and how it shows in a terminal and in a notebook."""

import html
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import Any, Self, cast

# In characters. A cell holds "-1.234e+05" and a space, and a name "nominal coverage" and two.
_CELL_WIDTH = 11
_NAME_WIDTH = 18  # or more, for a group's long label

_NOT_INDEPENDENT = (
    "* Not independent of the calibration, which was fitted to these rows. Nor is any coverage,\n"
    "  width, score or set size in a table. To check them, evaluate on new rows."
)

Table = list[list[str]]


@dataclass(frozen=True)
class Subset:
    """How the intervals fared on some of the rows."""

    rows: int
    coverage: float
    width: float
    interval_score: float
    rmse: float


@dataclass(frozen=True, repr=False)
class Shown:
    """A dataclass of scores, as a summary and some tables.

    Attributes:
        not_independent: The figures that were measured on rows which calibrated them. Only `report_` has any.
    """

    not_independent: tuple[str, ...] = field(default=(), kw_only=True)

    def of_calibration_rows(self, cross_fitted: bool) -> Self:
        """Knowing that its rows are those on which the model was calibrated."""
        raise NotImplementedError

    def of_at_least(self, rows: int) -> Self | None:
        """Without any part that has fewer rows, or None if the whole has."""
        if self["rows"] < rows:
            return None
        parts: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, dict):
                large = {key: each for key, each in value.items() if each.rows >= rows}
                parts[name] = {
                    key: each.of_at_least(rows) if isinstance(each, Shown) else each
                    for key, each in large.items()
                }
            elif isinstance(value, tuple) and name != "not_independent":
                parts[name] = tuple(each for each in value if each.rows >= rows)
        return replace(self, **parts)

    def to_dict(self) -> dict[str, Any]:
        """The fields, as dicts and numbers that JSON can hold. Those that are None are left out."""
        return {name: value for name, value in asdict(cast(Any, self)).items() if value is not None}

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __repr__(self) -> str:
        summary = [f"{name:<{_NAME_WIDTH}}{value}" for name, value in self._summary()]
        tables = self._breakdowns()
        longest_name = max((len(row[0]) for table in tables for row in table), default=0)
        name_width = max(_NAME_WIDTH, longest_name + 1)
        blocks = [summary, *([_text_row(row, name_width) for row in table] for table in tables)]
        blocks += [[_NOT_INDEPENDENT]] if self.not_independent else []
        return "\n\n".join("\n".join(lines) for lines in blocks)

    def _repr_html_(self) -> str:
        tables = [[_html_row(row) for row in self._summary()]]
        for header, *rows in self._breakdowns():
            tables.append([_html_row(header, tag="th"), *map(_html_row, rows)])
        body = "".join(f"<table>{''.join(rows)}</table>" for rows in tables)
        body += f"<p>{_NOT_INDEPENDENT}</p>" if self.not_independent else ""
        # The classes keep a notebook from setting a label with two $ signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'

    def _summary(self) -> Table:
        """A name and a value in each row."""
        table = [["rows", f"{vars(self)['rows']:,}"]]
        for name, value in vars(self).items():
            if isinstance(value, float):
                mark = " *" if name in self.not_independent else ""
                table.append([name.replace("_", " "), f"{value:.4g}{mark}"])
        return table

    def _breakdowns(self) -> list[Table]:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Report(Shown):
    """Means over the rows, in the target's units. ``report["rmse"]`` is ``report.rmse``.

    Attributes:
        rows: Those that had a target.
        rmse: The error of the mean.
        nll: Of a normal with the predicted mean and std or, for counts, of their own distribution.
        crps: Twice the mean pinball loss of 100 quantiles.
        nominal_coverage: That which was asked for.
        coverage: The share of the targets inside their intervals.
        coverage_error: That minus the nominal.
        width: Of the intervals.
        interval_score: The width, plus 2 / (1 - nominal) times any miss. Lower is better.
        ece: The mean squared coverage error of 25 quantiles.
        extrapolating: The share of the rows that are unlike the training rows.
        by_width: The scores of about a fifth of the rows each, narrowest first.
        by_group: The scores of each group of ``by``.
        deviance: The mean Poisson or Tweedie deviance. This and the rest are None unless the model is of counts.
        power: Of that deviance: 1 for Poisson's, and the one that the fit chose for Tweedie's.
        predicted_total: The sum of the means.
        observed_total: The sum of the targets.
    """

    __module__ = "scalerfm"  # which is what a pickle names

    rows: int
    rmse: float
    nll: float
    crps: float
    nominal_coverage: float
    coverage: float
    coverage_error: float
    width: float
    interval_score: float
    ece: float
    extrapolating: float
    by_width: tuple[Subset, ...]
    by_group: dict[str | None, Subset]
    _: KW_ONLY
    deviance: float | None = None
    power: float | None = None
    predicted_total: float | None = None
    observed_total: float | None = None

    def of_calibration_rows(self, cross_fitted: bool) -> Self:
        """The calibration sets the std and the quantiles, and what counts as far out."""
        of_intervals = "coverage", "coverage_error", "width", "interval_score", "by_width"
        names: tuple[str, ...] = "nll", "crps", *of_intervals, "ece", "extrapolating"
        if cross_fitted and self.deviance is not None:  # the folds' rows also set a count's level
            names += "rmse", "deviance", "predicted_total"
        return replace(self, not_independent=names)

    def _with_windows(self, windows: dict[str, "Report"]) -> "Backtest":
        by_window = {start: _whole(each) for start, each in windows.items()}
        return Backtest(**vars(self), by_window=by_window)

    def _breakdowns(self) -> list[Table]:
        """The subsets by width, and those by group if there are any, each with a header row."""
        count = len(self.by_width)
        by_width = {f"{place} of {count}": each for place, each in enumerate(self.by_width, 1)}
        # Quoting a label escapes its control characters.
        by_group = {repr(label): each for label, each in self.by_group.items()}
        titled = {"by width": by_width, "by group": by_group}
        return [_subset_table(title, subsets) for title, subsets in titled.items() if subsets]


@dataclass(frozen=True, repr=False)
class Backtest(Report):
    """A `Report` on all the windows together, and on each by the time or the row at which it starts."""

    __module__ = "scalerfm"  # which is what a pickle names

    by_window: dict[str, Subset]

    def _breakdowns(self) -> list[Table]:
        return [*super()._breakdowns(), _subset_table("by window", self.by_window)]


@dataclass(frozen=True, repr=False)
class OutputsReport(Shown):
    """A `Report` on each of several outputs. ``report["co"]`` is ``report.by_output["co"]``.

    Attributes:
        joint_coverage: Of the joint intervals, over the rows that have every output.
    """

    __module__ = "scalerfm"  # which is what a pickle names

    rows: int
    nominal_coverage: float
    joint_coverage: float
    by_output: dict[str, Report]

    def __getitem__(self, name: str) -> Any:
        return (vars(self) | self.by_output)[name]

    def of_calibration_rows(self, cross_fitted: bool) -> Self:
        each = {name: own.of_calibration_rows(cross_fitted) for name, own in self.by_output.items()}
        return replace(self, by_output=each, not_independent=("joint_coverage",))

    def _with_windows(self, windows: dict[str, "OutputsReport"]) -> Self:
        """With a `Backtest` for each output, over the windows that have it."""
        by_output: dict[str, Report] = {}
        for name, report in self.by_output.items():
            own = {start: each[name] for start, each in windows.items() if name in each.by_output}
            by_output[name] = report._with_windows(own)
        return replace(self, by_output=by_output)

    def _breakdowns(self) -> list[Table]:
        return [
            _subset_table(
                "by output", {repr(name): _whole(each) for name, each in self.by_output.items()}
            )
        ]


def _whole(report: Report) -> Subset:
    return Subset(report.rows, report.coverage, report.width, report.interval_score, report.rmse)


def _subset_table(title: str, subsets: dict[str, Subset]) -> Table:
    table = [[title, "rows", "coverage", "width", "score", "rmse"]]
    for name, subset in subsets.items():
        scores = [f"{each:.4g}" for each in (subset.width, subset.interval_score, subset.rmse)]
        table.append([name, f"{subset.rows:,}", f"{subset.coverage:.3f}", *scores])
    return table


def _text_row(row: list[str], name_width: int) -> str:
    name, *cells = row
    return name.ljust(name_width) + "".join(cell.rjust(_CELL_WIDTH) for cell in cells)


def _html_row(row: list[str], tag: str = "td") -> str:
    """The first cell is a heading, and the others have this tag."""
    name, *cells = map(html.escape, row)
    rest = "".join(f"<{tag}>{cell}</{tag}>" for cell in cells)
    return f"<tr><th>{name}</th>{rest}</tr>"
