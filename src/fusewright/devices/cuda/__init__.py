"""NVIDIA GPUs: schedulers, headers, toolchain and launcher."""
