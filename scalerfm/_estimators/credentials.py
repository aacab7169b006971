"""Keeping credentials out of what is shown of an estimator, and out of its pickles."""

import copy
import multiprocessing.reduction
from collections.abc import Mapping
from typing import Any

import joblib.externals.loky.backend.reduction as loky_reduction

from scalerfm._io import without_secrets

_PARAMETERS = ("storage_options", "scratch_dir", "checkpoint_dir")


class _MaskedOptions(dict[str, Any]):
    def __repr__(self) -> str:
        return "{...}"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __deepcopy__(self, memo: object) -> "_MaskedOptions":
        """`clone` checks that `get_params` gives back the very object that it passed."""
        return _MaskedOptions(self)


class _MaskedUrl(str):
    def __repr__(self) -> str:
        return repr(without_secrets(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: object) -> "_MaskedUrl":
        return self


class _Withheld:
    """A value that a pickle has None in place of, since pickles are kept and passed on.

    A deep copy has the value itself. So does a child process of joblib or `multiprocessing`, such
    as a search's job: their picklers write only to a pipe.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.value, memo)

    def for_a_child(self) -> tuple[Any, ...]:
        return copy.copy, (self.value,)


loky_reduction.register(_Withheld, _Withheld.for_a_child)
multiprocessing.reduction.ForkingPickler.register(_Withheld, _Withheld.for_a_child)


def masked(parameters: dict[str, Any]) -> dict[str, Any]:
    """Equal values, which print no secret. scikit-learn's displays all ask `get_params`."""
    return parameters | {name: _masked(parameters[name]) for name in _secret(parameters)}


def withholding_credentials(state: dict[str, Any]) -> dict[str, Any]:
    """An estimator's state for a pickle, fitted or not: a fitted search keeps an unfitted estimator."""
    return state | {name: _Withheld(state[name]) for name in _secret(state)}


def _secret(parameters: dict[str, Any]) -> list[str]:
    def is_secret(value: object) -> bool:
        return isinstance(value, Mapping) or (
            isinstance(value, str) and without_secrets(value) != value
        )

    return [name for name in _PARAMETERS if is_secret(parameters[name])]


def _masked(value: Any) -> Any:
    kind = _MaskedUrl if isinstance(value, str) else _MaskedOptions
    return value if isinstance(value, kind) else kind(value)
