"""Times a hit from Python, for `cargo xtask bench`: bench.py WAY KIND COUNT prints nanoseconds.

Each way gets the key of each of COUNT arrays in turn. The time of the bare loop is subtracted.
"""

import sys
import time
import timeit
from typing import Any

import mrcache

ADDRESSES = {
    "numpy": "array.ctypes.data",
    "torch": "array.data_ptr()",
}
WAYS = {
    "dictionary": "keys[{address}]",
    "acquire": "cache.acquire(array).key",
    "with": "with cache.acquire(array) as handle: handle.key",
}


def main() -> None:
    way, kind, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
    arrays = [__import__(kind).ones(4096) for _ in range(count)]
    cache, address = mrcache.Cache(id, id), ADDRESSES[kind]
    keys = {eval(address, {"array": array}): 0 for array in arrays}
    while any(cache.acquire(array).uncached for array in arrays):
        time.sleep(0.01)
    names: dict[str, Any] = {"cache": cache, "keys": keys, "arrays": arrays * (2000 // count)}

    def best(statement: str) -> float:
        loop = f"for array in arrays:\n    {statement}"
        return min(
            timeit.repeat(loop, timer=time.thread_time, globals=names, number=1, repeat=100)
        ) / len(names["arrays"])

    misses = cache.counters().misses
    seconds = best(WAYS[way].format(address=address)) - best("pass")
    if cache.counters().misses > misses:
        raise SystemExit("error: some requests were not hits")
    print(seconds * 1e9)


if __name__ == "__main__":
    main()
