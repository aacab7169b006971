"""Draw a table's full and diagonal feature matrices, as the GP-RFM paper does for kin8nm."""

import argparse

import matplotlib.pyplot as plt

from scalerfm import RFMRegressor, plot


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="a Parquet file")
    parser.add_argument("--target", default="target")
    parser.add_argument("--out", default="feature_matrices.png")
    options = parser.parse_args()

    figure, panels = plt.subplots(1, 2, figsize=(11, 5), layout="constrained")
    for panel, form in zip(panels, ("full", "diagonal"), strict=True):
        model = RFMRegressor(feature_matrix=form, random_state=0)
        model.fit(options.table, options.target)
        plot.feature_matrix(model, ax=panel).set_title(f"{form} M")
        most_important = model.feature_names_in_[model.feature_importances_.argmax()]
        print(f"{form}: the most important column is {most_important}")
    figure.savefig(options.out)


if __name__ == "__main__":
    main()
