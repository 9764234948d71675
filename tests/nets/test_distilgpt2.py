"""distilgpt2's published weights and tokenizer, against PyTorch."""

import numpy as np
import pytest
import torch_gpt
from safetensors.numpy import load_file
from support import absent, extra

import minnet

PUBLISHED = "distilbert/distilgpt2"


def test_its_scores_and_greedy_text_are_pytorchs(tmp_path):
    hub, torch, _ = extra("huggingface_hub"), extra("torch"), extra("tokenizers")
    try:
        path = hub.hf_hub_download(PUBLISHED, "model.safetensors")
    except Exception as error:
        absent(f"{PUBLISHED} cannot be fetched: {error}")
    (text := tmp_path / "text.txt").write_text("Hello world, the capital of France is" * 4)
    data, name = minnet.read_text(text, 16, tokenizer=f"hf:{PUBLISHED}"), f"hf:{PUBLISHED}@main"
    model = minnet.build(minnet.transformer("distilgpt2"), data, weights=name)
    tokens = data[0][0][:8].tolist()
    assert tokens[:2] == [15496, 995]  # as in every account of GPT-2's tokenizer

    weights = {
        k.removeprefix("transformer."): torch.from_numpy(v) for k, v in load_file(path).items()
    }
    generated = model.generate(tokens, 5, temperature=0).tolist()
    both = [tokens + generated]
    wanted = torch_gpt.scores(weights, both, heads=12).numpy()
    assert abs(model.forward(both) - wanted).max() < 0.005
    assert wanted[0, 7:-1].argmax(axis=1).tolist() == generated


@pytest.mark.parametrize("validation", [None, 0.2])
def test_all_of_it_is_fine_tuned_in_640_mib(validation):
    data = minnet.sequences(np.zeros(10 * 1024 + 1, np.uint16), 1024, 50_257)
    options = {"batch_size": 4, "validation": validation, "threads": 2, "backend": "numpy"}
    plan = minnet.plan(
        minnet.transformer("distilgpt2"), data, budget="640MiB", spill=True, **options
    )
    assert plan.peak <= 640 * 2**20
    assert plan.buffer("weights").size == 4 * 81_912_576
