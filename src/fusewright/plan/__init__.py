"""How a graph is computed: template or library, tiling, split and layout."""
