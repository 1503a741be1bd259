"""Sizes, layouts, the graph and its primitive ops, with a printer, a verifier and a reference interpreter."""
