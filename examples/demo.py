"""Generate text with SmolLM2-135M-Instruct, compiled and then eagerly, and compare the tokens and the speed."""

import argparse
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, LlamaConfig, TextStreamer

import fusewright

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The first call compiles, so it is short and is timed by itself.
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

    def generate(model: Any, count: int, **how: Any) -> tuple[list[int], float]:
        start = time.perf_counter()
        output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, **how)
        tokens = output[0, prompt.shape[1] :].tolist()
        return tokens, time.perf_counter() - start

    fast, how = fusewright.jit(model), {}
    if arguments.door == "compile":
        config = CompileConfig(backend="fusewright")
        config._compile_all_devices = True  # without it, generate() compiles nothing on CPU
        room = prompt.shape[1] + arguments.tokens
        fast, how = model, {"compile_config": config, "cache_implementation": "static", "max_cache_len": room}

    weights = "random weights" if arguments.random_weights else "pretrained"
    print(f"Compiling {MODEL} ({weights}) for {arguments.device}...\n", flush=True)
    _, first_seconds = generate(fast, WARM_UP_TOKENS, **how)
    launches_before = fusewright.stats().kernel_launches
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if tokenizer else None
    tokens, seconds = generate(fast, arguments.tokens, streamer=streamer, **how)
    stats = fusewright.stats()

    print(f"{'' if tokenizer else tokens}\nThe same again without Fusewright...\n", flush=True)
    generate(model, WARM_UP_TOKENS)
    expected, eager_seconds = generate(model, arguments.tokens)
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
