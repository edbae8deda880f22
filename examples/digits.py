"""Train a small network on scikit-learn's 1,797 handwritten digits, in seconds.

    pip install ".[examples]"
    python examples/digits.py digits.png

The digits are from the UCI Optical Recognition of Handwritten Digits set, by E. Alpaydin and C. Kaynak.
"""

import argparse

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from fastconv import nn, plot


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", default="digits.png", help="where to save the training curves")
    path = parser.parse_args().picture

    digits = load_digits()
    x, test_x, y, test_y = train_test_split(digits.images[:, None], digits.target, random_state=0)

    nn.manual_seed(0)
    model = nn.Sequential(
        nn.Standardize(std=16),
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(32 * 4 * 4, 10),
    )
    print(model.summary((1, 8, 8)))
    optimizer = nn.Adam(model.parameters(), lr=3e-3)
    history = nn.fit(model, x, y, epochs=15, batch_size=32, optimizer=optimizer, validation=(test_x, test_y), seed=0)
    print(f"test accuracy: {history.validation_accuracy[-1]:.2%}")
    plot.history(history, path=path)
    print(f"saved {path}")


if __name__ == "__main__":
    main()
