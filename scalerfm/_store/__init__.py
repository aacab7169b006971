"""Models as documents, in folders and in pickles, and the migrations from older formats."""

from scalerfm._store.folders import read_document, write_document
from scalerfm._store.lineage import Lineage
from scalerfm._store.migrations import FORMAT
from scalerfm._store.model_file import check_destination, read_model, write_model
from scalerfm._store.pickles import LATER_PARAMETERS, from_pickle, to_pickle
from scalerfm._store.versions import holds_document

__all__ = [
    "FORMAT",
    "LATER_PARAMETERS",
    "Lineage",
    "check_destination",
    "from_pickle",
    "holds_document",
    "read_document",
    "read_model",
    "to_pickle",
    "write_document",
    "write_model",
]
