import numpy as np

def mark_classes(
    out: np.ndarray, labels: np.ndarray, one: np.ndarray, outer: int, classes: int, threads: int
) -> bool: ...
