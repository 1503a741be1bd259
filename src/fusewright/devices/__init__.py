"""The Device protocol, what C-family source generators share, and the CPU and CUDA devices."""
