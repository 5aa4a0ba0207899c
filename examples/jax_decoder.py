"""vLLM prefills a prompt, and a decoder in plain JAX continues from its cache.

Start vLLM as docs/jax.md shows, and then:

python examples/jax_decoder.py http://127.0.0.1:8100 "The capital of France is"
"""

import json
import sys
import urllib.request
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file

import altkv

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 24
BLOCK_SIZE = 32  # this decoder's own. It need not be vLLM's, and nor need the layout
LAYOUT = "LKBNHD"  # layer, K or V, block, token, head, channel

if len(sys.argv) != 3:
    sys.exit(__doc__)
URL, PROMPT = sys.argv[1:]
CONFIG = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
LAYERS, KV_HEADS = CONFIG["num_hidden_layers"], CONFIG["num_key_value_heads"]
HEAD_DIM = CONFIG["hidden_size"] // CONFIG["num_attention_heads"]
jax.config.update("jax_default_matmul_precision", "highest")  # an accelerator's default is coarser


# A Llama decoder with a paged cache. It knows nothing of altkv.


def load_weights() -> dict[str, jax.Array]:
    saved = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return {name.removeprefix("model."): one.astype(jnp.float32) for name, one in saved.items()}


def rms_norm(x: jax.Array, weight: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x) + CONFIG["rms_norm_eps"]) * weight


def rope(x: jax.Array, position: jax.Array) -> jax.Array:
    angles = position * CONFIG["rope_theta"] ** (-jnp.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    cos, sin, (first, second) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


@jax.jit(donate_argnums=1)
def step(
    weights: dict[str, jax.Array], pages: jax.Array, table: jax.Array, token: Any, position: Any
) -> tuple[jax.Array, jax.Array]:
    """Run one token, and return the pages with its keys and values, and the likeliest next one."""
    x = weights["embed_tokens.weight"][token]
    block, offset = table[position // BLOCK_SIZE], position % BLOCK_SIZE
    visible = jnp.arange(len(table) * BLOCK_SIZE) <= position
    for layer in range(LAYERS):

        def weight(name: str, layer: int = layer) -> jax.Array:
            return weights[f"layers.{layer}.{name}.weight"]

        h = rms_norm(x, weight("input_layernorm"))
        q, k, v = ((weight(f"self_attn.{one}_proj") @ h).reshape(-1, HEAD_DIM) for one in "qkv")
        pages = pages.at[layer, :, block, offset].set(jnp.stack([rope(k, position), v]))
        keys, values = pages[layer][:, table].reshape(2, -1, KV_HEADS, HEAD_DIM)
        heads = jax.nn.dot_product_attention(rope(q, position)[None], keys, values, mask=visible)
        x += weight("self_attn.o_proj") @ heads.ravel()
        h = rms_norm(x, weight("post_attention_layernorm"))
        gated = jax.nn.silu(weight("mlp.gate_proj") @ h) * (weight("mlp.up_proj") @ h)
        x += weight("mlp.down_proj") @ gated
    return pages, jnp.argmax(weights["embed_tokens.weight"] @ rms_norm(x, weights["norm.weight"]))


# All that altkv adds.


def receive(
    pages: jax.Array, blocks: list[int], prompt: list[int], offer: dict[str, Any]
) -> jax.Array:
    """Return `pages` with the prompt's cache in `blocks`. An engine would keep its receiver."""
    spec = altkv.CacheSpec(
        layers=LAYERS,
        layer_names=[f"model.layers.{n}.self_attn.attn" for n in range(LAYERS)],  # as vLLM has them
        kv_heads=KV_HEADS,
        head_dim=HEAD_DIM,
        dtype="float32",
        layout=LAYOUT,
        block_size=BLOCK_SIZE,
    )
    cache = altkv.JaxCache.adopt(spec, pages, axes=LAYOUT)
    with altkv.Receiver(cache, model=altkv.Identity(MODEL, {"model": MODEL})) as receiver:
        received = receiver.receive(
            offer["ticket"],
            offer["senders"],
            blocks,
            range(offer["tokens"]),
            digest=altkv.prompt_identity(prompt),
        )
        cache = receiver.serve(cache, until=received)
    print(f"received {received.result():,} bytes for {offer['tokens']} tokens")
    return cache.arrays


def post(path: str, **body: Any) -> Any:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(URL + path, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def complete(**body: Any) -> Any:
    greedy = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    return post("/v1/completions", prompt=PROMPT, **greedy, **body)


def main() -> None:
    weights = load_weights()
    prefilled = complete(max_tokens=1, kv_transfer_params={"do_remote_decode": True})
    if not prefilled["kv_transfer_params"]:
        sys.exit("the engine offered no cache: start it with AltKVConnector, as a kv_producer")
    prompt = prefilled["choices"][0]["prompt_token_ids"]

    num_blocks = (len(prompt) + NEW_TOKENS) // BLOCK_SIZE + 1
    blocks = list(reversed(range(num_blocks)))  # any order will do
    pages = jnp.zeros((LAYERS, 2, num_blocks, BLOCK_SIZE, KV_HEADS, HEAD_DIM))
    pages = receive(pages, blocks, prompt, prefilled["kv_transfer_params"]["altkv"])

    # The decoder runs only the prompt's last token. It knows the others from the cache alone.
    token, ours = prompt[-1], []
    for position in range(len(prompt) - 1, len(prompt) - 1 + NEW_TOKENS):
        pages, chosen = step(weights, pages, jnp.array(blocks), token, position)
        ours.append(token := int(chosen))

    theirs = complete(max_tokens=NEW_TOKENS)["choices"][0]["token_ids"]
    for name, tokens in ("JAX ", ours), ("vLLM", theirs):
        print(name, repr(post("/detokenize", tokens=tokens)["prompt"]))
    if ours != theirs:
        sys.exit("the tokens differ: is vLLM running in float32?")
    print(f"all {NEW_TOKENS} tokens are the same")


main()
