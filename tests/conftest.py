"""Markers and settings that every test shares."""

import os

import pytest
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test`; `make test-all` runs it")
    config.addinivalue_line("markers", "install: builds and installs the package; `make wheel-check` runs it")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # The workers already fill the cores.


@pytest.fixture(autouse=True)
def grad_mode_is_left_on():
    yield
    was_left_on = torch.is_grad_enabled()
    torch.set_grad_enabled(True)
    assert was_left_on
