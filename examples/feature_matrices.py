"""Draw the full and the diagonal feature matrix that a table teaches, as the GP-RFM paper does for kin8nm."""

import argparse

import matplotlib.pyplot as plt

from scalerfm import RFMRegressor


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="a Parquet file")
    parser.add_argument("--target", default="target")
    parser.add_argument("--out", default="feature_matrices.png")
    options = parser.parse_args()

    figure, panels = plt.subplots(1, 2, figsize=(11, 5), layout="constrained")
    for panel, form in zip(panels, ("full", "diagonal"), strict=True):
        model = RFMRegressor(feature_matrix=form, random_state=0).fit(options.table, options.target)
        matrix, names = model.feature_matrix_, model.encoded_feature_names_
        image = panel.imshow(matrix / matrix.max(), cmap="RdBu_r", vmin=-1, vmax=1)
        panel.set_title(f"{form} M")
        panel.set_xticks(range(len(names)), names, rotation=90)
        panel.set_yticks(range(len(names)), names)
        print(f"{form}: the most important column is {model.feature_names_in_[model.feature_importances_.argmax()]}")
    figure.colorbar(image)
    figure.savefig(options.out)


if __name__ == "__main__":
    main()
