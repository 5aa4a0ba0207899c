"""A checkpoint with fp8 scales for its cache, and engines that load new ones while they run."""

import contextlib
import json
import random
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from altkv.harness.engine import wait_until_ready
from altkv.harness.router import hand_over
from forked_engines import start_engine
from models import save_model
from serving import alone, assert_same_answer, connect, received, running, scored

# One token past a whole number of blocks, so that `alone` computes just what decode does.
PROMPT = random.Random(0).choices(range(3, 512), k=4 * 16 + 1)
# Both are powers of two, so a value that is converted between them is not rounded again. The model
# has one layer, so no key depends on what was rounded before it.
FIRST_SCALE = 2.0**-9
SECOND_SCALE = 2.0**-10  # which clips more, and so changes the answer
TOLERANCE = 1e-4


def save_scaled_model(folder):
    path = save_model("one-layer", folder)
    config = json.loads(Path(path, "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "dense",
        "config_groups": {},
        "kv_cache_scheme": {
            "type": "float",
            "num_bits": 8,
            "strategy": "tensor",
            "symmetric": True,
        },
    }
    Path(path, "config.json").write_text(json.dumps(config))
    save_scales(path, FIRST_SCALE)
    return path


def save_scales(model, scale):
    file = Path(model, "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in ("k_scale", "v_scale"):
        weights[f"model.layers.0.self_attn.{name}"] = torch.tensor([scale])
    save_file(weights, file, metadata={"format": "pt"})


def reload_weights(engine, **arguments):
    body = json.dumps({"method": "reload_weights", "kwargs": arguments})
    with connect(engine) as client:
        client.request("POST", "/collective_rpc", body, {"Content-Type": "application/json"})
        response = client.getresponse()
        assert response.status == 200, response.read()


@contextlib.contextmanager
def run_scaled_pair(folder, sides, variables, settings):
    """Give the model's path, and two engines with both roles that reload in different ways.

    `sides` has each engine's own flags, and `settings` the connector's.
    """
    model = save_scaled_model(folder / "model")
    connector = {"kv_connector": "AltKVConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = settings
    flags = ["--attention-backend", "CUSTOM", "--kv-cache-dtype", "fp8"]
    flags += ["--block-size", "16", "--max-num-seqs", "4"]
    flags += ["--kv-transfer-config", json.dumps(connector)]
    with running() as engines:
        for mode, side in zip(("layerwise", "direct"), sides, strict=True):
            env = variables | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_RELOAD_MODE": mode}
            engines.append(start_engine(mode, model, [*flags, *side], env, folder / f"{mode}.log"))
        wait_until_ready(engines, lambda message: None)
        yield model, engines


def assert_decode_holds_its_own_cache(prefill, decode):
    response = hand_over(prefill, decode, **scored(PROMPT))
    assert received(response)
    label = f"{prefill.name} to {decode.name}"
    assert_same_answer(response, alone(decode, PROMPT), TOLERANCE, label)


def assert_transfers_follow_new_scales(model, first, second):
    assert_decode_holds_its_own_cache(first, second)
    _, old_logprobs = alone(second, PROMPT)

    save_scales(model, SECOND_SCALE)
    reload_weights(second)
    _, new_logprobs = alone(second, PROMPT)
    assert (new_logprobs - old_logprobs).abs().max() > 100 * TOLERANCE
    assert_decode_holds_its_own_cache(first, second)

    reload_weights(first)
    assert_decode_holds_its_own_cache(first, second)
    assert_decode_holds_its_own_cache(second, first)
