"""Handwritten digits: probabilities, and sets that hold the true digit 95% of the time."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from scalerfm import RFMGPClassifier


def main():
    x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    model = RFMGPClassifier(calibration_fraction=0.25, random_state=0).fit(x, y)
    print(model.evaluate(x_test, y_test))

    sets = model.predict_set(x_test, coverage=0.99)
    hardest = sets.sum(1).argmax()
    print(f"This {y_test[hardest]} could be any of {model.classes_[sets[hardest]]}")


if __name__ == "__main__":
    main()
