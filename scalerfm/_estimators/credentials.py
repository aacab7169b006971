"""Keeping credentials out of what is shown of an estimator, and out of a fitted one's pickle."""

from collections.abc import Mapping
from typing import Any

from scalerfm._runtime import without_secrets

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


def masked(parameters: dict[str, Any]) -> dict[str, Any]:
    """Equal values, which print no secret. scikit-learn's displays all ask `get_params`."""
    return parameters | {name: _masked(parameters[name]) for name in _secret(parameters)}


def without_credentials(parameters: dict[str, Any]) -> dict[str, Any]:
    return parameters | dict.fromkeys(_secret(parameters))


def _secret(parameters: dict[str, Any]) -> list[str]:
    def is_secret(value: object) -> bool:
        return isinstance(value, Mapping) or (
            isinstance(value, str) and without_secrets(value) != value
        )

    return [name for name in _PARAMETERS if is_secret(parameters[name])]


def _masked(value: Any) -> Any:
    kind = _MaskedUrl if isinstance(value, str) else _MaskedOptions
    return value if isinstance(value, kind) else kind(value)
