"""The size and the training of the small kernel models behind the noise and the quantiles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BasisOptions:
    """These were chosen for cost, and not tuned. The tuning rows stop the training before it overfits."""

    directions: int = 16  # r: one SIMD vector
    centres: int = 96  # m: a row then costs a small part of its local solve
    epochs: int = 20  # visits to each row
    most_visits: int = (
        800 * 1_024
    )  # to all the rows together, which bounds the cost on a long table
    least_batch: int = 1_024  # the batch that the rates are for
    most_batch: int = 4_096  # beyond which more visits become more steps
    most_batch_on_a_card: int = 8_192  # where a step costs its launches, whatever its size
    least_steps: int = 100  # however few the rows, so that a parameter can move by about 1
    rates: tuple[float, ...] = (0.01, 0.02, 0.01, 0.01, 0.01)  # Adam's, for P, c, W, B and b
    prior_precision: float = 20.0  # of W and B about zero, and of P about its start
    checks: int = 16  # the steps that the tuning rows choose between, besides the start
