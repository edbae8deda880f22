from collections.abc import Sequence

import numpy as np

def multiply(spectra: np.ndarray, kernel: np.ndarray, out: np.ndarray) -> None: ...
def is_even(
    cells: np.ndarray, blocks_by_axis: Sequence[tuple[int, int, int]], ratio: float, ceiling: float
) -> bool: ...
