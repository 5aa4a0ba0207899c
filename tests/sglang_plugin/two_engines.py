"""Starts SGLang and vLLM engines on the CPU, and the real routers in front of them."""

import contextlib
import json
import os
import random
import secrets
import socket
import string
from pathlib import Path
from types import SimpleNamespace

import pytest

from altkv.harness.engine import JSON_HEADERS, Server, wait_until_ready
from altkv.harness.model import save_seeded
from altkv.harness.sglang_engine import SGLANG_CPU_ENVIRONMENT, sglang_python
from forked_engines import start_sglang
from models import MODELS
from serving import (
    SECRET,
    STORY,
    connect,
    get,
    metric,
    python_path,
    running,
    start_router,
    start_tiny,
    wait_for,
)

HERE = Path(__file__).parent
TOLERANCE = 1e-3
POOL_TOKENS = 1024
ADMIN_KEY = secrets.token_hex(8)
STEP = 32  # tokens, of SGLang's chunked prefill
WORDS = "the a of and to in is it on we they red blue cat dog sun rain house tree road water stone"
PROMPT = tuple(random.Random(0).choices(WORDS.split(), k=3 * STEP + 7))
CHAT = "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}\n{% endfor %}"
# Fields that published checkpoints have, and that SGLang cannot do without.
FOR_SGLANG = {
    "mla": {"moe_layer_freq": 1},
    "gemma3": {"tie_word_embeddings": True, "initializer_range": 0.02},
    "delta-net": {"full_attention_interval": 4},
}
all_engines = pytest.mark.skipif(
    not os.environ.get("ALTKV_ALL_ENGINES"), reason="ALTKV_ALL_ENGINES=1 runs it"
)


