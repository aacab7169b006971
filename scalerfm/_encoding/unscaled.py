"""What classes and counts share: every value of the target is taken as it is."""

from scalerfm._tables import Batch
from scalerfm_solvers._machine import Array


class UnscaledTarget:
    """It has no placeholders, fences or scale. A count's total needs its largest amounts."""

    def blanked(self, batch: Batch) -> Batch:
        return batch

    def plausible(self, batch: Batch) -> Batch:
        return batch

    def standardise(self, y: Array) -> Array:
        return y
