"""Watch three 3x3 filters learn to find horizontal lines, vertical lines and crossings.

pip install matplotlib
python examples/line_filters.py line_filters.png
"""

import argparse

import numpy as np

from fastconv import nn, plot

NAMES = ("horizontal lines", "vertical lines", "crossings")


def pictures(count, random, size=16):
    """Noisy pictures of lines, and for each a mask of the pixels that each filter should find."""
    rows, columns = np.zeros((2, count, size, size), bool)
    for index in range(count):
        # Lines keep a pixel's distance from one another and from the edge.
        rows[index, random.choice(range(1, size - 2, 2), 2, replace=False) + random.integers(2)] = True
        columns[index, :, random.choice(range(1, size - 2, 2), 2, replace=False) + random.integers(2)] = True
    images = (rows | columns) + random.normal(0, 0.1, rows.shape)
    return images[:, None], np.stack([rows, columns, rows & columns], axis=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("picture", nargs="?", default="line_filters.png", help="where to save the filters")
    path = parser.parse_args().picture

    random = np.random.default_rng(0)
    (x, y), (test_x, test_y) = pictures(512, random), pictures(128, random)
    nn.manual_seed(0)
    model = nn.Conv2d(1, 3, 3, padding=1, padding_mode="replicate")
    optimizer = nn.Adam(model.parameters(), lr=0.1)
    nn.fit(
        model, x, y, epochs=60, optimizer=optimizer, loss=nn.binary_cross_entropy_with_logits, seed=0, progress=False
    )

    found = model.predict(test_x) > 0
    for index, name in enumerate(NAMES):
        hits, wanted = found[:, index], test_y[:, index]
        print(f"{name}: overlap with the truth {(hits & wanted).sum() / (hits | wanted).sum():.1%}")
        print(model.weight.data[index, 0].round(1))
    plot.filters(model, titles=NAMES, path=path)
    print(f"saved {path}")


if __name__ == "__main__":
    main()
