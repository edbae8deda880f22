"""Blur an array on disk that is four times as large as all the memory of a local Dask cluster's workers.

Needs `pip install ".[dask]" "distributed>=2024.8"`, and temporary disk space of twice the array's size.
"""

import argparse
import resource
import sys
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import Client

import fastconv as fc

WIDTH, CHUNK_ROWS, SIGMA, RADIUS = 8192, 256, 2.0, 8


class RowsOnDisk:
    """A float32 file that is read and written by whole rows. A memory map's pages would count as a worker's own."""

    dtype, ndim = np.dtype(np.float32), 2

    def __init__(self, path, rows):
        self.path, self.shape = path, (rows, WIDTH)

    def __getitem__(self, index):
        rows = range(self.shape[0])[index[0]]
        values = np.fromfile(self.path, self.dtype, len(rows) * WIDTH, offset=rows.start * WIDTH * 4)
        return values.reshape(-1, WIDTH)[:, index[1]]

    def __setitem__(self, index, values):
        with open(self.path, "r+b") as file:
            file.seek(index[0].start * WIDTH * 4)
            values.tofile(file)


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(folder, workers, limit):
    rows = -(-4 * workers * limit // (WIDTH * 4 * CHUNK_ROWS)) * CHUNK_ROWS
    source, target = RowsOnDisk(Path(folder, "source"), rows), RowsOnDisk(Path(folder, "target"), rows)
    random = np.random.default_rng(0)
    with open(source.path, "wb") as file:
        for _ in range(0, rows, CHUNK_ROWS):
            random.random((CHUNK_ROWS, WIDTH), np.float32).tofile(file)
    target.path.touch()

    image = da.from_array(source, chunks=(CHUNK_ROWS, WIDTH))
    blurred = fc.ndimage.gaussian_filter(image, SIGMA, radius=RADIUS)  # lazy: nothing is read yet
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with Client(
        n_workers=workers, threads_per_worker=1, memory_limit=limit, local_directory=folder, **loopback
    ) as client:
        da.store(blurred, target, lock=False)
        peak = max(client.run(peak_bytes).values())

    for seam in range(0, rows + 1, CHUNK_ROWS):
        start, stop = max(seam - RADIUS, 0), min(seam + RADIUS, rows)
        first = max(start - RADIUS, 0)
        expected = fc.ndimage.gaussian_filter(source[first : stop + RADIUS, :], SIGMA, radius=RADIUS)
        np.testing.assert_allclose(target[start:stop, :], expected[start - first : stop - first], atol=1e-6)
    print(
        f"filtered {image.nbytes >> 20} MiB on {workers} workers of {limit >> 20} MiB, the fullest at {peak >> 20} MiB"
    )
    print("every seam between chunks has the values of a filter in memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--memory", type=int, default=400, help="each worker's limit, in MiB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(folder, options.workers, options.memory << 20)
