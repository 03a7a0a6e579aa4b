"""Sends CUDA tensors that are freed, resized and allocated anew through NIXL, and checks the bytes.

It runs with PyTorch's expandable segments and without, and skips where there is no GPU. The agents
talk over loopback unless UCX_NET_DEVICES names a NIC, and only a NIC would show a stale key.

pip install mrcache nixl torch && python3 cuda_tensors.py
"""

import os
import subprocess
import sys
import time

import torch
from nixl_arrays import Link, cache_for

MIB = 1 << 20
TURNS = 12


def send_all(device: str) -> str:
    inbox = torch.empty((40 + 2 * TURNS) * MIB, dtype=torch.uint8)
    link = Link(inbox.data_ptr(), inbox.nbytes)
    with cache_for(link.sender) as cache:
        tensor = torch.empty(40 * MIB, dtype=torch.uint8, device=device)
        deadline = time.monotonic() + 30
        while why := cache.acquire(tensor).uncached:  # The monitors may take a moment to start.
            if time.monotonic() > deadline:
                raise SystemExit(f"error: the tensor is not cached: {why}")
            time.sleep(0.01)
        for turn in range(TURNS):
            for repeat in range(3):
                expected = tensor.random_(256).cpu()  # The copy waits for the stream.
                misses = cache.counters().misses
                with cache.acquire(tensor) as handle:
                    link.write(handle)
                if not torch.equal(expected, inbox[: tensor.nbytes]):
                    raise SystemExit(f"error: wrong bytes arrived in turn {turn}")
                if repeat > 0 and cache.counters().misses > misses:
                    raise SystemExit(f"error: a live tensor was registered again in turn {turn}")
            del expected
            cache.reclaim()
            if (count := cache.counters().registrations) != 1:
                raise SystemExit(f"error: one tensor has {count} registrations in turn {turn}")

            size = tensor.numel()
            if turn % 3 == 2:
                tensor.resize_(size + 2 * MIB)
                torch.cuda.empty_cache()
            else:
                del tensor
                torch.cuda.empty_cache()  # The driver may now hand out the address again.
                tensor = torch.empty(size, dtype=torch.uint8, device=device)
        counters = cache.counters()
    kept = counters.misses - sum(counters.uncached.values())
    return f"every byte arrived, with {kept} cached registrations in {TURNS} turns"


def main() -> None:
    if len(sys.argv) > 1:
        print(send_all(device=sys.argv[1]))
    elif not torch.cuda.is_available():
        print("skipped: PyTorch finds no CUDA device")
    else:
        for option in ("expandable_segments:False", "expandable_segments:True"):
            print(option, flush=True)
            variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": option}
            subprocess.run([sys.executable, __file__, "cuda"], env=variables, check=True)


if __name__ == "__main__":
    main()
