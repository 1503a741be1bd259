"""The perplexity of a pretrained model under each scheme of `fusewright.llm.quantize`.

The text is the language reference that comes with Python, so that only the model has to be downloaded.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

from fusewright.llm import from_pretrained, quantize

WINDOW = 512


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--windows", type=int, default=6, help=f"of {WINDOW} tokens, spread evenly over the text")
    args = parser.parse_args()
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    tokens = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens.unfold(0, WINDOW, (len(tokens) - WINDOW) // args.windows)[: args.windows]
    for scheme, head in (
        (None, False),
        *((scheme, head) for scheme in ("int8", "fp8", "int4") for head in (False, True)),
    ):
        model = from_pretrained(args.model, dtype=torch.float32)
        model = quantize(model, scheme, head=head) if scheme else model
        with torch.no_grad():
            losses = torch.stack([model(ids, labels=ids, use_cache=False).loss for ids in windows.split(2)])
        print(f"{scheme or 'float32'}{' with its head' * head}: {losses.mean().exp():.2f}", flush=True)


if __name__ == "__main__":
    main()
