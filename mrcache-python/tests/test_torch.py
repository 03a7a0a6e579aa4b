"""PyTorch's tensors, on the host."""

import sys
import weakref

import pytest
from rig import EXAMPLES, run

import mrcache

torch = pytest.importorskip("torch")


class BeforeTheExchangeApi(torch.Tensor):
    __dlpack_c_exchange_api__ = None


GRID = torch.ones(6, 50)
WAYS = [torch.Tensor.detach, torch.nn.Parameter, lambda it: it.as_subclass(BeforeTheExchangeApi)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "view",
    [GRID, GRID[2:4], GRID[::6], GRID[1, 1], GRID.bfloat16(), GRID.to(torch.float8_e4m3fn)],
)
def test_a_tensor_is_acquired_in_place(cache, way, view):
    with cache.acquire(way(view), mrcache.Access.LOCAL_WRITE) as handle:
        assert (handle.address, handle.nbytes) == (view.data_ptr(), view.nbytes)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("view", [GRID.T, GRID[::2], GRID[:, 3], GRID[0].expand(4, 50)])
def test_a_tensor_that_is_not_contiguous_is_refused(cache, way, view):
    with pytest.raises(ValueError, match=r"not contiguous.*contiguous\(\)"):
        cache.acquire(way(view))


@pytest.mark.parametrize("tensor", [GRID.to("meta"), GRID.to_sparse()], ids=["meta", "sparse"])
def test_a_tensor_without_plain_storage_is_refused(cache, ledger, tensor):
    with pytest.raises((BufferError, RuntimeError)):
        cache.acquire(tensor)
    assert not ledger.made


@pytest.mark.parametrize("way", WAYS)
def test_a_handle_keeps_its_tensor_alive(cache, way):
    tensor = way(torch.ones(1000))
    alive, handle = weakref.ref(tensor), cache.acquire(tensor)
    del tensor
    assert alive() is not None
    handle.release()
    assert alive() is None


def test_a_tensor_that_has_grown_or_is_new_is_registered_again(cache, ledger):
    for _ in range(3):
        # malloc never keeps a block of this size.
        tensor = torch.empty(40 << 20, dtype=torch.uint8)
        for size in (40 << 20, 48 << 20):
            tensor.resize_(size)
            for _ in range(3):
                cache.acquire(tensor).release()
            assert len(ledger.live) == 1
    assert ledger.made == 6


def test_the_script_for_a_gpu_skips_without_one():
    done = run(sys.executable, EXAMPLES / "cuda_tensors.py", CUDA_VISIBLE_DEVICES="")
    assert done.stdout.startswith("skipped: ")


def test_the_script_for_a_gpu_passes_on_the_host():
    # NIXL's wheel crashes as it loads, if conda-forge's PyTorch has loaded before it.
    code = "import nixl_cu12, cuda_tensors; print(cuda_tensors.send_all('cpu'))"
    assert "with 12 cached registrations in 12 turns" in run(sys.executable, "-c", code).stdout
