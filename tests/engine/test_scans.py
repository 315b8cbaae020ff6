"""The size of a scan's pages, and scans of keys alone."""

from seawall.engine import contract as ops
from tests.support.waiting import until


async def pages(engine, name, **options):
    found = [await engine.read(ops.Scan(0, name, 0, 1000, **options))]
    while found[-1].cursor:
        found.append(await engine.read(ops.Scan(0, name, found[-1].cursor, 1000, **options)))
    return found


async def test_a_page_of_values_is_bounded_in_bytes(engine):
    keys = [b"m:%d" % n for n in range(40)]
    await engine.write(ops.Set(0, keys, [bytes(50_000)] * 40))
    for name in (None, b"m"):
        found = await pages(engine, name)
        assert sorted(key for page in found for key in page.keys) == sorted(keys)
        assert max(sum(map(len, page.values)) for page in found) < 300_000


async def test_a_scan_without_values_gives_their_sizes_and_leaves_out_expired_keys(engine):
    sizes = {b"m:%d" % n: n * 500 for n in range(40)}
    await engine.write(
        ops.Set(0, [b"m:small", b"m:large", b"m:39"], [b"", bytes(50_000), b""], ttl=1),
        ops.Set(0, list(sizes), list(map(bytes, sizes.values()))),
    )

    async def expired():
        return await engine.read(ops.Get(0, [b"m:small", b"m:large"])) == [None, None]

    await until(expired)
    (page,) = await pages(engine, b"m", with_values=False)
    assert dict(zip(page.keys, page.sizes, strict=True)) == sizes
