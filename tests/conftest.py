"""Markers and settings that every test shares."""

import os

import pytest
import torch

SECONDS_IN_A_DAY = 24 * 60 * 60


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make test`; `make test-all` runs it")
    config.addinivalue_line("markers", "install: builds and installs the package; `make wheel-check` runs it")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # The workers already fill the cores.
    # The Hub's client passes its timeouts to `epoll`, which raises OverflowError for more than 24 days.
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if int(os.environ.get(name) or 0) > SECONDS_IN_A_DAY:
            os.environ[name] = str(SECONDS_IN_A_DAY)


@pytest.fixture(autouse=True)
def grad_mode_is_left_on():
    yield
    was_left_on = torch.is_grad_enabled()
    torch.set_grad_enabled(True)
    assert was_left_on
