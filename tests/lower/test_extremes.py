"""Numbers near the ends of their dtype's range."""

import pytest
import torch
import torch.nn.functional as F

from fusewright.errors import Unsupported
from fusewright.ir.sizes import provably_le
from fusewright.lower.ranges import require_in_range
from tests.frontend.door import steps_of
from tests.support import assert_matches_eager, assert_same, compiled_trace, record


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_deviation_on_the_cpu_survives_its_squares(dtype):
    x = (torch.randn(4, 50) * torch.tensor([[1e-30], [1.0], [1e24], [3e37]])).to(dtype)
    assert assert_matches_eager(lambda x: x.std(1), x, rtol=torch.finfo(dtype).eps, atol=0).isfinite().all()


def test_equal_numbers_have_no_variance_however_large(target):
    x = torch.tensor([[1.37e24], [-3.3e38], [4.1e37]], device=target).repeat(1, 50)
    variance, mean = compiled_trace(lambda x: torch.var_mean(x, 1), x)[1]()
    assert variance.tolist() == [0, 0, 0] and torch.equal(mean, x[:, 0])
    assert not compiled_trace(lambda x: F.layer_norm(x, (50,)), x)[1]().any()


CHECKED = {
    "full": (lambda x, n: torch.full((3,), n, dtype=torch.int8) + x[:3].char(), 100, 300),
    "masked_fill": (lambda x, n: x.half().masked_fill(x > 2, n) * 0.5, 1e3, 1e6),
    "pad": (lambda x, n: F.pad(x.half(), (1, 1), value=n) * 0.5, -1e3, -1e6),
    "clamp": (lambda x, n: x.short().clamp(min=n) + 1, -100, 70_000),
    "alpha": (lambda x, n: x.char().add(x.char(), alpha=n), 5, 200),
    "index_fill": (lambda x, n: x.index_fill(0, x[:1].long(), n) * 0.5, 2.5, 1e39),
}


@pytest.mark.parametrize("name", CHECKED)
def test_a_number_that_varies_gets_eagers_range_check(name, fresh_dynamo):
    function, fitting, excessive = CHECKED[name]
    compiled, x = torch.compile(function, backend="fusewright", dynamic=True, fullgraph=True), torch.arange(6.0)
    for number in (fitting, fitting + 1):
        got, launches, _ = steps_of(compiled, x, number)
        assert_same(got, function(x, number))
        assert launches
    for each in (function, compiled):
        with pytest.raises(RuntimeError, match="without overflow"):
            each(x, excessive)


def test_a_size_that_fits_needs_no_call_to_check_it(fresh_dynamo):
    compiled = torch.compile(lambda x: x.masked_fill(x > 2, x.shape[0]), backend="fusewright", dynamic=True)
    assert steps_of(compiled, torch.arange(9, dtype=torch.int8))[1:] == (1, 0)
    with pytest.raises(RuntimeError, match="without overflow"):
        compiled(torch.zeros(128, dtype=torch.int8))


def test_a_fill_value_that_overflows_is_left_to_raise():
    trace, *_ = record(lambda x, mask: x.masked_fill(mask, -1e3), torch.ones(8).half(), torch.ones(8).bool())
    (call,) = trace.calls
    require_in_range(call, provably_le)
    with pytest.raises(Unsupported, match="outside the range"):
        require_in_range(call._replace(args=(*call.args[:2], -1e9)), provably_le)
