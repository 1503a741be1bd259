"""Lowering rules, one file a family of ops. Importing a file registers its rules."""

from fusewright.lower.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    convolutions,
    creation,
    elementwise,
    flex,
    gradients,
    group_norm,
    groups,
    indexing,
    norms,
    ordering,
    overlaps,
    pooling,
    products,
    reductions,
    resampling,
    shapes,
)
