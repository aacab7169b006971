"""Which saved versions a model descends from, so that a save cannot undo another's update.

Two jobs that each load a model, add rows and save it back would leave only the later one's rows.
So a model that has changed since it was read from a folder, or written to it, may replace only
the version that it met there.
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from scalerfm._io import Url


class _Saved(NamedTuple):
    version: str
    model: weakref.ref[object]


@dataclass(frozen=True)
class Lineage:
    """For each folder, the last version that an estimator read or wrote, and its model then."""

    saved: Mapping[Path | Url, _Saved] = field(default_factory=dict)

    def after(self, folder: Path | Url, version: str, model: object) -> "Lineage":
        """The lineage once this model has been read or written as that version."""
        return Lineage({**self.saved, folder: _Saved(version, weakref.ref(model))})

    def parent_in(self, folder: Path | Url, model: object) -> str | None:
        """The only version that the model may replace there, or None if it may replace any.

        To save a model unchanged is to restore it on purpose, and so that is allowed.
        """
        saved = self.saved.get(folder)
        return None if saved is None or saved.model() is model else saved.version


class OvertakenError(FileExistsError):
    """Another save has replaced the version from which this model was made."""

    @classmethod
    def at(cls, folder: Path | Url) -> "OvertakenError":
        return cls(
            f"{folder} has been saved over since this model was read from it or written to it, "
            "and saving now would undo that. Load it again and repeat the change, or choose "
            "another path."
        )
