"""Sends NumPy arrays from one NIXL agent to another, with the sender's registrations cached.

pip install mrcache nixl numpy && python3 nixl_arrays.py
"""

import os
from functools import partial
from typing import Any

import numpy as np

import mrcache


def memory_type(device: int | None) -> str:
    return "DRAM" if device is None else "VRAM"


def register_with(agent: Any, request: mrcache.Request) -> Any:
    region = (request.address, request.nbytes, request.device or 0, "")
    return agent.register_memory([region], memory_type(request.device))


def cache_for(agent: Any) -> mrcache.Cache:
    return mrcache.Cache(partial(register_with, agent), agent.deregister_memory)


class Link:
    """Two agents in this process. The receiver has one inbox in host memory."""

    def __init__(self, inbox: int, nbytes: int) -> None:
        if "UCX_NET_DEVICES" not in os.environ:
            # Loopback needs no verbs, whose copy in NIXL 1.5's wheel can crash at exit.
            os.environ.update(UCX_NET_DEVICES="lo", UCX_MODULES="^ib,rdmacm")
        from nixl import nixl_agent, nixl_agent_config

        self.inbox = inbox
        self.sender = nixl_agent("sender", nixl_agent_config(enable_prog_thread=False))
        self.receiver = nixl_agent("receiver", nixl_agent_config(enable_prog_thread=False))
        self.receiver.register_memory([(inbox, nbytes, 0, "")], "DRAM")
        self.sender.add_remote_agent(self.receiver.get_agent_metadata())

    def write(self, handle: mrcache.Handle) -> None:
        """Copies the acquired bytes to the start of the inbox, and waits until they are there."""
        source = [(handle.address, handle.nbytes, handle.device or 0)]
        transfer = self.sender.initialize_xfer(
            "WRITE",
            self.sender.get_xfer_descs(source, memory_type(handle.device)),
            self.sender.get_xfer_descs([(self.inbox, handle.nbytes, 0)], "DRAM"),
            "receiver",
        )
        state = self.sender.transfer(transfer)
        while state == "PROC":
            self.receiver.get_new_notifs()  # It has no thread to make progress.
            state = self.sender.check_xfer_state(transfer)
        transfer.release()
        if state != "DONE":
            raise RuntimeError("the transfer has failed")


def main() -> None:
    inbox = np.empty(40 << 20, np.uint8)
    link = Link(inbox.ctypes.data, inbox.nbytes)
    with cache_for(link.sender) as cache:
        for first in range(0, 12, 4):
            message = np.empty_like(inbox)  # Python frees the last one, and the cache notices.
            for value in range(first, first + 4):
                message.fill(value)
                with cache.acquire(message) as handle:
                    link.write(handle)
                if not np.array_equal(message, inbox):
                    raise SystemExit("error: wrong bytes arrived")
        counters = cache.counters()
    print(f"every byte arrived: hits={counters.hits} misses={counters.misses}")


if __name__ == "__main__":
    main()
