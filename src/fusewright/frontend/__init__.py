"""The doors: `torch.compile` and `fusewright.jit`, and the recorder that they share."""
