"""Replaying launches as CUDA graphs, whole or in pieces."""
