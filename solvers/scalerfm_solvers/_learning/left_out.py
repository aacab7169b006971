"""A GP's leave-one-out errors in closed form (Rasmussen and Williams, 2006, section 5.4.2)."""

from torch import Tensor, linalg

from scalerfm_solvers._shards import Rows


def left_out_errors(precision: Tensor, alpha: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    """(n,) each row's residual, and (n,) its variance with the noise, at unit output scale.

    With precision P, a left-out set I has residuals P_II⁻¹ α_I and covariance P_II⁻¹. The set is the
    row's group. Where the groups only mark repeated rows, it is the row alone, since new rows will
    have repeats in the table too.
    """
    variance = 1 / precision.diagonal()
    residual = alpha * variance
    for members in _members(rows.group) if rows.grouped else ():
        covariance, _ = linalg.inv_ex(precision[members[:, None], members])
        variance[members] = covariance.diagonal()
        residual[members] = covariance @ alpha[members]
    return residual, variance


def _members(group: Tensor) -> list[Tensor]:
    _, sizes = group.unique(return_counts=True)
    return list(group.argsort(stable=True).split(sizes.tolist()))
