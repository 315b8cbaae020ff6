"""`python -m tests.support.census serve ...` runs a node with the cyclic collector off.

On SIGUSR1 it prints one line that lists the reference cycles which have become garbage since the last.
"""

import gc
import json
import signal
import types
from graphlib import CycleError, TopologicalSorter

from seawall.cli import main
from seawall.node.caching import invalidations
from seawall.node.subscriptions import following, patterns

MARK = "census: "
MAX_CYCLES = 100


def kind(thing):
    if isinstance(thing, types.FrameType):
        return f"frame of {thing.f_code.co_qualname}"
    if isinstance(thing, types.FunctionType | types.MethodType):
        return f"function {thing.__qualname__}"
    return f"{type(thing).__module__}.{type(thing).__qualname__}"


def cycles(garbage):
    """Each different cycle among these objects, as the kinds of its members."""
    by_id, found = {id(thing): thing for thing in garbage}, set()
    refers_to = {key: {id(each) for each in gc.get_referents(thing)} & by_id.keys() for key, thing in by_id.items()}
    for _ in range(MAX_CYCLES):
        try:
            TopologicalSorter(refers_to).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            found.add(" > ".join(kind(by_id[key]) for key in cycle))
            refers_to[cycle[0]].remove(cycle[1])
        else:
            return found or set(map(kind, garbage))
    return found


def report(*signal_arguments):
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    found = sorted(cycles(gc.garbage))
    gc.garbage.clear()
    gc.collect()
    print(MARK + json.dumps(found), flush=True)


if __name__ == "__main__":
    gc.disable()
    gc.enable = lambda: None
    # so that unused feeds are let go at once
    following.LINGER_US = patterns.QUIET_FOR_US = invalidations.KEPT_SECONDS = 0
    signal.signal(signal.SIGUSR1, report)
    main()
