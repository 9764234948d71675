"""GPT-2 in PyTorch, from a dict of weights under their published names. It shares no code."""

import numpy as np
from support import extra

PARTS = {
    "0.body.0.": "ln_1.",
    "0.body.1.in_": "attn.c_attn.",
    "0.body.1.out_": "attn.c_proj.",
    "1.body.0.": "ln_2.",
    "1.body.1.": "mlp.c_fc.",
    "1.body.3.": "mlp.c_proj.",
}


def published(state):
    """A transformer's `state_dict()`, or its gradients, named and laid out as GPT-2's files are."""
    layers = sum(key.endswith("in_bias") for key in state)
    found = {"wte.weight": state["0.weight"], "wpe.weight": state["0.positions"]}
    for name in ("weight", "bias"):
        found[f"ln_f.{name}"] = state[f"{layers + 1}.{name}"]
        for layer in range(layers):
            for ours, theirs in PARTS.items():
                found[f"h.{layer}.{theirs}{name}"] = state[f"{layer + 1}.{ours}{name}"].T
    return {key: np.ascontiguousarray(array) for key, array in found.items()}


def scores(weights, tokens, heads, causal=True):
    torch = extra("torch")
    functions = torch.nn.functional
    torch.set_num_threads(1)

    def norm(x, name):
        return functions.layer_norm(
            x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"]
        )

    def dense(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    tokens = torch.as_tensor(np.array(tokens), dtype=torch.long)
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    for layer in range(sum(key.endswith("ln_1.bias") for key in weights)):
        at = f"h.{layer}"
        parts = dense(norm(x, f"{at}.ln_1"), f"{at}.attn.c_attn").chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
        mixed = functions.scaled_dot_product_attention(q, k, v, is_causal=causal)
        x = x + dense(mixed.transpose(1, 2).flatten(2), f"{at}.attn.c_proj")
        hidden = functions.gelu(dense(norm(x, f"{at}.ln_2"), f"{at}.mlp.c_fc"), approximate="tanh")
        x = x + dense(hidden, f"{at}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


def as_tensors(arrays, learning=False):
    return {k: extra("torch").tensor(v, requires_grad=learning) for k, v in arrays.items()}


def loss_and_gradients(state, x, y, heads, causal=True):
    torch = extra("torch")
    weights = as_tensors(published(state), learning=True)
    outputs = scores(weights, x, heads, causal).flatten(0, 1)
    loss = torch.nn.functional.cross_entropy(outputs, torch.tensor(y).long().flatten())
    loss.backward()
    return loss.item(), {key: tensor.grad.numpy() for key, tensor in weights.items()}
