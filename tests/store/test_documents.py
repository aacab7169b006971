"""Records as documents: nothing is left out of one, and a newer one is refused."""

import dataclasses
import inspect
import pickle
from pathlib import Path

import pytest

from scalerfm import load
from scalerfm._store import FORMAT, pickles
from scalerfm._store.tags import RECORDS


@pytest.mark.parametrize("tag", RECORDS)
def test_the_tags_cover_every_field(tag):
    """A field with a default would otherwise be lost in silence."""
    kind, attributes = RECORDS[tag]
    fields = set(inspect.signature(kind).parameters)
    if dataclasses.is_dataclass(kind):
        fields |= {field.name for field in dataclasses.fields(kind)}
    assert sorted(attributes.values()) == sorted(fields)


def test_each_class_has_one_tag():
    assert len({record.kind for record in RECORDS.values()}) == len(RECORDS)


def test_a_pickle_of_a_newer_format_is_refused(monkeypatch):
    model = load(Path(__file__).parents[1] / "saved" / "format-1" / "point")
    with monkeypatch.context() as later_release:
        later_release.setattr(pickles, "FORMAT", FORMAT + 1)
        later_release.setattr(pickles, "encode", lambda _: {"record": "unheard of", "fields": {}})
        pickled = pickle.dumps(model)
    message = f"The pickle has format {FORMAT + 1}, and this release reads up to {FORMAT}. Upgrade"
    with pytest.raises(ValueError, match=message):
        pickle.loads(pickled)
