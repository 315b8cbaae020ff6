"""Every scenario, in the order of a full run."""

from bench.scenarios import (
    callers,
    cascade,
    catch_up,
    client,
    commands,
    fanout,
    flagging,
    gate,
    hot_keys,
    mob,
    node_overload,
    scale,
    snapshot,
    spool,
    stalled_mix,
    valkey,
)

SCENARIOS = [
    *fanout.SCENARIOS,
    *commands.SCENARIOS,
    client.SCENARIO,
    spool.SCENARIO,
    *scale.SCENARIOS,
    snapshot.SCENARIO,
    *stalled_mix.SCENARIOS,
    flagging.SCENARIO,
    catch_up.SCENARIO,
    *valkey.SCENARIOS,
    *hot_keys.SCENARIOS,
    mob.SCENARIO,
    node_overload.SCENARIO,
    *gate.SCENARIOS,
    cascade.SCENARIO,
    callers.SCENARIO,
]
