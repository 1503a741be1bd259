"""Finds out what a model keeps between steps, and whether steps over pages compute what the model does.

No model is known by name. A few tokens go through the model itself and through its view, and the two are compared.
"""

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, cache_utils

from fusewright.errors import FusewrightError, Unsupported
from fusewright.frontend.jit.watch import Watch
from fusewright.llm import schedule
from fusewright.llm.anatomy import Anatomy, CarriedState, PagedLayer
from fusewright.llm.attention import MaskRule, StepCache
from fusewright.llm.programs import Programs, Uncompiled
from fusewright.llm.step import StepSize
from fusewright.llm.view import fixed_rope_length
from fusewright.llm.widening import InFloat32
from fusewright.llm.workspace import Capacity, Request, Workspace

# Two requests grow to these lengths in turn: a first piece, a later piece beside the other request, and one token.
TRIAL_LENGTHS = (8, 16, 17)
# The relative difference that rounding may cause, in 16-bit floats and in wider ones.
NARROW_TOLERANCE, WIDE_TOLERANCE = 0.15, 2e-3
# Larger buffers are weights. Smaller ones are compared before and after, in case the model counts in one.
SMALL_BUFFER = 1 << 16
_PLAIN_LAYERS = frozenset(
    {
        "DummyLayer",
        "DynamicLayer",
        "DynamicSlidingWindowLayer",
        "LinearAttentionLayer",
        "LinearAttentionAndFullAttentionLayer",
        "LinearAttentionAndSlidingWindowAttentionLayer",
    }
)


