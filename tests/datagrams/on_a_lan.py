"""Real hosts, with loss made by nftables. `test_lan.py` runs these in a network namespace of their own."""

import asyncio
import socket
import subprocess

import pytest

import seawall
from bench.lan import DATAGRAM_FLAGS, NODE, TOKEN, Lan
from bench.listeners import HEAD, TOPIC, Listeners
from tests.support.processes import SEAWALL, NodeProcess, environment
from tests.support.waiting import TIMEOUT_S, take, until

RECEIVE_TTL = 12  # IP_RECVTTL


@pytest.fixture(scope="module")
def lan():
    with Lan() as lan:
        yield lan


@pytest.fixture(scope="module")
def node(lan, tmp_path_factory):
    patient = "--repair-age", "30s"  # so that a busy machine loses nothing
    node = NodeProcess(tmp_path_factory.mktemp("node"), *DATAGRAM_FLAGS, *patient).start()
    yield node
    assert node.stop() == 0 and "Traceback" not in node.log


@pytest.fixture
async def fabric(node):
    async with seawall.connect(node.url, token=TOKEN) as fabric:
        yield fabric


@pytest.fixture
def listen(node):
    started = []

    def start(host, count=1, **options):
        started.append(Listeners(host.prefix, f"seawall://:{TOKEN}@{NODE}:{node.port}", count, **options))
        return started[-1]

    yield start
    for listeners in started:
        listeners.close()


async def publish(fabric, start, count, size=100):
    values = [HEAD.pack(number, 0).ljust(size, b"x") for number in range(start, start + count)]
    await fabric.topic(TOPIC, type=bytes).publish_many(values)
    return start + count


async def test_five_percent_loss_is_repaired_with_no_loss_at_all(lan, fabric, listen):
    hosts = [lan.host() for _ in range(3)]
    for host in (lan.here, *hosts):
        host.drop("meta l4proto udp", 5)  # hellos and NAKs too
    transports = "udp", "multicast", "multicast"
    listeners = [listen(host, 2, transport=t, max_lag=10**6) for host, t in zip(hosts, transports, strict=True)]
    for each in listeners:
        each.wait_until_subscribed()
    published = 0
    for round in range(200):
        published = await publish(fabric, published, *((100, 100) if round % 40 else (1, 200_000)))
    for each in listeners:
        for found in each.findings(published):
            assert (found["delivered"], found["lost"], found["misordered"]) == (published, 0, 0)
    assert all(host.dropped() > 50 for host in hosts) and lan.here.dropped()
    lan.here.drop()


async def test_a_crybaby_raises_an_alert_is_told_of_its_muting_and_costs_the_other_nothing(lan, fabric, listen):
    host = lan.host()
    crybaby = listen(host, transport="multicast", name="crybaby", max_age=0.5)
    sound = listen(lan.host(), transport="multicast", max_lag=10**6)
    crybaby.wait_until_subscribed(), sound.wait_until_subscribed()
    host.drop("meta l4proto udp", 50)
    async with fabric.topic(seawall.ALERTS, type=seawall.Alert).subscribe() as alerts:
        published = 0

        async def muted():
            nonlocal published
            published = await publish(fabric, published, 30, 1300)
            return any("gets no repairs" in each.reason for each in await fabric.receivers())

        await until(muted, 90)
        published = await publish(fabric, published, 30, 1300)
        while (receiver := (await alerts.next(TIMEOUT_S)).value.receiver).name != "crybaby":
            pass
    assert (receiver.state, receiver.transport) == ("slow", "multicast")
    (found,), (other,) = crybaby.findings(published), sound.findings(published)
    assert (found["missing"], found["misordered"]) == (0, 0) and "repairs none" in str(found["reasons"])
    assert (other["delivered"], other["misordered"]) == (published, 0)


def test_a_network_that_does_not_carry_the_datagrams_gives_an_error_that_says_which(lan, listen):
    deaf, blind = lan.host(), lan.host()
    deaf.drop("ip daddr 224.0.0.0/4")
    blind.drop("meta l4proto udp")
    attempts = listen(deaf, transport="multicast"), listen(blind, transport="udp")
    for attempt, words in zip(attempts, ("carried no multicast", "from the node's UDP port"), strict=True):
        with pytest.raises(ChildProcessError, match=f"Unavailable: .*{words}"):
            attempt.wait_until_subscribed()


async def test_receivers_on_the_nodes_machine_share_a_group_as_others_come_and_go(fabric):
    topic = fabric.topic("local")
    async with topic.subscribe(transport="multicast") as first:
        position = await topic.publish(0)
        await topic.publish(1)
        await take(first, 2)
        async with topic.subscribe(transport="multicast", since=position) as late:
            assert (await late.next(TIMEOUT_S)).value == 1
        for number in range(2, 80):  # while the group changes its key
            await topic.publish(number)
            assert (await first.next(TIMEOUT_S)).value == number
            await asyncio.sleep(0.01)


async def test_a_group_has_the_stated_address_and_ttl_and_a_topic_to_itself(lan, start_node):
    node = start_node(*DATAGRAM_FLAGS, "--multicast-groups", "239.255.9.9/32", "--multicast-ttl", 3)
    with socket.socket(type=socket.SOCK_DGRAM) as tap:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        tap.setsockopt(socket.IPPROTO_IP, RECEIVE_TTL, 1)
        tap.settimeout(TIMEOUT_S)
        tap.bind(("239.255.9.9", 7390))
        async with seawall.connect(node.url, token=TOKEN) as fabric:
            async with fabric.topic("one").subscribe(transport="multicast"):
                _, ((_, _, ttl),), _, (source, _) = tap.recvmsg(2000, 100)
                assert (memoryview(ttl).cast("i")[0], source) == (3, NODE)
                with pytest.raises(seawall.Overloaded, match="multicast_groups"):
                    await fabric.topic("two").subscribe(transport="multicast")
            await fabric.topic("two").subscribe(transport="multicast")


async def test_a_token_that_may_only_read_needs_a_rule_to_join_a_group(lan, start_node):
    config = '[[tokens]]\nname = "r"\nsecret = "reader"\nread = "*"\n[[rules]]\nfeed = "open"\nallow_multicast = true'
    async with seawall.connect(start_node(*DATAGRAM_FLAGS, config=config).url, token="reader") as fabric:
        with pytest.raises(seawall.Denied, match="allow_multicast"):
            await fabric.topic("other").subscribe(transport="multicast")
        await fabric.topic("other").subscribe(transport="udp")
        assert (await fabric.topic("open").subscribe(transport="multicast")).stats.connected


def test_an_interface_that_the_machine_lacks_stops_the_node(lan, tmp_path):
    flags = ["--port", "0", "--data", tmp_path, *DATAGRAM_FLAGS, "--multicast-interface", "10.73.0.250"]
    result = subprocess.run([*SEAWALL, "serve", *flags], capture_output=True, text=True, env=environment(), timeout=60)
    assert result.returncode == 1 and "multicast_interface must be" in result.stderr
