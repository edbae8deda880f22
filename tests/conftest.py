import pytest
from hypothesis import HealthCheck, settings

from fastconv._core import parallel, runtime

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=runtime.instruction_sets())
def instruction_set(request):
    """Run a test on every instruction set that the CPU has, with scratch memory full of NaN."""
    previous = runtime.instruction_set()
    runtime.use_instruction_set(request.param)
    parallel.poison_scratch(True)
    yield request.param
    parallel.poison_scratch(False)
    runtime.use_instruction_set(previous)
