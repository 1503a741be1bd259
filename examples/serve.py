"""Serve several requests at once from SmolLM2-135M-Instruct: continuous batching over a paged cache.

Each step takes one token from every request that is decoding, and fills the rest of its budget with pieces of prompts.
"""

import argparse
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewright
from fusewright import ops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE, MAX_PAGES, MAX_RUNNING = 16, 16, 4
# A step is padded to one of these numbers of tokens, so that its shapes repeat.
STEP_SIZES = (MAX_RUNNING, 32)
QUESTIONS = (
    "What is the capital of France?",
    "Explain in one sentence what a compiler does.",
    "Write a haiku about autumn rain.",
    "Name three planets.",
    "Why is the sky blue?",
)
# The answer to this one may only have tokens that match the pattern.
CONSTRAINED_QUESTION, PATTERN = "List the first prime numbers.", r"[0-9, ]+"


@dataclass
class Request:
    prompt: list[int]
    max_new_tokens: int
    allowed: list[int] | None = None  # a grammar engine would give a new set for each step
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # how many of its tokens the cache holds

    @property
    def pending(self) -> list[int]:
        return (self.prompt + self.answer)[self.cached :]


class PagedLlama(torch.nn.Module):
    """The weights of a `transformers` Llama, run over a flat batch of tokens."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config, size = model, model.config, model.config.head_dim
        positions = torch.arange(MAX_PAGES * PAGE_SIZE, device=model.device)
        cos, sin = model.model.rotary_emb(positions.float(), positions[None])
        self.cos_sin = torch.cat([cos[0, :, : size // 2], sin[0, :, : size // 2]], 1)
        pages = (MAX_RUNNING * MAX_PAGES, PAGE_SIZE, self.config.num_key_value_heads, size)
        self.caches = [[model.lm_head.weight.new_zeros(pages) for _ in "kv"] for _ in model.model.layers]

    def forward(self, ids: Tensor, positions: Tensor, table: Tensor, lengths: Tensor, starts: Tensor) -> Tensor:
        """The logits after each sequence's last token."""
        body, size, eps = self.model.model, self.config.head_dim, self.config.rms_norm_eps
        x = body.embed_tokens(ids)
        residual = torch.zeros_like(x)
        for layer, caches in zip(body.layers, self.caches, strict=True):
            attention = layer.self_attn
            ops.fused_add_rmsnorm(x, residual, layer.input_layernorm.weight, eps)
            q, k, v = attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)
            ops.apply_rope_with_cos_sin_cache_inplace(positions, q, k, size, self.cos_sin)
            q, k, v = (heads.unflatten(1, (-1, size)) for heads in (q, k, v))
            output = torch.zeros_like(q)  # padding tokens leave their rows as they are
            ops.attention_inplace(q, k, v, *caches, table, lengths, starts, output, size**-0.5)
            x = attention.o_proj(output.flatten(1))
            ops.fused_add_rmsnorm(x, residual, layer.post_attention_layernorm.weight, eps)
            x = layer.mlp(x)
        ops.fused_add_rmsnorm(x, residual, body.norm.weight, eps)
        return self.model.lm_head(x[starts[1:] - 1])


def bitmask_of(allowed: Sequence[int], vocabulary: int) -> Tensor:
    bits = torch.zeros(-(-vocabulary // 32) * 32, dtype=torch.int64)
    bits[list(allowed)] = 1
    return (bits.view(-1, 32) << torch.arange(32)).sum(1).to(torch.int32)


@torch.no_grad()
def serve(model: Any, requests: Sequence[Request], end_token: int) -> Iterator[Request]:
    """Yields each request once its answer is complete."""

    def padded(numbers: Sequence[int], size: int, filler: int = 0) -> Tensor:
        return torch.tensor([*numbers, *[filler] * (size - len(numbers))], dtype=torch.int32, device=model.device)

    if any(len(request.prompt) + request.max_new_tokens > MAX_PAGES * PAGE_SIZE for request in requests):
        raise ValueError(f"A prompt and its answer may have {MAX_PAGES * PAGE_SIZE} tokens at most.")
    step = fusewright.jit(PagedLlama(model), strict=True)
    waiting, running, free_pages = deque(requests), list[Request](), list(range(MAX_RUNNING * MAX_PAGES))
    while waiting or running:
        while waiting and len(running) < MAX_RUNNING:
            running.append(waiting.popleft())
        ids, positions, counts = list[int](), list[int](), list[int]()
        for request in running:  # those that came first are decoding, so no prompt holds them up
            piece = request.pending[: STEP_SIZES[-1] - len(ids)]
            ids += piece
            positions += range(request.cached, request.cached + len(piece))
            counts.append(len(piece))
            request.cached += len(piece)
            while len(request.pages) * PAGE_SIZE < request.cached:
                request.pages.append(free_pages.pop())

        size = next(size for size in STEP_SIZES if size >= len(ids))
        table = torch.stack([padded(request.pages, MAX_PAGES) for request in running])
        logits = step(
            padded(ids, size),
            padded(positions, size),
            F.pad(table, (0, 0, 0, MAX_RUNNING - len(running))),
            padded([request.cached for request in running], MAX_RUNNING),
            padded([0, *accumulate(counts)], MAX_RUNNING + 1, filler=len(ids)),
        )[: len(running)]
        if any(constrained := [request.allowed is not None for request in running]):
            bitmask = torch.stack([bitmask_of(request.allowed or [], logits.shape[1]) for request in running])
            ops.logits_bitmask(logits, bitmask.to(model.device), padded(constrained, len(running)))

        for request, token in zip(list(running), logits.argmax(1).tolist(), strict=True):
            if not request.pending:
                request.answer.append(token)
                if token == end_token or len(request.answer) >= request.max_new_tokens:
                    running.remove(request)
                    free_pages += request.pages
                    yield request


def make_requests(tokenizer: Any, max_new_tokens: int) -> list[Request]:
    def prompt(question: str) -> list[int]:
        chat = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)

    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    allowed = [token for token, text in enumerate(texts) if re.fullmatch(PATTERN, text)] + [tokenizer.eos_token_id]
    requests = [Request(prompt(question), max_new_tokens) for question in QUESTIONS]
    return [Request(prompt(CONSTRAINED_QUESTION), max_new_tokens, allowed), *requests]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    parser.add_argument("--tokens", type=int, default=40, help="the most for each answer (default: %(default)s)")
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=arguments.dtype).to(arguments.device).eval()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for request in serve(model, make_requests(tokenizer, arguments.tokens), tokenizer.eos_token_id):
        question = tokenizer.decode(request.prompt, skip_special_tokens=True).splitlines()[-2]
        print(f"> {question}\n{tokenizer.decode(request.answer, skip_special_tokens=True)}\n", flush=True)


if __name__ == "__main__":
    main()
