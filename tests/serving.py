"""For tests of running engines: starting them, requests, metrics, a router and faults."""

import contextlib
import functools
import http.client
import json
import os
import secrets
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

import ranks
from altkv.deploy.models import find_model
from altkv.deploy.sides import parse_side
from altkv.harness.engine import CPU_ENVIRONMENT, Server, stop_all, wait_until_ready
from altkv.harness.router import hand_over
from altkv.harness.small_engines import small_arguments, small_environment
from forked_engines import start_engine
from models import save_model

GPT2 = "distilbert/distilgpt2"
STORY = (
    "The lighthouse keeper climbed the stairs every evening at six, trimmed the wick, and wrote "
    "the weather in a green ledger. His sister Margaret sent oranges from Lisbon twice a year, "
    "and he kept the crates to store driftwood. In the winter of the great storm, a fishing boat "
    "called the Petrel ran onto the northern rocks, and he rowed out alone with a rope, a lantern "
    "and a flask of coffee. When the newspapers asked him about it afterwards, he said that"
)
SECRET = secrets.token_hex(16)
PUSH_MODE = "push-mode"
PRODUCER = "producer"

wait_for = functools.partial(ranks.wait_for, pause=0.2)


def connect(server):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, ranks.WAIT))


def get(server, path):
    with connect(server) as client:
        client.request("GET", path)
        return client.getresponse().read().decode()


def send(server, method, path, body=None):
    with connect(server) as client:
        client.request(
            method, path, body and json.dumps(body), {"Content-Type": "application/json"}
        )
        response = client.getresponse()
        text = response.read().decode()
        assert response.status < 300, text
        return text


def metric(engine, name, *, default=0, **labels):
    """The sum of the samples that have these labels."""
    values = engine.metrics().values(name, **labels)
    return sum(values) if values else default


@contextlib.contextmanager
def counting(engine, name, by, **labels):
    """Assert that a metric rises by exactly so much."""
    before = metric(engine, name, **labels)
    yield
    wait_for(lambda: metric(engine, name, **labels) >= before + by, f"{name} {labels} to rise")
    assert metric(engine, name, **labels) == before + by


def failing(engine, cause, by=1):
    """Assert that so many receives fail for this cause."""
    return counting(engine, "altkv_failures_total", by, direction="receive", cause=cause)


@contextlib.contextmanager
def running():
    """Give a list, and on leaving stop every server in it."""
    servers = []
    try:
        yield servers
    finally:
        stop_all(servers)


