"""What a user can set: one frozen value, passed down."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Options:
    audit: bool = False
    autotune: bool = False
    background: bool = False
    bypass_launch_cache: bool = False
    capture_sizes: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
    check: bool = False
    cuda_graphs: bool = True
    signature_cache_size: int = 100
    skip_launches: bool = False
    skip_layout_checks: frozenset[str] = frozenset()
    split_at: frozenset[str] = frozenset()
    templates: bool = True
    # Not for users to set. A door hands its Logbook down to the programs here.
    logbook: Any = field(default=None, compare=False, repr=False)

    @staticmethod
    def parse(mode: str | None = None, options: Mapping[str, Any] | None = None) -> "Options":
        """Check the `mode=` and `options=` of a door. Letter case and `-` for `_` make no difference."""
        mode = str(mode or "default").strip().lower().replace("_", "-")
        if mode not in MODES:
            raise ValueError(f"Unknown mode {mode!r}. The modes are: {', '.join(MODES)}.")
        if not isinstance(options, Mapping | None):
            raise TypeError(f"options must be a dict, not {type(options).__name__}.")
        chosen: dict[str, Any] = {
            "autotune": mode.startswith("max-autotune"),
            "cuda_graphs": not mode.endswith("no-cudagraphs"),
        }
        defaults = {option.name: option.default for option in fields(Options) if option.repr}
        for key, value in (options or {}).items():
            name = str(key).strip().lower().replace("-", "_")
            if name not in defaults:
                raise ValueError(f"Unknown option {key!r}. The options are: {', '.join(defaults)}.")
            chosen[name] = _checked(name, value, type(defaults[name]))
        if "capture_sizes" in chosen and not chosen.get("split_at"):
            raise ValueError("Option 'capture_sizes' needs 'split_at', the ops between which graphs are captured.")
        return Options(**chosen)

    def splits_at(self, op: Any) -> bool:
        if not self.split_at:
            return False
        # By the time it is recorded, attention is one back end's private op.
        attention = op_name(op).startswith("aten::_scaled_dot_product")
        return op_name(op) in self.split_at or (attention and "aten::scaled_dot_product_attention" in self.split_at)


def _checked(name: str, value: Any, kind: type) -> Any:
    if kind is frozenset:
        return frozenset(map(op_name, value if isinstance(value, list | tuple | set | frozenset) else [value]))
    if kind is tuple:
        sizes = list(value) if isinstance(value, list | tuple | set | range) else []
        if not sizes or any(type(size) is not int or size < 1 for size in sizes):
            raise ValueError(f"Option {name!r} takes a list of positive ints, not {value!r}.")
        return tuple(sorted(set(sizes)))
    if type(value) is not kind or (isinstance(value, int) and kind is int and value < 1):
        raise ValueError(
            f"Option {name!r} takes {'True or False' if kind is bool else 'a positive int'}, not {value!r}."
        )
    return value


def op_name(op: Any) -> str:
    """`mylib::pack`, from the op, one of its overloads, its `custom_op` object or any spelling of its name."""
    text = str(op).removeprefix("<CustomOpDef(").removesuffix(")>").removeprefix("torch.ops.")
    parts = text.replace("::", ".").split(".")
    if len(parts) not in (2, 3) or not all(map(str.isidentifier, parts)):
        raise ValueError(f"{op!r} does not name an op. Write it like 'mylib::pack' or torch.ops.mylib.pack.")
    return f"{parts[0]}::{parts[1]}"
