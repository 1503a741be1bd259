"""From recorded ATen calls to a graph of primitives. An op with no rule becomes a fallback call."""
