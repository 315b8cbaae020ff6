"""A node uses no set-up in which a primary that restarts at once could wipe acknowledged writes from its replicas."""

import pytest

from seawall import Invalid
from seawall.engine import contract as ops
from seawall.engine.valkey.net import address
from seawall.engine.valkey.shards import restarts
from tests.support.processes import ValkeyProcess
from tests.support.waiting import until


@pytest.fixture(scope="module")
def shared_pair(tmp_path_factory):
    with ValkeyProcess(tmp_path_factory.mktemp("pair"), supervised=False) as primary, primary.replica() as replica:
        yield primary, replica


@pytest.fixture
def pair(shared_pair):
    """An empty primary and its replica that somebody else restarts, and that sync every write."""
    shared_pair[0].call("FLUSHALL")
    for server in shared_pair:
        server.call("CONFIG", "SET", "appendonly", "yes", "appendfsync", "always", "no-appendfsync-on-rewrite", "no")
    return shared_pair


async def increment(engine):
    return await engine.write(ops.Increment(0, b"n", 1))


@pytest.mark.parametrize("role", [0, 1], ids=["primary", "replica"])
@pytest.mark.parametrize(
    ("name", "value", "cure"),
    [
        ("appendfsync", "everysec", "Set appendfsync to always"),
        ("appendonly", "no", "Set appendonly to yes and appendfsync to always"),
        ("no-appendfsync-on-rewrite", "yes", "Set no-appendfsync-on-rewrite to no"),
    ],
)
async def test_a_server_whose_disk_can_lack_writes_is_refused_with_the_cure(pair, open_valkey, role, name, value, cure):
    pair[role].call("CONFIG", "SET", name, value)
    with pytest.raises(Invalid, match=rf"127.0.0.1:{pair[role].port} .*{cure}.*cluster up.*restarts=held"):
        await open_valkey(pair[0].url)
    assert pair[0].call("DBSIZE") == 0


async def test_the_operators_word_that_restarts_are_held_is_enough(pair, open_valkey):
    for server in pair:
        server.call("CONFIG", "SET", "appendonly", "no")
    assert await increment(await open_valkey(f"{pair[0].url}?restarts=held")) == 1


async def test_one_copy_has_no_replica_to_wipe(tmp_path, open_valkey):
    with ValkeyProcess(tmp_path, "--appendonly", "yes", "--appendfsync", "no", supervised=False) as server:
        engine = await open_valkey(server.url, copies=1)
        assert await increment(engine) == 1
        await engine.close()


async def test_a_user_who_is_denied_config_must_vouch_for_appendfsync(pair, open_valkey):
    for server in pair:
        server.call("ACL", "SETUSER", "app", "on", ">pw", "~*", "&*", "+@all", "-@admin")
    url = pair[0].url.replace("://", "://app:pw@")
    with pytest.raises(Invalid, match=r"CONFIG GET.*\?appendfsync=always"):
        await open_valkey(url)
    assert await increment(await open_valkey(f"{url}?appendfsync=always")) == 1
    pair[0].call("CONFIG", "SET", "appendonly", "no")
    with pytest.raises(Invalid, match="Set appendonly to yes"):
        await open_valkey(f"{url}?appendfsync=always")


async def test_the_operators_word_does_not_override_what_the_node_can_see(pair, open_valkey):
    pair[0].call("CONFIG", "SET", "appendfsync", "everysec")
    with pytest.raises(Invalid, match="has appendfsync everysec"):
        await open_valkey(f"{pair[0].url}?appendfsync=always")


@pytest.mark.slow
async def test_writes_stop_while_the_primary_is_changed_to_sync_less(pair, open_valkey):
    engine = await open_valkey(pair[0].url)

    async def is_refused():
        return "Set appendfsync to always" in str(await increment(engine))

    async def is_accepted():
        return isinstance(await increment(engine), int)

    pair[0].call("CONFIG", "SET", "appendfsync", "everysec")
    await until(is_refused)
    pair[0].call("CONFIG", "SET", "appendfsync", "always")
    await until(is_accepted)


@pytest.mark.slow
async def test_a_replica_that_is_changed_to_sync_less_is_logged_and_writes_go_on(pair, open_valkey, caplog):
    engine = await open_valkey(pair[0].url)
    pair[1].call("CONFIG", "SET", "appendfsync", "no")
    await until(lambda: f"if this replica is promoted: Valkey at 127.0.0.1:{pair[1].port}" in caplog.text)
    assert await increment(engine) == 1


@pytest.mark.parametrize(
    ("folder", "expected"),
    [("10.0.0.1-7400", True), ("fd00::1-7400", True), ("db-1", False), ("db-7400", False), ("10.0.0.1-1", False)],
)
def test_only_a_folder_named_for_an_address_and_the_servers_port_shows_seawalls_supervisor(folder, expected):
    assert restarts.is_supervised({"config_file": f"/srv/servers/{folder}/server.conf", "tcp_port": "7400"}) is expected


@pytest.mark.parametrize("option", ["restarts=yes", "restarts", "appendfsync=everysec"])
def test_a_word_that_promises_nothing_is_refused(option):
    with pytest.raises(Invalid, match="has only one value"):
        address.parse(f"valkey://host?{option}")
