"""Generate text with SmolLM2-135M-Instruct, eagerly and then compiled, and compare the tokens and the speed."""

import argparse
import sys
import time
import warnings
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, LlamaConfig

import fusewright

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# `jit` compiles a step when it sees it for the third time, and the first token comes from the prompt's own pass.
WARM_UP_TOKENS = 5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random-weights", action="store_true", help="the same shapes, with nothing to download")
    parser.add_argument("--door", choices=("jit", "compile"), default="jit", help="fusewright.jit or torch.compile")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--prompt", default="Explain in a few sentences what a compiler does.")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.tokens < WARM_UP_TOKENS:
        parser.error(f"--tokens must be at least {WARM_UP_TOKENS}")
    return arguments


def load(arguments: argparse.Namespace) -> tuple[Any, Any, torch.Tensor]:
    """The model, its tokenizer and the prompt. In fp32, where rounding is too small to change a greedy choice."""
    if arguments.random_weights:
        torch.manual_seed(0)
        config = LlamaConfig(
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
            vocab_size=49152,
            tie_word_embeddings=True,
            pad_token_id=2,
            initializer_range=0.06,  # at the default the model repeats one token, and agreeing on that shows little
        )
        return AutoModelForCausalLM.from_config(config), None, torch.randint(3, config.vocab_size, (1, 32))
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        sys.exit(f"Could not load {MODEL}: {error}\nRun `make demo ARGS=--random-weights`, which needs no download.")
    chat = [{"role": "user", "content": arguments.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    return model, tokenizer, prompt["input_ids"]


def main() -> int:
    arguments = parse_arguments()
    model, tokenizer, prompt = load(arguments)
    model, prompt = model.to(arguments.device).eval(), prompt.to(arguments.device)

    def generate(count: int, **how: Any) -> tuple[list[int], float]:
        start = time.perf_counter()
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
            cache_implementation="static",
            max_cache_len=prompt.shape[1] + arguments.tokens,  # one size for every call, so one compile serves all
            **how,
        )
        tokens = output[0, prompt.shape[1] :].tolist()
        return tokens, time.perf_counter() - start

    weights = "random weights" if arguments.random_weights else "pretrained"
    print(f"{MODEL} ({weights}) on {arguments.device}, {arguments.tokens} tokens", flush=True)
    generate(WARM_UP_TOKENS, disable_compile=True)
    expected, eager_seconds = generate(arguments.tokens, disable_compile=True)

    how = {}
    if arguments.door == "jit":
        model.forward = fusewright.jit(model.forward)
        # The prompt's pass fills a new cache object, so it runs eagerly. That is expected.
        warnings.filterwarnings("ignore", ".*it changes Python state", fusewright.FusewrightWarning)
    else:
        how["compile_config"] = CompileConfig(backend="fusewright")
        how["compile_config"]._compile_all_devices = True  # without it, generate() compiles nothing on CPU

    _, first_seconds = generate(WARM_UP_TOKENS, **how)
    launches_before = fusewright.stats().kernel_launches
    tokens, seconds = generate(arguments.tokens, **how)
    stats = fusewright.stats()

    print(f"\n{tokenizer.decode(tokens, skip_special_tokens=True) if tokenizer else tokens}\n")
    print(f"eager         {len(expected) / eager_seconds:.1f} tokens a second")
    print(f"fusewright    {len(tokens) / seconds:.1f} tokens a second ({eager_seconds / seconds:.2f}x)")
    print(f"compile time  {first_seconds:.1f} s, with the first {WARM_UP_TOKENS} tokens")
    print(f"kernels       {stats.kernels_compiled} compiled, {stats.disk_hits} from the disk cache")
    print(f"tokens agree  {'yes' if tokens == expected else 'NO'}")
    if stats.kernel_launches == launches_before:
        sys.exit("No compiled kernel ran, so both figures are eager's.")
    return 0 if tokens == expected else 1


if __name__ == "__main__":
    sys.exit(main())