def survey(model: Any, view: Any) -> Anatomy:
    """Raises `Unsupported`, with the reason, for a model that the engine would not run faithfully."""
    devices = {tensor.device for tensor in model.parameters()}
    if len(devices) != 1 or (device := devices.pop()).type not in ("cpu", "cuda"):
        raise Unsupported("the model's weights are not all on the CPU or all on one GPU")
    buffers = [(buffer, buffer.clone()) for buffer in view.buffers() if buffer.numel() <= SMALL_BUFFER]
    generator = default_generator(device)
    random_state = generator.get_state()
    try:
        anatomy = _examine(model, view, device)
    except (FusewrightError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the model's code met a stand-in that it cannot use
        raise Unsupported(f"the model cannot run over a paged cache ({type(error).__name__}: {error})") from error
    finally:
        # Where dropout is off, a draw may well have been another thread's.
        may_draw = threading.active_count() == 1 or any(module.training for module in view.modules())
        if has_drawn := may_draw and not torch.equal(generator.get_state(), random_state):
            generator.set_state(random_state)
        changed = [buffer.copy_(saved) for buffer, saved in buffers if not torch.equal(buffer, saved)]
        if has_drawn:
            raise Unsupported("the model draws random numbers, as dropout does until model.eval() is called")
        if changed:
            raise Unsupported("the model's forward changes its buffers")
    return anatomy


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def applies_soft_caps(model: Any) -> bool:
    """Some versions of `transformers` let a model with a soft-cap use PyTorch's attention, which has none."""
    return model.config.get_text_config(decoder=True)._attn_implementation != "sdpa"


class _Whole(NamedTuple):
    """What the model itself makes of some tokens."""

    ids: list[list[int]]
    logits: Tensor
    cache: Any


def _examine(model: Any, view: Any, device: torch.device) -> Anatomy:
    programs = Uncompiled({})
    anatomy, whole = _run_whole(model, view, programs, device)
    watch = Watch(view)
    before = watch.refresh()[0].state
    error = _difference(programs, anatomy, whole)
    if watch.refresh()[0].state is not before:
        raise Unsupported("the model's forward changes its attributes")
    is_narrow = any(x.is_floating_point() and x.itemsize < 4 for x in view.parameters())
    tolerance = NARROW_TOLERANCE if is_narrow else WIDE_TOLERANCE
    if not (error <= tolerance or (is_narrow and _agrees_in_float32(model, view, device))):
        raise Unsupported(f"a trial of the model in pieces differed from the whole by {error:.2g}")
    return replace(anatomy, pads_states=bool(anatomy.states) and _padding_leaves_no_trace(programs, anatomy))


def _run_whole(model: Any, view: Any, programs: Programs, device: torch.device) -> tuple[Anatomy, _Whole]:
    config, stepper = model.config.get_text_config(decoder=True), programs.stepper
    cache = DynamicCache(config=config)
    if odd := {type(layer).__name__ for layer in cache.layers} - _PLAIN_LAYERS:
        raise Unsupported(f"the model's cache has layers of the kind {min(odd)}")
    if not model._supports_default_dynamic_cache():
        raise Unsupported("the model has a kind of cache of its own")
    stepper.adopt(view, (), applies_soft_caps(model))

    vocabulary = len(model.get_input_embeddings().weight)
    ids = torch.randint(vocabulary, (2, TRIAL_LENGTHS[-1]), generator=torch.Generator().manual_seed(0), device="cpu")
    named = {stepper.cache_name: cache, "use_cache": True, "return_dict": True}
    mask = torch.ones_like(ids, device=device)
    expected = type(model).forward(model, input_ids=ids.to(device), attention_mask=mask, **named).logits
    has_table = getattr(config, "rope_parameters", None) is None and any(map(_holds_keys, cache.layers))
    anatomy = Anatomy(
        device=device,
        paged=(),
        states=_carried_states(cache),
        fills_caches=False,
        pads_states=False,
        input_vocabulary=vocabulary,
        vocabulary=expected.shape[-1],
        logits_dtype=expected.dtype,
        max_positions=(has_table and getattr(config, "max_position_embeddings", None)) or math.inf,
        fixed_rope_length=fixed_rope_length(model),
    )
    stepper.adopt(view, anatomy.states, stepper.caps)
    paged = _paged_layers(programs, anatomy)
    filled = {at for at, layer in enumerate(cache.layers) if _holds_keys(layer)}
    if filled and not paged:
        raise Unsupported("the model's attention does not go through transformers' AttentionInterface")
    anatomy = replace(anatomy, paged=paged, fills_caches=filled <= {each.layer for each in paged})
    return anatomy, _Whole(ids.tolist(), expected, cache)


def _padding_leaves_no_trace(programs: Programs, anatomy: Anatomy) -> bool:
    inputs = Workspace(anatomy, Capacity(1, 1, 1), programs).idle_inputs(StepSize(1, TRIAL_LENGTHS[0]))
    programs.stepper(inputs)
    return not any(state.any() for state in inputs.states)


def _holds_keys(layer: Any) -> bool:
    return isinstance(getattr(layer, "keys", None), Tensor)


def _carried_states(cache: Any) -> tuple[CarriedState, ...]:
    return tuple(
        CarriedState(at, kind, number, tuple(state.shape[1:]), state.dtype)
        for at, layer in enumerate(cache.layers)
        if isinstance(layer, cache_utils.LinearAttentionCacheLayerMixin)
        for kind in ("conv", "recurrent")
        for number, state in getattr(layer, f"{kind}_states").items()
        if state is not None
    )


class _Scout(StepCache):
    """Notes what each attention asks for, and refuses what the paged ops cannot do."""

    def __init__(self, past: int, *args: Any) -> None:
        super().__init__(*args)
        self.found: list[PagedLayer] = []
        self.past, self.was_asked = past, False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        self.was_asked = True
        return self.past

    def pages_for(self, layer: int | None, contents: Sequence[Tensor], is_latent: bool) -> Sequence[Tensor]:
        paged = PagedLayer(layer, tuple(tuple(x.shape[1:]) for x in contents), is_latent, contents[0].dtype)
        self.found.append(paged)
        return [contents[0].new_zeros(1, schedule.PAGE_SIZE, *size) for size in paged.stored_sizes]

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: MaskRule, **named: Any) -> Tensor:
        if not isinstance(mask, MaskRule) or not _is_causal(mask):
            raise Unsupported("the model's attention has a mask that is neither causal nor a sliding window")
        for name, given in named.items():
            if isinstance(given, Tensor) and name not in ("s_aux", "position_ids", "cache_position"):
                raise Unsupported(f"the model's attention takes {name}")
        if query.dtype == torch.float64 or value.shape[-1] > key.shape[-1] or key.shape[2] != query.shape[2]:
            raise Unsupported(f"the model's attention has {query.dtype} keys {key.shape} and values {value.shape}")
        return super().attend(module, query, key, value, mask, **named).zero_()


