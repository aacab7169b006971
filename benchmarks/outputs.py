"""Several outputs in one fit, against a fit for each. The folder is that of the tables with several targets."""

import time
import warnings

import numpy as np

import results
from classes import load
from harness import if_unchanged, parser_of, warm_up
from scalerfm import RFMGPRegressor

TABLES = ("sarcos", "gas-turbine", "sgemm")


def fitted(train, features, y, seed):
    start = time.perf_counter()
    model = RFMGPRegressor(features=features, random_state=seed).fit(train, y)
    return model, time.perf_counter() - start


def main():
    parser = parser_of(__doc__, TABLES)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warm_up()
    with results.table(
        if_unchanged("outputs", parser, options),
        "",
        "outputs",
        "outputs that share a GP",
        "interval score over separate fits'",
        "the worst output's",
        "joint coverage",
        "fit, s",
        "over one output's",
    ) as add:
        for name in options.only:
            train, test = load(options.data, name, options.seed)
            outputs = [column for column in train.column_names if column.startswith("target")]
            features = [column for column in train.column_names if column not in outputs]
            together, seconds = fitted(train, features, outputs, options.seed)
            report = together.evaluate(test)
            ratios = []
            times = []
            for output in outputs:
                alone, own_seconds = fitted(train, features, output, options.seed)
                ratios.append(report[output].interval_score / alone.evaluate(test).interval_score)
                times.append(own_seconds)
            add(
                name,
                len(outputs),
                len(together._model.sharing),
                f"{np.exp(np.log(ratios).mean()):.3f}",
                f"{max(ratios):.3f}",
                f"{report.joint_coverage:.3f}",
                f"{seconds:.0f}",
                f"{seconds / np.mean(times):.1f}",
            )


if __name__ == "__main__":
    main()
