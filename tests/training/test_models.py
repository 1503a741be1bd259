"""Small `transformers` models are trained at the `torch.compile` door."""

import copy
import os

import pytest
import torch

transformers = pytest.importorskip("transformers")
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
LIBRARY_WORK = (
    "mm",
    "convolution",
    "_scaled_dot_product",
    "native_dropout",
    "rng_state",
    "max_pool2d_with_indices_backward",
)


def compiled(function, **settings):
    return torch.compile(function, backend="fusewright", **settings)


def left_to_pytorch(programs):
    return {name for name in programs.calls() if not any(part in name for part in LIBRARY_WORK)}


@pytest.mark.slow
def test_gpt2_follows_eager_for_50_steps(device, programs):
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=101, bos_token_id=0, eos_token_id=0)
    initial = transformers.GPT2LMHeadModel(config).to(device).train()
    batches = (torch.randint(101, (50, 4, 1)) + torch.arange(16)).remainder(101).to(device)

    def curve(wrap):
        model = copy.deepcopy(initial)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=True)
        forward, update, losses = wrap(model), wrap(optimizer.step), []
        torch.manual_seed(1)  # dropout draws eager's masks
        for tokens in batches:
            loss = forward(tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            update()
            optimizer.zero_grad()
            losses.append(loss.item())
        return torch.tensor(losses)

    want = curve(lambda function: function)
    torch.testing.assert_close(curve(compiled), want, rtol=1e-4, atol=0)
    assert want[-1] < 0.6 * want[0]
    assert programs.kernels() and not left_to_pytorch(programs)


@pytest.mark.slow
def test_a_lora_fine_tune_under_trainer_follows_eager(tmp_path, programs):
    peft = pytest.importorskip("peft")
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, num_key_value_heads=1, vocab_size=50))
    initial = peft.get_peft_model(
        base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    )
    texts = [(torch.randint(5, ()) + torch.arange(length)) % 50 for length in torch.randint(5, 30, (40,)).tolist()]

    def collate(rows):
        labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}

    def curve(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=20,
            per_device_train_batch_size=4,
            learning_rate=2e-2,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            remove_unused_columns=False,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, collate, texts)
        trainer.train()
        return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])

    want = curve(copy.deepcopy(initial))
    initial.compile(backend="fusewright")
    torch.testing.assert_close(curve(initial), want, rtol=2e-4, atol=0)
    assert want[-1] < want[0]
    assert programs.kernels() and any(program.stages and program.stages[0].symbols for program in programs)


def bert():
    model = transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, vocab_size=50))
    tokens = torch.randint(50, (3, 7))
    return model, {
        "input_ids": tokens,
        "attention_mask": (tokens > 5).long(),
        "labels": tokens.where(tokens < 30, -100),
    }


def checkpointed_llama():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, num_key_value_heads=1, vocab_size=50))
    model.gradient_checkpointing_enable()
    tokens = torch.randint(50, (3, 7))
    return model, {"input_ids": tokens, "labels": tokens, "use_cache": False}


def vit():
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**SMALL, image_size=8, patch_size=4))
    return model, {"pixel_values": torch.randn(3, 3, 8, 8), "labels": torch.tensor([0, 1, 1])}


def resnet():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    images = {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.tensor([0, 1, 1])}
    return transformers.ResNetForImageClassification(config), images


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("build", [bert, checkpointed_llama, vit, resnet])
def test_only_the_libraries_work_is_left_to_pytorch(build, device, programs):
    if device == "cpu" and os.environ.get("FUSEWRIGHT_TEST_ALL") != "1":
        pytest.skip("set FUSEWRIGHT_TEST_ALL=1")
    eager, inputs = build()
    inputs = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
    model = copy.deepcopy(eager.to(device).train())
    for forward in (eager, compiled(model)):
        torch.manual_seed(1)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            forward(**inputs).loss.backward()
    got, want = ([*(p.grad for p in each.parameters()), *each.buffers()] for each in (model, eager))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)
    assert programs.kernels() and not left_to_pytorch(programs)
