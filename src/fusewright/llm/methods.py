"""The methods that a jitted model gains if it can generate.

`transformers`' own `generate` still reads and checks the arguments. It then looks its loop up on the model's class, and
there it finds ours.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin

from fusewright.compat import modules
from fusewright.errors import Unsupported
from fusewright.llm import batching
from fusewright.llm.engine import Engine
from fusewright.llm.generate import Generation

_GENERATION_SETTINGS = GenerationConfig._get_default_generation_params().keys() - {"use_cache"}


class _Extras:
    """A jitted module shares its attributes with the original, so what is its own is kept beside it."""

    def __init__(self, original: Any, rejit: Callable[[Any], Any], settings: Mapping[str, Any]) -> None:
        self.original, self.rejit = original, rejit
        self.engine = Engine(original, settings)
        self.base: Any = None  # of a PeftModel: the model inside it, jitted


_extras: "weakref.WeakKeyDictionary[Any, _Extras]" = weakref.WeakKeyDictionary()


def add_generation(jitted: Any, rejit: Callable[[Any], Any], settings: Mapping[str, Any]) -> None:
    """`rejit` does to another model what was done to this one."""
    original = jitted._jit_call.__wrapped__
    methods = _ModelMethods if isinstance(original, GenerationMixin) else _PeftMethods
    object.__setattr__(jitted, "__class__", _derive(jitted.__class__, methods))
    _extras[jitted] = _Extras(original, rejit, settings)


def engine_of(model: Any) -> Engine | None:
    if isinstance(model, _PeftMethods):
        model = _jitted_base(model)
    return _extras[model].engine if isinstance(model, _ModelMethods) else None


@functools.lru_cache(maxsize=256)
def _derive(base: Any, methods: type) -> Any:
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(base)(base.__name__, (methods, base), {"__slots__": (), **names})


class _CommonMethods:
    __slots__ = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _extras[self].rejit(copy.deepcopy(_extras[self].original, memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _extras[self].rejit, (_extras[self].original,)

    def _jit_generation(self: Any) -> tuple[str, list[Any]]:
        """For reports: which way the latest call of `generate` took, and the jitted functions that it ran."""
        model: Any = _jitted_base(self) if isinstance(self, _PeftMethods) else self
        engine = _extras[model].engine
        return engine.route, engine.latest or [model._jit_call]

    def reset(self: Any) -> None:
        """Also frees the cache and the programs of `generate`."""
        _extras[self].engine.reset()
        _extras[self].base = None
        super().reset()  # type: ignore[misc]


def _changed_copy(original: Any, **changes: Any) -> Any:
    changed = object.__new__(type(original))
    vars(changed).update(vars(original), **changes)
    return changed


def _noted(name: str, reason: str) -> Any:
    """One of the other loops of `transformers`, which says so first."""

    @functools.wraps(getattr(GenerationMixin, name))
    def loop(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        _extras[self].engine.note("generate", reason)
        return getattr(super(_ModelMethods, self), name)(*args, **kwargs)

    return loop


class _ModelMethods(_CommonMethods):
    __slots__ = ()
    _beam_search = _noted("_beam_search", "it has beams")
    _assisted_decoding = _noted("_assisted_decoding", "it has an assistant")

    def _prepare_generation_config(self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        """Older versions take 2 ms to look for settings of `generate` in the model's config. Mostly it has none."""
        model = _extras[self].original
        if vars(model.config).keys().isdisjoint(_GENERATION_SETTINGS):
            model = _changed_copy(model, config=_changed_copy(model.config, _get_generation_parameters=dict))
        return model._prepare_generation_config(generation_config, *args, **kwargs)

    def _sample(
        self: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        engine, call = _extras[self].engine, (input_ids, logits_processor, stopping_criteria, generation_config)
        model_kwargs.pop("tokenizer", None)  # it was for the stopping criteria
        try:
            if type(_extras[self].original)._sample is not GenerationMixin._sample:
                raise Unsupported("the model has a loop of its own")
            if synced_gpus:
                raise Unsupported("it has synced_gpus")
            generation = Generation(engine, *call, streamer, model_kwargs)
        except Unsupported as reason:
            engine.note("generate", str(reason))
        else:
            engine.note("generate")
            return generation.run()
        return super()._sample(*call, synced_gpus=synced_gpus, streamer=streamer, **model_kwargs)  # type: ignore[misc]

    @torch.no_grad()
    def generate_batch(
        self,
        inputs: Any,
        generation_config: Any = None,
        continuous_batching_config: Any = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        persistent_manager: bool = False,
        warmup: bool = True,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Generate for many prompts, each a list of token ids, with continuous batching. The results are in order."""
        configs = generation_config, continuous_batching_config
        engine = _extras[self].engine
        return batching.generate_batch(self, engine, inputs, *configs, record_timestamps, progress_bar, kwargs)


class _PeftMethods(_CommonMethods):
    """A `PeftModel` hands `generate` on to the model inside it, so that is the one that must be jitted."""

    __slots__ = ()

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        original, jitted = _extras[self].original, _jitted_base(self)

        def around(module: Any) -> Any:
            if module is _extras[jitted].original:
                return jitted
            is_wrapper = module is original or module is original.base_model
            return modules.with_children(module, around) if is_wrapper else module

        return around(original).generate(*args, **kwargs)

    def generate_batch(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if _extras[self].original.active_peft_config.is_prompt_learning:
            raise ValueError("generate_batch cannot add the virtual tokens of a learned prompt. Use generate.")
        return _jitted_base(self).generate_batch(*args, **kwargs)


def _jitted_base(model: Any) -> Any:
    extras = _extras[model]
    base = extras.original.get_base_model()
    if extras.base is None or base not in (extras.base, _extras[extras.base].original):
        extras.base = base if base in _extras else extras.rejit(base)
    return extras.base
