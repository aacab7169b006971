"""The coverage of 90% intervals for totals, beside that of adding up the rows' variances."""

import warnings

import numpy as np
import pandas as pd
from scipy.special import ndtri

import results
from harness import parser_of
from scalerfm import RFMGPRegressor

COVERAGE = 0.9
COLUMNS = "", "Fits", "Totals", "Covered", "Range over fits", "If independent", "Times as wide"


def scored(model, test, by):
    """For each total: covered, covered if rows were independent, and the ratio of the two widths."""
    totals = model.predict_total(test, by, coverage=COVERAGE).to_pandas()
    variance = model.predict(test, return_std=True)[1] ** 2
    sums = test.assign(variance=variance).groupby(by)[["target", "variance"]].sum().to_numpy()
    truth = sums[:, 0]
    independent = ndtri((1 + COVERAGE) / 2) * np.sqrt(sums[:, 1])
    return np.c_[
        (totals.lower <= truth) & (truth <= totals.upper),
        np.abs(truth - totals.total) <= independent,
        (totals.upper - totals.lower) / (2 * independent),
    ]


def report(name, fits, add):
    covered, if_independent, ratios = np.concatenate(fits).T
    by_fit = [each[:, 0].mean() for each in fits]
    add(
        name,
        len(fits),
        f"{len(covered):,}",
        f"{covered.mean():.3f}",
        f"{min(by_fit):.2f} to {max(by_fit):.2f}",
        f"{if_independent.mean():.3f}",
        f"{np.median(ratios):.1f}",
    )


def groups(n_groups, shared_sd, rng):
    """Of 5 to 60 rows, whose own noise has sd 1."""
    group = np.repeat(np.arange(n_groups), rng.integers(5, 61, n_groups))
    a, b = rng.uniform(-2, 2, (2, len(group)))
    level = rng.integers(50, size=len(group))
    noise = shared_sd * rng.normal(size=n_groups)[group] + rng.normal(size=len(group))
    target = np.sin(2 * a) + b / 2 + np.cos(level) + noise
    columns = {"a": a, "b": b, "level": level.astype(str), "group": group, "tens": group // 10}
    return pd.DataFrame(columns | {"target": target})


def generated(add):
    for n_groups, shared_sd in (600, 0.7), (50, 0.7), (600, 0):
        fits = {"group": [], "tens": []} if shared_sd else {"level": []}
        for seed in range(5):
            rng = np.random.default_rng(seed)
            train = groups(n_groups, shared_sd, rng)
            test = groups(1_000, shared_sd, rng)
            model = RFMGPRegressor(features=["a", "b", "level"], effort="fast", random_state=seed)
            model.fit(train, "target", groups="group" if shared_sd else None)
            for by, own in fits.items():
                own.append(scored(model, test, by))
        for by, own in fits.items():
            report(f"{n_groups} groups that share sd {shared_sd}, by {by}", own, add)


def chem97(folder, add):
    table = pd.read_parquet(folder / "chem97.parquet")
    fits = {"school": [], "lea": []}
    for seed in range(5):
        schools = np.random.default_rng(seed).permutation(np.unique(table.school))
        unseen = table.school.isin(schools[: len(schools) * 3 // 10])
        model = RFMGPRegressor(random_state=seed).fit(table[~unseen], "target", groups="school")
        for by, own in fits.items():
            own.append(scored(model, table[unseen], by))
    for by, own in fits.items():
        report(f"chem97's unseen schools, by {by}", own, add)


def nycflights13(folder, add):
    """Each of the last six months is predicted from those before it."""
    table = pd.read_parquet(folder / "nycflights13.parquet")
    fits = {"day": [], "day and origin": []}
    for month in range(7, 13):
        model = RFMGPRegressor(order_by="time_hour", effort="fast", random_state=0)
        model.fit(table[table.month < month], "target")
        for by, own in fits.items():
            own.append(scored(model, table[table.month == month], ["month", *by.split(" and ")]))
    for by, own in fits.items():
        report(f"nycflights13's next month, by {by}", own, add)


def matern_field(side, order, reach, rng):
    """On a square grid, with unit variance, by the FFT of one that is twice as wide."""
    squared = np.fft.fftfreq(2 * side, 1 / (2 * np.pi * reach)) ** 2
    spectrum = (2 * order + squared + squared[:, None]) ** -(order + 1)
    white = np.fft.fft2(rng.normal(size=spectrum.shape))
    return np.fft.ifft2(white * np.sqrt(spectrum / spectrum.mean())).real[:side, :side].ravel()


def regions(test, whole, columns, cells):
    """With each row's cell in a square grid over the whole table, where that has 20 test rows."""
    low, high = whole[columns].min(), whole[columns].max()
    places = (cells * (test[columns] - low) / (high - low)).astype(int).clip(upper=cells - 1)
    test = test.assign(region=places @ [cells, 1])
    return test[test.groupby("region").region.transform("size") >= 20]


def field(add):
    """A Matérn field with noise of sd 0.1. Another field's peaks hide a third of it, as clouds do."""
    side = 120
    for order in 0.5, 1.5:
        fits = []
        for seed in range(3):
            rng = np.random.default_rng(seed)
            table = pd.DataFrame(
                np.indices((side, side)).reshape(2, -1).T / side, columns=["a", "b"]
            )
            table["target"] = matern_field(side, order, 15, rng) + 0.1 * rng.normal(size=side**2)
            clouds = matern_field(side, 2.5, 8, rng)
            hidden = clouds > np.quantile(clouds, 2 / 3)
            model = RFMGPRegressor(random_state=seed).fit(table[~hidden], "target")
            fits.append(scored(model, regions(table[hidden], table, ["a", "b"], 12), "region"))
        report(f"Regions in the gaps of a Matérn {order} field", fits, add)


def satellite(folder, add):
    table = pd.read_parquet(folder / "published/heaton-satellite.parquet")
    columns = ["Lon", "Lat"]
    train, test = (table[table.split == part] for part in ("train", "test"))
    model = RFMGPRegressor(features=columns, random_state=0).fit(train, "target")
    cells = regions(test, table, columns, 20)
    fits = [scored(model, cells, "region")]
    report("heaton-satellite's gaps, by cells of a 20 x 20 grid", fits, add)


def shared(folder):
    with results.table("totals", *COLUMNS) as add:
        generated(add)
        chem97(folder, add)
        nycflights13(folder, add)


def gaps(folder):
    with results.table("totals-in-gaps", *COLUMNS) as add:
        field(add)
        satellite(folder, add)


def main():
    parts = {each.__name__: each for each in (shared, gaps)}
    options = parser_of(__doc__, parts).parse_args()
    warnings.simplefilter("once", UserWarning)
    for name in options.only:
        parts[name](options.data)


if __name__ == "__main__":
    main()
