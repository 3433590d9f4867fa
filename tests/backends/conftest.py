import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def inference_that_may_not_fall_back():
    """A backend that fails still gives the right result, so only its warning tells."""
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "tracer: the .* backend failed")
        yield
