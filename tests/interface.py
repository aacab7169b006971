"""The public interface, as one fact a line. Run this at a release, and keep its output in `saved/`."""

import dataclasses
import importlib
import inspect
import os
import warnings

from scalerfm import RFMGPRegressor
from scalerfm._cli import parser
from synthetic import trips

MODULES = ["scalerfm", "scalerfm.plot", "scalerfm.gpytorch", "scalerfm.mlflow"]
MODULES += ["scalerfm_solvers", "scalerfm_dask"]


def facts():
    """A program that relies on some of these keeps working for as long as they hold."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    with warnings.catch_warnings(action="ignore"):  # MLflow warns of its own type hints
        modules = list(map(importlib.import_module, MODULES))
    for module in modules:
        for name in module.__all__:
            yield from _of_object(f"{module.__name__}.{name}", getattr(module, name))

    # The classes of these results have no public name, but their fields are public.
    table = trips(200, seed=0)
    model = RFMGPRegressor(n_rounds=0, refine=False, calibration=None).fit(table, "minutes")
    yield from _of_members("plan()", type(model.plan(table, "minutes")))
    yield from _of_members("solves_[0]", type(model.solves_[0]))
    yield from _of_members(
        "evaluate().by_width[0]", type(model.evaluate(trips(200, seed=1)).by_width[0])
    )
    yield from _of_object("to_gpytorch().inputs", model.to_gpytorch().inputs)
    yield from _of_commands()


def _of_object(name, value):
    yield name
    if not (inspect.isclass(value) and issubclass(value, Warning)):
        yield from _of_parameters(name, value)
    if inspect.isclass(value):
        yield from _of_members(name, value)


def _of_members(name, kind):
    """Those that the project defines. A class method such as `of` is a constructor for the project's own use."""
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind))
    for base in kind.__mro__:
        if not base.__module__.startswith("scalerfm"):
            continue
        for member, value in vars(base).items():
            if not member.startswith("_") and inspect.isfunction(value):
                yield from _of_object(f"{name}.{member}", value)
            elif not member.startswith("_") and isinstance(value, property):
                yield f"{name}.{member}"


def _of_parameters(name, function):
    parameters = [
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ]
    for place, parameter in enumerate(parameters):
        yield f"{name} takes {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} in place {place}"
        if parameter.default is not parameter.empty:
            yield f"{name} can do without {parameter.name}"
    variadic = inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL
    required = [
        each.name for each in parameters if each.default is each.empty and each.kind not in variadic
    ]
    yield f"{name} needs only ({', '.join(required)})"


def _of_commands():
    *flags, commands = parser()._actions
    yield from (f"scalerfm {flag}" for action in flags for flag in action.option_strings)
    for command, own in commands.choices.items():
        for action in own._actions:
            count = 1 if action.nargs is None else action.nargs
            yield from (
                f"scalerfm {command} {flag}, with {count} values" for flag in action.option_strings
            )
        required = [
            (action.option_strings or [action.metavar])[0]
            for action in own._actions
            if action.required
        ]
        yield f"scalerfm {command} needs only {' '.join(required)}"


if __name__ == "__main__":
    print("\n".join(sorted(set(facts()))))
