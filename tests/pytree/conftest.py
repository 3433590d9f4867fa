import pytest

from tracer import pytree
from tracer.pytree import registry


@pytest.fixture(autouse=True)
def undo_registrations():
    before = set(registry.OWN)
    yield
    for cls in set(registry.OWN) - before:
        pytree.unregister(cls)
