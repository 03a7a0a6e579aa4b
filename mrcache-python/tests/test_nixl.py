"""NIXL's own wheel, between two agents of one process."""

import importlib.util
import json
import sys
import sysconfig

import pytest
from rig import EXAMPLES, ROOT, TESTS, run

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("nixl"), reason="there is no nixl")


@pytest.fixture(scope="module")
def churn(tmp_path_factory):
    library = tmp_path_factory.mktemp("pins") / "libpins.so"
    headers = [f"-I{ROOT}/examples/c", f"-I{ROOT}/mrcache-c/include"]
    flags = ["-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"]
    run("cc", *flags, *headers, TESTS / "pins.c", "-o", library)

    def churn(*arguments, launcher=()):
        # Each array's pages go back to the kernel, as those of a large one always do.
        script = [*launcher, sys.executable, TESTS / "churn.py", library, *arguments]
        return json.loads(run(*script, MALLOC_MMAP_THRESHOLD_="131072").stdout.splitlines()[-1])

    return churn


@pytest.mark.parametrize(
    ("order", "launcher"),
    [("first", []), ("last", []), ("last", [f"{sysconfig.get_path('scripts')}/mrcache-run"])],
)
def test_the_bytes_are_right_with_one_registration_for_each_live_array(churn, order, launcher):
    outcome = churn("mrcache", order, launcher=launcher)
    assert outcome.pop("reused") >= 10
    assert outcome == {"wrong": {"nixl": 0, "pins": 0}, "made": 3 + 23 + 18, "most_live": 3}


def test_a_dictionary_sends_old_pages_in_the_same_loop(churn):
    assert churn("dictionary", "last")["wrong"]["pins"] >= 100


def test_the_example_runs():
    assert "every byte arrived" in run(sys.executable, EXAMPLES / "nixl_arrays.py").stdout
