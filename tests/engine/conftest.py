import pytest

from tests.engine.driver import embedded, on_valkey


@pytest.fixture
async def open_embedded(tmp_path):
    """Opens an embedded engine on the test's folder, or on another."""
    opened = []

    def start(folder=tmp_path / "data", **options):
        opened.append(embedded(folder, **options))
        return opened[-1]

    yield start
    for driver in opened:
        await driver.close()


@pytest.fixture
async def open_valkey():
    """Opens a Valkey engine, as one more node would. Name it after the servers, or closing waits for dead ones."""
    opened = []

    async def start(url, **options):
        opened.append(await on_valkey(url, **options))
        return opened[-1]

    yield start
    for driver in opened:
        await driver.close()


@pytest.fixture(params=["embedded", "standalone", "cluster"])
async def open_engine(request, open_embedded, open_valkey):
    """Opens each kind of engine, for the contract suite."""

    async def start(**bounds):
        if request.param == "embedded":
            return open_embedded(**bounds)
        return await open_valkey(request.getfixturevalue(f"{request.param}_url"), **bounds)

    return start


@pytest.fixture
async def engine(open_engine):
    return await open_engine()
