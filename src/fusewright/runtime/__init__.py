"""Programs, and all that runs them: the memory plan, the caches, graph replay and fallback calls."""
