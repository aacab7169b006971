"""Totals of many rows, with intervals that allow for the errors that they share."""

from scalerfm._totals.sharing import Partitions, Sharing, cell_sums
from scalerfm._totals.summands import with_groups_and_times
from scalerfm._totals.sums import totals_table

__all__ = ["Partitions", "Sharing", "cell_sums", "totals_table", "with_groups_and_times"]
