"""What the tests share."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import mrcache

TESTS = Path(__file__).parent
ROOT = TESTS.parent.parent
EXAMPLES = ROOT / "examples/python"
PAGE = mmap.PAGESIZE


class Ledger:
    """A registrar that pins nothing. A key is its request."""

    def __init__(self):
        self.live = []
        self.made = 0

    def register(self, request):
        self.live.append(request)
        self.made += 1
        return request

    def deregister(self, key):
        self.live.remove(key)


def pages(count=4):
    return mmap.mmap(-1, count * PAGE, flags=mmap.MAP_PRIVATE)


def address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def wait_until_cached():
    """Host memory is served uncached while newly loaded libraries are searched for system calls."""
    with mrcache.Cache(id, id) as cache:
        for _ in range(6000):
            if not (why := cache.acquire(pages()).uncached):
                return
            time.sleep(0.01)
    raise AssertionError(why)


def run(*command, status=0, timeout=120, **variables):
    path = os.pathsep.join([str(TESTS), str(EXAMPLES), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {"PYTHONPATH": path.rstrip(os.pathsep)} | variables
    done = subprocess.run(
        command, env=variables, capture_output=True, text=True, timeout=timeout, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def python(code, **options):
    """Runs code in a new interpreter, which must print no complaint. Returns what it printed."""
    code = "import mrcache\nfrom rig import *\n" + textwrap.dedent(code)
    done = run(sys.executable, "-X", "faulthandler", "-c", code, **options)
    assert not done.stderr
    return done.stdout.strip()
