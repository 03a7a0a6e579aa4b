"""The installed files, and the commands among them."""

import importlib.metadata
import re
import shutil
import sysconfig
from pathlib import Path

import pytest
from rig import ROOT, run

import mrcache

SCRIPTS = Path(sysconfig.get_path("scripts"))
LAUNCHER = SCRIPTS / "mrcache-run"


def test_one_wheel_serves_every_python_from_3_11_and_glibc_from_2_28():
    wheel = importlib.metadata.distribution("mrcache")
    assert "Tag: cp311-abi3-manylinux_2_28_" in wheel.read_text("WHEEL")
    assert not wheel.requires
    files = [file.locate() for file in wheel.files]
    programs = [file for file in files if file.read_bytes().startswith(b"\x7fELF")]
    assert len(programs) >= 5
    for program in programs:
        versions = re.findall(r"GLIBC_2\.(\d+)", run("readelf", "-V", program).stdout)
        assert max(map(int, versions)) <= 28, program


def test_the_commands_run():
    assert run(LAUNCHER, "--version").stdout.split() == ["mrcache-run", mrcache.__version__]
    assert "memhooks" in run(SCRIPTS / "mrcache-info").stdout


def test_the_launcher_replaces_the_cache_of_open_mpi(tmp_path):
    if not shutil.which("mpicc.openmpi"):
        pytest.skip("there is no Open MPI")
    program = tmp_path / "transport"
    source = ROOT / "mrcache-run/tests/launcher/c/transport.c"
    run("mpicc.openmpi", source, "-lopen-pal", "-o", program)
    alone = {"ess_singleton_isolated": "1", "pml": "ob1", "btl": "self"}
    variables = {f"OMPI_MCA_{name}": value for name, value in alone.items()}
    report = run(LAUNCHER, program, "hits", MRCACHE_REPORT="stderr", **variables).stderr
    assert "replaced (grdma)" in report and "hits: 5, misses: 3" in report
