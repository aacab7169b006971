"""Records inside a pickle: the document that a folder would hold, with its arrays in place."""

from typing import Any

from scalerfm._legacy_pickles import legacy_record
from scalerfm._store.documents import decode, encode
from scalerfm._store.migrations import FORMAT, check_format, migrate

# The estimators' parameters that older pickles lack.
LATER_PARAMETERS = {
    "encoding": None,
    "effort": "balanced",
    "trees": "auto",
    "storage_options": None,
    "worker_timeout": "10m",
    "horizon": None,
    "likelihood": "gaussian",
    "keep_rows": True,
}


def to_pickle(record: object) -> dict[str, Any]:
    return {"scalerfm_format": FORMAT, "content": encode(record)}


def from_pickle(state: Any) -> Any:
    """From what `to_pickle` gave, or from a record as 0.1.0 pickled it."""
    if not isinstance(state, dict):
        state = {"scalerfm_format": 1, "content": encode(state, legacy_record)}
    saved_format = state["scalerfm_format"]
    check_format(saved_format, "The pickle")
    return decode(migrate(state["content"], saved_format))
