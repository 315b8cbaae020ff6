import pytest

from tests.engine.driver import embedded


@pytest.fixture
async def open_embedded(tmp_path):
    """Opens an embedded engine on the test's folder, or on another."""
    opened = []

    def start(folder=tmp_path / "data", **bounds):
        opened.append(embedded(folder, **bounds))
        return opened[-1]

    yield start
    for driver in opened:
        await driver.close()


@pytest.fixture(params=["embedded", "embedded in memory"])
async def engine(request, open_embedded):
    """Each kind of engine, for the contract suite."""
    return open_embedded() if request.param == "embedded" else open_embedded(None)
