"""How much work each `effort` gives to refinement, the likelihood and the global fit."""

from typing import NamedTuple


class Effort(NamedTuple):
    phases: int  # of refinement, each with its own neighbours
    epochs: int  # visits of each row in a phase,
    most_visits: int  # and of all rows together
    most_steps: int  # in a phase
    sizing_steps: int  # for the lengthscale and the ridge alone
    tuning_rows: int  # that choose the phase and the kernel
    kernel_rows: int  # to which each kernel's lengthscale and ridge are fitted
    likelihood_share: float  # of the rows that a likelihood is usually fitted to
    global_share: float  # of a long table's rows, all of whose noise the global fit averages


# These trade time for accuracy. Only the steps of "balanced" are bound by a measured budget: they
# keep a card within 100,000 operations a fit.
EFFORTS = {
    "fast": Effort(2, 3, 9_600, 25, 12, 1_024, 256, 0.55, 0.01),
    "balanced": Effort(4, 5, 19_200, 34, 20, 4_096, 768, 1.0, 0.1),
    "best": Effort(8, 5, 76_800, 100, 20, 16_384, 2_048, 1.5, 1.0),
}
