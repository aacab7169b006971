"""Records whose caches stay behind when they are pickled."""

import dataclasses
from functools import cached_property
from typing import Any, Self

import torch

from scalerfm_solvers._machine.devices import moved


class Transient:
    """For a dataclass with cached properties, which may be huge or lie on this process's cards."""

    def __getstate__(self: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def on(self, device: torch.device) -> Self:
        """This record on a device. It is copied there once, unless it is there already."""
        if device not in self._copies:
            copy = moved(self, device)
            # A reference to itself would be a cycle, and delay the freeing of its memory.
            self._copies[device] = None if copy is self else copy
        return self if (copy := self._copies[device]) is None else copy

    @cached_property
    def _copies(self) -> dict[torch.device, Any]:
        return {}
