import warnings

import pytest
import torch

import fusewright


def _steps():
    stats = fusewright.stats()
    return stats.kernel_launches + stats.fallback_calls


@pytest.fixture(autouse=True)
def _no_gradients_and_no_unexpected_warning():
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", fusewright.FusewrightWarning)
        yield


@pytest.fixture
def compiled():
    """Make one call, which must run compiled code."""

    def call(jitted, /, *args, **kwargs):
        before = _steps()
        result = jitted(*args, **kwargs)
        assert _steps() > before
        return result

    return call


@pytest.fixture
def settle(compiled):
    """Call a function without side effects three times. Each result must be eager's, and the third call compiled."""

    def call(jitted, eager, /, *args, **kwargs):
        expected = eager(*args, **kwargs)
        for _ in range(2):
            torch.testing.assert_close(jitted(*args, **kwargs), expected, equal_nan=True)
        torch.testing.assert_close(compiled(jitted, *args, **kwargs), expected, equal_nan=True)
        assert jitted.is_compiled(*args, **kwargs)

    return call


@pytest.fixture
def recordings(caplog):
    """The causes of the recordings so far."""
    caplog.set_level("INFO", "fusewright")
    return lambda: [message for message in caplog.messages if message.startswith("jit records")]
