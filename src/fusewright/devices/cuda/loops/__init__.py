"""Templates for elementwise work, reductions, scans and transposes."""