def _is_causal(mask: MaskRule) -> bool:
    """Tried where a window, a chunk or a look ahead would show."""
    reach, zero = mask.window or 1 << 16, torch.zeros(1, 1, 1, 1, dtype=torch.int64, device="cpu")
    queries = torch.tensor([0, 1, reach - 1, reach, reach + 1, 2 * reach + 3], device="cpu").view(1, 1, -1, 1)
    distances = torch.tensor([-2, -1, 0, 1, 2, reach // 2, reach - 1, reach, reach + 1], device="cpu")
    keys = (queries - distances).clamp(min=0)
    expected = (keys <= queries) & (queries - keys < (mask.window or math.inf))
    return bool((mask.allows(zero, zero, queries, keys) == expected).all())


def _paged_layers(programs: Programs, anatomy: Anatomy) -> tuple[PagedLayer, ...]:
    inputs = Workspace(anatomy, Capacity(1, 1, 1), programs).idle_inputs(StepSize(1, 1))
    scouts: list[_Scout] = []

    def logits_after(past: int) -> Tensor:
        def scout(*args: Any) -> _Scout:
            scouts.append(_Scout(past, *args))
            return scouts[-1]

        return programs.stepper.logits(inputs, scout)

    logits = logits_after(0)
    if scouts[0].was_asked and not all(torch.equal(logits, logits_after(past)) for past in (5, 100_000)):
        raise Unsupported("the model takes its positions from the length of its cache")
    return tuple(scouts[0].found)


def _difference(programs: Programs, anatomy: Anatomy, whole: _Whole) -> float:
    """Between the model's own results and those of steps over pages."""
    workspace = Workspace(anatomy, Capacity(2, 2, 1), programs)
    workspace.begin(0)
    requests, errors = [Request([], slot) for slot in range(2)], []
    for length in TRIAL_LENGTHS:
        for request in (waiting := requests):
            request.tokens, request.length = whole.ids[request.slot][:length], length
            workspace.reserve(request)
        while waiting:
            done = workspace.step(waiting)
            waiting = [request for request in waiting if request not in done]
        errors.append(_differences(workspace.mailbox.logits[:2], whole.logits[:, length - 1]))
    # Rounding may send a single token to another expert, so the middle error counts and not the largest.
    error = torch.cat(errors).median()
    if anatomy.states:
        pairs = zip(anatomy.states, workspace.states, strict=True)
        states = torch.cat([_differences(ours[:2], state.read(whole.cache)) for state, ours in pairs])
        error = error.maximum(states.quantile(0.75))
    _check_pieces_read_states(workspace, requests[0])
    return float(error)


def _agrees_in_float32(model: Any, view: Any, device: torch.device) -> bool:
    """Some models magnify their rounding so much that only wider floats can tell it from a fault."""
    programs = Uncompiled({})
    with suppress(RuntimeError), InFloat32():  # there may be no room, or no float32 form of some op
        return _difference(programs, *_run_whole(model, view, programs, device)) <= WIDE_TOLERANCE
    return False


def _check_pieces_read_states(workspace: Workspace, request: Request) -> None:
    """Some layers start afresh whenever they get several tokens. In 16-bit floats, that could pass for rounding."""

    def logits_from(stored: Tensor, value: float) -> Tensor:
        for each in workspace.states:
            each.fill_(value if each is stored else 0)
        request.cached, request.length = TRIAL_LENGTHS[:2]
        workspace.step([request])
        return workspace.mailbox.logits[request.slot].clone()

    pairs = zip(workspace.anatomy.states, workspace.states, strict=True)
    for (kind, _), stored in {(state.kind, state.number): stored for state, stored in pairs}.items():
        if torch.equal(logits_from(stored, 0), logits_from(stored, 100)):
            raise Unsupported(f"the model ignores its {kind} state when it is given several tokens")


def _differences(actual: Tensor, expected: Tensor) -> Tensor:
    """Relative, for each request. Some models forbid a token by the lowest number that there is."""
    actual, expected = (x.flatten(1).float().clamp(min=-1e4) for x in (actual, expected))
    return (actual - expected).norm(dim=1) / expected.where(expected > -1e4, 0).norm(dim=1).clamp(min=1e-30)
