import pytest

from fastconv import _fft
from fastconv._core import runtime
from fastconv.filters import _engine, _transformed


@pytest.fixture
def prefer_fft(monkeypatch):
    """Make the FFT look free, and list its runs."""
    runs, correlate = [], _fft.Spectra.correlate

    def watched(*arguments):
        runs.append(arguments[0].problem)
        return correlate(*arguments)

    runtime.forget_plans()
    monkeypatch.setattr(_engine, "_SMALL_JOB_CYCLES", 0)
    monkeypatch.setattr(_engine, "_SMALL_KERNEL", 0)
    monkeypatch.setattr(_fft, "CYCLES_PER_CALL", 0)
    monkeypatch.setattr(_transformed, "_FEWEST_CYCLES_PER_OUTPUT", 0)
    monkeypatch.setattr(_transformed.Transformed, "cycles", lambda job, dtype: 0)
    monkeypatch.setattr(_fft.Spectra, "correlate", watched)
    yield runs
    runtime.forget_plans()
