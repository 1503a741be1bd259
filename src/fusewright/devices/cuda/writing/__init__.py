"""Writes the functors that templates call. The headers here serve every template."""
