"""Correlation by FFT, for convolution layers and filters alike."""

from fastconv._fft.gradient import gradient_cycles, weight_gradient
from fastconv._fft.overlap_save import Output, Spectra, by_group
from fastconv._fft.tiling import CYCLES_PER_CALL, FftProblem, best_tile, problem_for, rounding_error

__all__ = [
    "CYCLES_PER_CALL",
    "FftProblem",
    "Output",
    "Spectra",
    "best_tile",
    "by_group",
    "gradient_cycles",
    "problem_for",
    "rounding_error",
    "weight_gradient",
]
