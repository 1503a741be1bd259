"""Pretrained models at ever new shapes on the CPU, as a user calls them: `python -m benchmarks.mixed embed|decode`.

`embed` needs `pip install sentence-transformers onnxruntime`. The peers take turns.
"""

import argparse
import logging
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

import fusewright

REQUESTS, TURN, TOKENS = 60, 15, 100
WORDS = "a compiler fuses small kernels so that people who wait for an answer get it sooner".split()  # noqa: SIM905


def timed(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def onnx_encoder(tokenizer: Any) -> Callable[[list[str]], Any]:
    """The same work as `encode`: tokenize, run the model, take the mean over the tokens, and normalize."""
    import huggingface_hub
    import onnxruntime

    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path)

    def encode(texts: list[str]) -> Any:
        inputs = dict(tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="np"))
        total = (session.run(None, inputs)[0] * inputs["attention_mask"][..., None].astype(np.float32)).sum(1)
        return total / np.linalg.norm(total, axis=1, keepdims=True)

    return encode


def embed() -> None:
    from sentence_transformers import SentenceTransformer

    model, rng = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"), random.Random(0)
    counts = rng.choices([1, 1, 2, 4, 8], k=REQUESTS)
    requests = [[" ".join(rng.choices(WORDS, k=rng.randint(4, 60))) for _ in range(count)] for count in counts]
    peers = {"eager": model.encode, "onnxruntime": onnx_encoder(model.tokenizer), "jit": fusewright.jit(model).encode}
    for name in ("first", "second"):
        seconds, error = dict.fromkeys(peers, 0.0), 0.0
        for start in range(0, REQUESTS, TURN):
            results = {}
            for peer in rng.sample(list(peers), len(peers)):
                time.sleep(0.25)  # until the last peer's threads have stopped spinning
                spent, embeddings = zip(*(timed(peers[peer], x) for x in requests[start : start + TURN]), strict=True)
                seconds[peer], results[peer] = seconds[peer] + sum(spent), np.concatenate(embeddings)
            error = max(error, *(abs(result - results["eager"]).max() for result in results.values()))
        print(f"{name} pass:", *(f"{peer} {spent:.2f} s," for peer, spent in seconds.items()), f"error {error:.1e}")


class Decoder:
    """A hand-written greedy loop."""

    def __init__(self, model: Any, prompt: torch.Tensor) -> None:
        self.model, self.cache = model, transformers.DynamicCache(config=model.config)
        self.tokens = [prompt]

    def step(self) -> None:
        logits = self.model(self.tokens[-1], past_key_values=self.cache, use_cache=True).logits
        self.tokens.append(logits[:, -1:].argmax(-1))


@torch.no_grad()
def decode() -> None:
    name = "HuggingFaceTB/SmolLM2-135M"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(" ".join(WORDS * 2), return_tensors="pt").input_ids
    peers = {"eager": Decoder(model, prompt), "jit": Decoder(fusewright.jit(model), prompt)}
    seconds: dict[str, list[float]] = {peer: [] for peer in peers}
    recorded_at = []

    def note(record: logging.LogRecord) -> bool:
        if record.getMessage().startswith("jit records"):
            recorded_at.append(len(seconds["jit"]) + 1)
        return False

    logging.getLogger("fusewright").setLevel(logging.INFO)
    logging.getLogger("fusewright").addFilter(note)
    for _ in range(TOKENS):
        for peer, decoder in peers.items():
            seconds[peer].append(timed(decoder.step)[0])
    for peer, spent in seconds.items():
        later = spent[10:]
        each = f"mean {1e3 * statistics.mean(later):.1f} ms, median {1e3 * statistics.median(later):.1f} ms"
        print(f"{peer}: ten tokens in {sum(spent[:10]):.1f} s, then {each}")
    agree = all(map(torch.equal, peers["eager"].tokens, peers["jit"].tokens))
    print(f"recorded at the tokens {recorded_at}; the same tokens as eager: {agree}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.mixed", description=__doc__)
    parser.add_argument("work", choices=("embed", "decode"), type=str.lower)
    {"embed": embed, "decode": decode}[parser.parse_args().work]()
