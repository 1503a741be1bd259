"""From a trace to a Program: the pipeline, its guarded cases, and the memory plan."""
