import signal

import pytest
from hypothesis import HealthCheck, settings
from support import VERSIONS, Targets, find_python, require

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("quick")

# A shell ignores SIGINT for a job in the background, and the programs under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_terminal_summary(terminalreporter):
    if missing := [version for version in VERSIONS if not find_python(version)]:
        terminalreporter.write_line(
            f"not tested: CPython {', '.join(missing)}; `make pythons` installs them", yellow=True
        )


@pytest.fixture
def python(request):
    """The interpreter that `support.on_versions` asks for."""
    return require(find_python(request.param), f"CPython {request.param}")


@pytest.fixture
def targets():
    with Targets() as started:
        yield started


@pytest.fixture(scope="module")
def browser():
    from judges import chromium

    with chromium() as launched:
        yield launched
