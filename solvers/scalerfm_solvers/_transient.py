"""Records whose caches stay behind when they are pickled."""

import dataclasses
from typing import Any


class Transient:
    """For a dataclass with cached properties, which may be huge or lie on another process's device."""

    def __getstate__(self: Any) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
