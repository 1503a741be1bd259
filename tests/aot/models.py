"""Small models that the tests of saved files share."""

import torch
from torch import nn


@torch.library.custom_op("aot_tests::shift", mutates_args=())
def shift(x: torch.Tensor, by: float, dims: list[int], label: str) -> torch.Tensor:
    return x + by * len(dims) * len(label)


shift.register_fake(lambda x, *rest: torch.empty_like(x))


class Fn(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


class Memo(nn.Module):
    """Writes a row of a cache, and attends to all the rows."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 16)
        self.register_buffer("cache", torch.zeros(8, 16))
        self.register_buffer("position", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        y = self.project(x)
        self.cache.index_copy_(0, self.position, y)
        self.position += 1
        return ((self.cache * y).sum(-1, keepdim=True).softmax(0) * self.cache).sum(0)


def tiny_bert():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "vocab_size": 100}
    return BertModel(BertConfig(num_hidden_layers=1, **sizes)).eval()


def padded_tokens(batch, length, device="cpu"):
    mask = torch.arange(length) <= torch.randint(length, (batch, 1))
    return torch.randint(100, (batch, length)).to(device), mask.long().to(device)
