"""Rewrites of a graph, in place."""