def python_path(folder):
    """A value for `PYTHONPATH` that has this folder first."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def free_ports(count):
    """The first of a run. It lies below those that the kernel hands out by itself."""
    taken = {connection.laddr.port for connection in psutil.net_connections()}
    starts = range(15600 + os.getpid() % 400 * 32, 32000)  # tests run side by side
    return next(start for start in starts if taken.isdisjoint(range(start, start + count)))


def start_gpt2(
    folder,
    name,
    shape,
    *,
    role,
    policy="recompute",
    flags=(),
    settings=None,
    env=None,
    tokens=1024,
    port=0,
):
    """Start a CPU engine with a secret and `spoiling_connector`, whose flag is `folder/spoil`."""
    side = parse_side("decode", shape, find_model(GPT2).at_full_precision())
    connector = {
        "kv_connector": "AltKVConnector",
        "kv_connector_module_path": "spoiling_connector",
        "kv_role": role,
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": {"allowed_peers": ["127.0.0.0/8"]} | (settings or {}),
    }
    arguments = small_arguments(side, tokens)
    arguments += [*flags, "--kv-transfer-config", json.dumps(connector)]
    environment = small_environment(side, None) | {
        "PYTHONPATH": python_path(Path(__file__).parent),
        "SPOIL_FLAG": str(folder / "spoil"),
        "ALTKV_SECRET": SECRET,
        "VLLM_LOG_STATS_INTERVAL": "3",
    }
    environment |= env or {}
    return start_engine(name, GPT2, arguments, environment, folder / f"{name}.log", port)


def start_tiny(folder, name, model, connector, *, flags=(), env=None, start=start_engine):
    """Start a CPU engine in float32, for a seeded model and this `--kv-transfer-config`."""
    arguments = ["--enforce-eager", "--dtype=float32", "--block-size=16"]
    arguments += ["--max-model-len=256", "--max-num-seqs=4", f"--kv-cache-memory-bytes={1 << 23}"]
    arguments += [*flags, "--kv-transfer-config", json.dumps(connector)]
    environment = CPU_ENVIRONMENT | {"OMP_NUM_THREADS": "1", "VLLM_KV_CACHE_LAYOUT": "HND"}
    return start(name, model, arguments, environment | (env or {}), folder / f"{name}.log")


@contextlib.contextmanager
def run_pair(folder, model, common, sides, *, probed=False):
    """Give a seeded model's path, and an engine with both roles for each of two or three sides.

    `common` and each side are flags and NAME=VALUE variables, or `PUSH_MODE`, or `PRODUCER` for
    that role alone. With `probed`, the engines have `probing_connector`.
    """
    path = save_model(model, folder / "model")
    connector = {"kv_connector": "AltKVConnector", "kv_role": "kv_both"}
    if probed:
        connector["kv_connector_module_path"] = "probing_connector"
    with running() as engines:
        for name, side in zip(("first", "second", "third"), sides, strict=False):
            words = f"OMP_NUM_THREADS=1 VLLM_KV_CACHE_LAYOUT=HND {common} {side}".split()
            env = dict(word.split("=") for word in words if "=" in word)
            env |= {"PYTHONPATH": python_path(Path(__file__).parent), "PROBE": str(folder / name)}
            mode = "push" if PUSH_MODE in words else "pull"
            settings = {"staging_bytes": 1 << 22, "transfer_mode": mode}
            role = {"kv_role": "kv_producer"} if PRODUCER in words else {}
            config = json.dumps(connector | role | {"kv_connector_extra_config": settings})
            flags = [
                word for word in words if "=" not in word and word not in (PUSH_MODE, PRODUCER)
            ]
            flags += ["--max-num-seqs", "4", "--kv-transfer-config", config]
            engines.append(start_engine(name, path, flags, env, folder / f"{name}.log"))
        wait_until_ready(engines, lambda message: None)
        yield path, engines


@contextlib.contextmanager
def erasing(engine, pattern):
    """Have a probed engine zero what it receives for the layers whose names have a match."""
    flag = engine.log.with_suffix(".erase")
    flag.write_text(pattern)
    try:
        yield
    finally:
        flag.unlink()


def greedy(prompt, **changes):
    """A request for the likeliest tokens. A new cache salt keeps every prefix cache out."""
    body = {"prompt": prompt, "temperature": 0, "return_token_ids": True}
    return body | {"cache_salt": secrets.token_hex()} | changes


def tokens_of(response):
    return response["choices"][0]["token_ids"]


def scored(prompt, **changes):
    """A greedy request for log-probabilities too."""
    return greedy(prompt, max_tokens=16, ignore_eos=True, logprobs=1) | changes


def answer(response):
    choice = response["choices"][0]
    return choice["token_ids"], torch.tensor(choice["logprobs"]["token_logprobs"])


def assert_same_answer(response, expected, tolerance, label):
    tokens, logprobs = answer(response)
    print(f"{label}: off by at most {(logprobs - expected[1]).abs().max():.2g}")
    assert tokens == expected[0]
    torch.testing.assert_close(logprobs, expected[1], atol=tolerance, rtol=0)


def alone(engine, prompt, held_back=0):
    """The second time, the engine finds the prompt in its prefix cache, as decode would."""
    body = scored(prompt)
    engine.complete(**body | {"prompt": prompt[: len(prompt) - held_back], "max_tokens": 1})
    return answer(engine.complete(**body))


def assert_round_trip_is_exact(narrow, wide, other_narrow, prompt, nbytes, tolerance):
    """A cache that goes from fp8 to bf16 and on to fp8 again must be the one that set out.

    The prompt must be one token past a whole number of every engine's blocks. `wide` then finds
    all the others in its prefix cache, and so passes on what it received.
    """
    expected = alone(narrow, prompt)
    body = scored(prompt)
    assert received(hand_over(narrow, wide, **body | {"max_tokens": 1})) == nbytes
    response = hand_over(wide, other_narrow, **body)
    assert received(response) == nbytes
    assert_same_answer(response, expected, tolerance, "fp8 to bf16 to fp8")

    # The control: with a new salt, `wide` computes its deeper layers from values never rounded.
    _, logprobs = answer(hand_over(wide, other_narrow, **scored(prompt)))
    assert (logprobs - expected[1]).abs().max() > 100 * tolerance


def received(response):
    return response["kv_transfer_params"]["bytes_transferred"]


def push_identity(prefill, decode):
    """What vllm-router keeps of a prefill engine in push mode, from a first request."""
    body = greedy([3, 4, 5], max_tokens=1)
    params = prefill.complete(**body, kv_transfer_params={"do_remote_decode": True})
    params = params["kv_transfer_params"]
    decode.complete(**body, kv_transfer_params=params)
    kept = ("do_remote_prefill", "remote_engine_id", "remote_host", "remote_port")
    return {key: params[key] for key in kept}


def push_bodies(identity, body):
    """What it then sends both engines at once. vLLM takes `request_id` as it does the header."""
    request_id = secrets.token_hex()
    body = body | {"request_id": request_id}
    return (
        body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}},
        body | {"kv_transfer_params": identity | {"remote_request_id": request_id}},
    )


def push(prefill, decode, identity, body):
    """Post both of those at once, and return decode's response."""
    posts = list(zip((prefill, decode), push_bodies(identity, body), strict=True))
    return at_once(lambda post: post[0].complete(**post[1]), posts)[1]


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(function, items))


def assert_blocks_are_freed(*engines):
    """The lease is longer than this wait, so only a release can free them."""
    for engine in engines:
        wait_for(lambda e=engine: metric(e, "kv_cache_usage_perc") == 0, f"{engine.name}'s blocks")


class Router(Server):
    def has_every_worker(self):
        return all(worker["is_healthy"] for worker in json.loads(get(self, "/workers"))["workers"])


def start_router(log, prefill, decodes, *flags):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        metrics_port = unused.getsockname()[1]
    command = [sys.executable, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"]
    command += ["--prefill", prefill.url, *(f"--decode={decode.url}" for decode in decodes)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
    command += ["--policy", "round_robin", "--health-check-interval-secs", "1"]
    command += ["--worker-startup-check-interval", "1", "--health-check-timeout-secs", "60"]
    router = Router("router", [*command, *flags], {}, log)
    wait_until_ready([router], lambda message: None)
    return router


@contextlib.contextmanager
def impatient_client(engine, body):
    """Post a request, and hang up on leaving."""
    with connect(engine) as client:
        headers = {"Content-Type": "application/json"}
        client.request("POST", "/v1/completions", json.dumps(body), headers)
        yield


@contextlib.contextmanager
def frozen(*engines):
    with contextlib.ExitStack() as stack:
        for engine in engines:
            stack.callback(engine.pause, False)
            engine.pause(True)
        yield


def send_signal(engine, number):
    """To its first process alone, as Kubernetes does."""
    engine.processes()[0].send_signal(number)


def kill(engine):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in engine.processes():
            process.kill()
    engine.stop()