def save_with_text(name, folder):
    """Save one of `MODELS` with a tokenizer of ASCII text, in which each of `WORDS` is one token.

    A real one has a hundred times the tokens, with which vLLM's sampler is slow on a CPU.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    kind, settings = MODELS[name]
    model = save_seeded(kind, settings | FOR_SGLANG.get(name, {}), folder)
    pairs = Tokenizer(models.BPE())
    pairs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pairs.decoder = decoders.ByteLevel()
    special = ["<pad>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=512, special_tokens=special, show_progress=False)
    texts = [text_of(WORDS.split()) * 9, STORY, STORY.upper(), string.printable]
    pairs.train_from_iterator(texts, trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=pairs, eos_token="</s>", chat_template=CHAT
    )
    assert (len(tokenizer), len(tokenizer.encode(text_of(PROMPT)))) == (512, len(PROMPT))
    tokenizer.save_pretrained(folder)
    return model


def start_side(folder, mode, model, flags="", *, name=None, settings=None, env=None, **ports):
    """Start SGLang with a secret and `faulty_sglang`. It stops if it ever finds a page lost."""
    arguments = [
        *("--disaggregation-mode", mode, "--disaggregation-transfer-backend", "altkv"),
        *("--device=cpu", "--attention-backend=torch_native", "--dtype=float32"),
        *(f"--max-total-tokens={POOL_TOKENS}", "--context-length=256", "--max-running-requests=8"),
        *("--num-reserved-decode-tokens=16", "--sleep-on-idle"),
        *flags.split(),
    ]
    environment = SGLANG_CPU_ENVIRONMENT | {
        "PYTHONPATH": python_path(os.pathsep.join([str(HERE), str(HERE.parent)])),
        "SPOIL_FLAG": str(folder / "spoil"),
        "ALTKV_SECRET": SECRET,
        "ALTKV_SETTINGS": json.dumps({"staging_bytes": 1 << 22} | (settings or {})),
        "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",
        "SGLANG_ENABLE_RUNNING_REQS_CHECK": "1",
        "SGLANG_MAMBA_CONV_DTYPE": "float16" if "--dtype=float16" in flags else "float32",
    }
    name = name or mode
    log = folder / f"{name}.log"
    environment |= env or {}
    return start_sglang(
        name, model, arguments, environment, log, through=["faulty_sglang"], **ports
    )


def start_vllm(folder, model, flags="", *, mode="push"):
    """Start vLLM in both roles. It fails a request whose load fails, and does not compute it."""
    connector = {
        "kv_connector": "AltKVConnector",
        "kv_connector_module_path": "spoiling_connector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "fail",
        "kv_connector_extra_config": {"transfer_mode": mode, "staging_bytes": 1 << 22},
    }
    env = {
        "PYTHONPATH": python_path(HERE.parent),
        "SPOIL_FLAG": str(folder / "spoil"),
        "ALTKV_SECRET": SECRET,
    }
    return start_tiny(folder, "vllm", model, connector, flags=flags.split(), env=env)


def start_sglang_router(log, prefill, decode):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        metrics_port = unused.getsockname()[1]
    command = [sglang_python(), "-m", "sglang_router.launch_router", "--pd-disaggregation"]
    command += ["--prefill", prefill.url, str(prefill.bootstrap_port), "--decode", decode.url]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
    command += ["--policy", "round_robin", "--health-check-interval-secs", "1"]
    command += ["--worker-startup-check-interval", "1", "--health-check-timeout-secs", "60"]
    router = Server("sglang-router", [*command, *NO_SECOND_TRIES], {}, log)
    wait_until_ready([router], lambda message: None)
    wait_for(lambda: healthy_workers(router) == 2, "sglang-router to find both engines")
    return router


NO_SECOND_TRIES = ["--disable-retries", "--disable-circuit-breaker"]


def healthy_workers(router):
    return sum(worker["is_healthy"] for worker in json.loads(get(router, "/workers"))["workers"])


@contextlib.contextmanager
def run_site(folder, model, prefill_flags, decode_flags, vllm_flags="", *, mode="push", **options):
    """Give an SGLang prefill and decode, a vLLM engine, and a router for each way among them."""
    with running() as servers:
        servers.append(prefill := start_side(folder, "prefill", model, prefill_flags, **options))
        servers.append(decode := start_side(folder, "decode", model, decode_flags, **options))
        servers.append(vllm := start_vllm(folder, model, vllm_flags, mode=mode))
        wait_until_ready(servers, lambda message: None)
        routers = {}
        for name, (first, second) in {
            "to vLLM": (prefill, vllm),
            "from vLLM": (vllm, decode),
        }.items():
            routers[name] = start_router(folder / f"{name}.log", first, [second], *NO_SECOND_TRIES)
            servers.append(routers[name])
        routers["SGLang only"] = start_sglang_router(folder / "router.log", prefill, decode)
        servers.append(routers["SGLang only"])
        yield SimpleNamespace(
            folder=folder,
            model=model,
            servers=servers,
            prefill=prefill,
            decode=decode,
            vllm=vllm,
            routers=routers,
        )


WAYS = ["from vLLM", "to vLLM", "SGLang only"]


def receiver_of(site, way):
    return site.vllm if way == "to vLLM" else site.decode


def post(server, body, path="/v1/completions"):
    """The status and the text of the response."""
    headers = JSON_HEADERS | {"Authorization": f"Bearer {ADMIN_KEY}"}
    with connect(server) as client:
        client.request("POST", path, json.dumps(body), headers)
        response = client.getresponse()
        return response.status, response.read().decode()


def text_of(words):
    return "".join(f" {word}" for word in words)


def body_for(site, prompt, **changes):
    """A greedy request. A new cache salt keeps every prefix cache out.

    sglang-router takes only text, so a tuple stands for words that are a token each.
    """
    prompt = text_of(prompt) if isinstance(prompt, tuple) else prompt
    body = {"model": site.model, "prompt": prompt, "temperature": 0, "max_tokens": 8, "logprobs": 1}
    return body | {"cache_salt": secrets.token_hex()} | changes


def ask(server, body, path="/v1/completions"):
    status, text = post(server, body, path)
    assert status == 200, text
    return json.loads(text)


def hand_over(prefill, decode, body, **for_decode):
    """Ask one engine after the other, as vllm-router first does, and return decode's response."""
    first = body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    params = ask(prefill, first)["kv_transfer_params"]
    params.pop("altkv", None)
    return post(decode, body | {"kv_transfer_params": params} | for_decode)


def gap(response, expected):
    """The largest difference in log-probability, over the tokens that both have."""
    given, wanted = (
        one["choices"][0]["logprobs"]["token_logprobs"] for one in (response, expected)
    )
    return max(abs(first - second) for first, second in zip(given, wanted, strict=False))


def assert_same(response, expected, tolerance=TOLERANCE):
    for field in ("text", "finish_reason"):
        assert response["choices"][0][field] == expected["choices"][0][field], (response, expected)
    assert response["usage"]["completion_tokens"] == expected["usage"]["completion_tokens"]
    print(f"off by at most {gap(response, expected):.2g}")
    assert gap(response, expected) < tolerance, (response, expected)


def received_bytes(engine):
    return metric(engine, "altkv_bytes_total", direction="receive")


@contextlib.contextmanager
def fault(site, name):
    (site.folder / "spoil").write_text(name)
    try:
        yield
    finally:
        (site.folder / "spoil").unlink()


def assert_every_page_is_free(*engines):
    """SGLang flushes only when it holds no request, and once idle it checks each page's owner."""
    for engine in engines:
        wait_for(
            lambda e=engine: metric(e, "altkv_open_requests") == 0, f"{engine.name}'s requests"
        )
        assert metric(engine, "altkv_staging_bytes") == 0
        wait_for(
            lambda e=engine: post(e, {}, "/flush_cache")[0] == 200, f"{engine.name} to be idle"
        )
        loads = json.loads(get(engine, "/v1/loads"))["loads"]
        assert [load["num_used_tokens"] for load in loads] == [0] * len(loads)
        assert "leak" not in engine.log.read_text()
