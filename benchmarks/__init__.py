"""Fusewright beside eager PyTorch and Inductor. Run `python -m benchmarks --help`."""
