"""The memory of large results, which later results take over."""

import collections

import pytest
import torch

from tracer.backends.native import pages

SIZE = 5 << 20


@pytest.fixture(autouse=True)
def no_earlier_results(monkeypatch):
    monkeypatch.setattr(pages, "_latest", collections.deque(maxlen=pages._latest.maxlen))


def large(size=SIZE):
    return pages.empty_on_huge_pages((size,), (1,), torch.float32)


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="this torch cannot move memory")
def test_a_loop_alternates_between_two_blocks():
    for step in range(5):
        result = large()
        assert step < 2 or result[-1] == step - 2
        result[-1] = step
    assert result.resize_(SIZE + 1)[-2] == step


@pytest.mark.parametrize(
    "keep",
    [torch.Tensor.detach, torch.Tensor.numpy, torch.Tensor.untyped_storage, torch.to_dlpack, lambda x: x[5:]],
    ids=["alias", "numpy", "storage", "dlpack", "view"],
)
def test_memory_that_the_caller_keeps_is_not_taken(keep):
    result = large()
    address, _kept = result.data_ptr(), keep(result)
    del result
    assert large().data_ptr() != address


def test_memory_that_another_process_may_see_is_not_taken():
    large().share_memory_()
    assert not large().is_shared()


def test_memory_of_another_size_is_freed():
    large()
    assert large(SIZE - 1).untyped_storage().nbytes() == 4 * (SIZE - 1)
    assert len(pages._latest) == 1
