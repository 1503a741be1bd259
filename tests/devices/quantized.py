"""Quantized weights, unpacked in the ways that users write. Each gives the function and its tensors."""

import torch


def _scales(device, dtype, *shape, size=1.0):
    return ((torch.rand(shape, device=device) + 0.5) * size).to(dtype)


def _bytes(device, *shape):
    return torch.randint(256, shape, dtype=torch.uint8, device=device)


def _fields(words, bits):
    return (words[..., None] >> torch.arange(0, 32, bits, device=words.device)) & (2**bits - 1)


def _grouped(values, scales, zeros=None):
    values = values.reshape(*scales.shape, -1)
    values = values if zeros is None else values - zeros[..., None]
    return (values.to(scales.dtype) * scales[..., None]).flatten(-2)


def int4(device, dtype, n, k, group=128):
    """As compressed-tensors packs it."""
    tensors = _bytes(device, n, k // 2).view(torch.int32), _scales(device, dtype, n, k // group, size=0.2 / k**0.5)
    return lambda words, scales: _grouped(_fields(words, 4) - 8, scales), tensors


def shifts_in_memory(device, dtype, n, k, order=range(8)):
    shifts = 4 * torch.tensor(order, device=device)
    tensors = *int4(device, dtype, n, k)[1], shifts
    return lambda words, scales, shifts: _grouped((words[..., None] >> shifts & 15) - 8, scales), tensors


def int4_with_zeros(device, dtype, n, k, group=64, mask=255):
    tensors = *int4(device, dtype, n, k, group)[1], _bytes(device, n, k // group) % 16
    return lambda words, scales, zeros: _grouped(_fields(words, 4), scales, zeros & mask), tensors


def signed_nibbles(device, dtype, n, k, group=32):
    """The first of two lies in the high half of a byte."""
    words, scales = int4(device, dtype, n, k, group)[1]
    return lambda x, scales: _grouped(torch.stack([x >> 4, x << 4 >> 4], -1), scales), (words.view(torch.int8), scales)


def table(device, dtype, n, k, group=64):
    def unpack(codes, scales, values):
        return _grouped(values[torch.stack([codes & 15, codes >> 4], -1).long()], scales).to(dtype)

    scales = _scales(device, torch.float32, n, k // group, size=k**-0.5)
    return unpack, (_bytes(device, n, k // 2), scales, torch.randn(16, device=device))


def fp4(device, dtype, n, k, group=32):
    unpack, (codes, scales, _) = table(device, dtype, n, k, group)
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=device)
    return unpack, (codes, scales / 3, torch.cat([sizes, -sizes]))


def int8(device, dtype, n, k):
    tensors = _bytes(device, n, k).view(torch.int8), _scales(device, dtype, n, 1, size=0.013 / k**0.5)
    return lambda codes, scales: codes.to(dtype) * scales, tensors


def int8_in_words(device, dtype, n, k, group=32):
    tensors = _bytes(device, n, k).view(torch.int32), _scales(device, dtype, n, k // group, size=0.013 / k**0.5)
    return lambda words, scales: _grouped(_fields(words, 8) - 128, scales), tensors


def block_fp8(device, dtype, n, k, block=128):
    def unpack(codes, scales):
        blocks = codes.view(torch.float8_e4m3fn).float().view(n // block, block, k // block, block)
        return (blocks * scales[:, None, :, None]).view(n, k).to(dtype)

    codes = (torch.randn(n, k, device=device) * 50).to(torch.float8_e4m3fn).view(torch.uint8)
    return unpack, (codes, _scales(device, torch.float32, n // block, k // block, size=0.02 / k**0.5))
