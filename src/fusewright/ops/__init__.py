"""The in-place ops that LLM serving engines call between their matrix products. docs/serving.md defines them.

`library` declares them and `checks` judges their arguments. `paged` defines the two kinds of attention and `rules` the
others. `eager` compiles that definition for a call outside a program.
"""

import torch

from fusewright.ops import library, paged, rules  # noqa: F401  (these register the ops and their lowering)

fused_add_rmsnorm = torch.ops.fusewright.fused_add_rmsnorm
fused_qk_norm_rope = torch.ops.fusewright.fused_qk_norm_rope
apply_rope_with_cos_sin_cache_inplace = torch.ops.fusewright.apply_rope_with_cos_sin_cache_inplace
logits_bitmask = torch.ops.fusewright.logits_bitmask
attention_inplace = torch.ops.fusewright.attention_inplace
mla_inplace = torch.ops.fusewright.mla_inplace

__all__ = [
    "apply_rope_with_cos_sin_cache_inplace",
    "attention_inplace",
    "fused_add_rmsnorm",
    "fused_qk_norm_rope",
    "logits_bitmask",
    "mla_inplace",
]
