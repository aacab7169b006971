"""The GP-RFM paper's toy problem: y = (x₁ + ... + x₁₀)² among up to 500 uniform columns.

There are 20 rows for each column. The target varies along one direction that no single column has.
A full feature matrix finds it, and a diagonal one can only pick out the ten columns. Prints the
errors, and draws both matrices.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

from scalerfm import RFMGPRegressor

FORMS = ("full", "diagonal", "identity")
# Without the later stages, the errors show what each form of matrix does alone.
PLAIN_GP = {
    "kernel": "laplace",
    "trees": False,
    "refine": False,
    "noise": "constant",
    "calibration": None,
    "random_state": 0,
}


def toy(rows, columns, rng):
    x = rng.random((rows, columns))
    return x, x[:, :10].sum(1) ** 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--columns", type=int, nargs="+", default=[20, 50, 100, 200, 500])
    parser.add_argument("--out", default="toy_problem.png")
    options = parser.parse_args()
    rng = np.random.default_rng(0)

    print(f"{'columns':>8}", *(f"{form + ' RMSE':>14}{'NLL':>7}" for form in FORMS))
    errors = []
    matrices = {}
    for columns in options.columns:
        train = toy(20 * columns, columns, rng)
        test = toy(2_000, columns, rng)
        reports = []
        for form in FORMS:
            model = RFMGPRegressor(feature_matrix=form, **PLAIN_GP).fit(*train)
            reports.append(model.evaluate(*test))
            matrices.setdefault(form, model.feature_matrix_)
        errors.append([report.rmse for report in reports])
        print(f"{columns:>8}", *(f"{report.rmse:>14.3f}{report.nll:>7.2f}" for report in reports))

    figure, (curve, *panels) = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
    curve.loglog(options.columns, errors, "o-", label=FORMS)
    curve.set(xlabel="columns", ylabel="test RMSE")
    curve.legend()
    for panel, form in zip(panels, FORMS, strict=False):
        image = panel.imshow(matrices[form] / matrices[form].max(), cmap="RdBu_r", vmin=-1, vmax=1)
        panel.set(title=f"{form} M, {options.columns[0]} columns", xticks=[0, 9], yticks=[0, 9])
    figure.colorbar(image)
    figure.savefig(options.out)


if __name__ == "__main__":
    main()
