"""Ops that are left to PyTorch, and the checks on what they return."""

import pytest
import torch

import fusewright

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def lying(name, real):
    op = torch.library.custom_op(f"liars::{name}", real, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(lambda x: x.new_empty(x.shape))
    return op


TRANSPOSED = lying("transposed", lambda x: x.t().contiguous().t())
MISALIGNED = lying("misaligned", lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x))
SHORT = lying("short", lambda x: x[1:].clone())
WIDE = lying("wide", lambda x: x.double())


@torch.library.custom_op("liars::everything", mutates_args=())
def everything(xs: list[torch.Tensor], y: torch.Tensor | None, z: torch.types.Number, text: str) -> list[torch.Tensor]:
    return [(x * z).imag + len(text) + (0 if y is None else y) for x in xs]


everything.register_fake(lambda xs, y, z, text: [torch.empty_like(x) for x in xs])


def compiled(fn, **options):
    return torch.compile(fn, backend="fusewright", fullgraph=True, options=options)


@pytest.mark.parametrize(("op", "what"), [(TRANSPOSED, "strides"), (MISALIGNED, "alignment")])
def test_a_wrong_layout_is_an_error_unless_exempt(op, what, device):
    x = torch.randn(8, 32, device=device)
    with pytest.raises(
        fusewright.LayoutError, match=rf"(?s)liars::\w+ returned .*{what}.*test_fallbacks.py:\d+.*skip_layout"
    ):
        compiled(lambda x: op(x) * 2)(x)
    assert torch.equal(compiled(lambda x: op(x) * 2, skip_layout_checks=[op])(x), x * 2)


@pytest.mark.parametrize(("op", "what"), [(SHORT, "sizes"), (WIDE, "dtype")])
def test_wrong_sizes_and_dtypes_cannot_be_exempt(op, what):
    with pytest.raises(fusewright.LayoutError, match=f"returned {what}"):
        compiled(lambda x: op(x) * 2, skip_layout_checks=[op])(torch.randn(8, 32))


def test_lists_optionals_complex_scalars_and_text(device):
    def fn(x, y):
        a, b = everything([x + 1, y], None, 2j, '"); raise SystemExit #\n')
        return a * b, everything([a], b, 1 + 1j, "")[0], torch.median(a + b, dim=0)[:]

    x, y = torch.randn(2, 40, device=device)
    before = fusewright.stats().fallback_calls
    torch.testing.assert_close(compiled(fn)(x, y), fn(x, y))
    assert fusewright.stats().fallback_calls == before + 3


def test_a_cpu_scalar_is_read_on_every_call(device):
    def layers(x, scale):
        for _ in range(8):
            x = (x * scale).logcumsumexp(0).softmax(0)
        return x, scale + 1

    fn, x, scale = compiled(layers), torch.randn(64, device=device), torch.tensor(0.0)
    for _ in range(8):
        scale += 0.25
        torch.testing.assert_close(fn(x, scale), layers(x, scale))
