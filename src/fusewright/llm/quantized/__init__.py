"""Quantized models. Their layers are plain PyTorch, and the compiler finds the unpacking in them by its general rules.

A weight as it is stored             `weights`
The modules that hold such weights   `layers`
From dense weights to codes          `rounding`, which is `quantize`
From a checkpoint to a model         `loading`, which is `from_pretrained`; `formats` reads each library's tensors
From a model to a checkpoint         `saving`
"""
