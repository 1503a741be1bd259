"""Answer several questions at once with SmolLM2-135M-Instruct, by continuous batching over a paged cache."""

import argparse
import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusewright

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = (
    "What is the capital of France?",
    "Explain in one sentence what a compiler does.",
    "Write a haiku about autumn rain.",
    "Name three planets.",
    "Why is the sky blue?",
)


def answer(model: Any, tokenizer: Any, questions: Sequence[str], most_tokens: int) -> list[str]:
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    results = model.generate_batch(prompts, max_new_tokens=most_tokens, progress_bar=True).values()
    return [result.error or tokenizer.decode(result.generated_tokens, skip_special_tokens=True) for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"), default="float32")
    parser.add_argument("--tokens", type=int, default=40, help="the most for each answer (default: %(default)s)")
    arguments = parser.parse_args()
    model = fusewright.jit(AutoModelForCausalLM.from_pretrained(MODEL, dtype=arguments.dtype).to(arguments.device))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    start = time.perf_counter()
    answers = answer(model, tokenizer, arguments.questions, arguments.tokens)
    for question, text in zip(arguments.questions, answers, strict=True):
        print(f"> {question}\n{text}\n")
    print(f"That took {time.perf_counter() - start:.1f} s, including the time to compile.")


if __name__ == "__main__":
    main()
