import pytest
from hypothesis import HealthCheck, settings

from fastconv import _parallel, _runtime

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=_runtime.instruction_sets())
def instruction_set(request):
    """Run a test on every instruction set that the CPU has, with scratch memory full of NaN."""
    previous = _runtime.instruction_set()
    _runtime.use_instruction_set(request.param)
    _parallel.poison_scratch(True)
    yield request.param
    _parallel.poison_scratch(False)
    _runtime.use_instruction_set(previous)
