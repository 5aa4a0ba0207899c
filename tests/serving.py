"""For tests of running engines: their metrics, a router, and things that go wrong."""

import contextlib
import functools
import http.client
import json
import secrets
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

import ranks
from altkv.harness.engine import Engine, Server, stop_all, wait_until_ready
from altkv.harness.router import hand_over
from models import save_model

wait_for = functools.partial(ranks.wait_for, pause=0.2)


def connect(server):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, ranks.WAIT))


def get(server, path):
    with connect(server) as client:
        client.request("GET", path)
        return client.getresponse().read().decode()


def metric(engine, name, *, default=0, **labels):
    """The sum of the samples that have these labels."""
    values = engine.metrics().values(name, **labels)
    return sum(values) if values else default


@contextlib.contextmanager
def run_pair(folder, model, common, sides):
    """Two engines with both roles. `common` and each side are flags and NAME=VALUE variables."""
    path, engines = save_model(model, folder / "model"), []
    connector = {"kv_connector": "AltKVConnector", "kv_role": "kv_both"}
    connector["kv_connector_extra_config"] = {"staging_bytes": 1 << 22}
    try:
        for name, side in zip(("first", "second"), sides, strict=True):
            words = f"OMP_NUM_THREADS=1 VLLM_KV_CACHE_LAYOUT=HND {common} {side}".split()
            env = dict(word.split("=") for word in words if "=" in word)
            flags = [word for word in words if "=" not in word]
            flags += ["--max-num-seqs", "4", "--kv-transfer-config", json.dumps(connector)]
            engines.append(Engine(name, path, flags, env, folder / f"{name}.log"))
        wait_until_ready(engines, lambda message: None)
        yield path, engines
    finally:
        stop_all(engines)


def scored(prompt, **changes):
    """A greedy request for log-probabilities. A new cache salt keeps every prefix cache out."""
    fixed = {"max_tokens": 16, "ignore_eos": True, "logprobs": 1, "return_token_ids": True}
    return fixed | {"prompt": prompt, "temperature": 0, "cache_salt": secrets.token_hex()} | changes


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


def assert_fp8_is_close(prefill, decode, reference, prompt, nbytes, tolerance):
    """The output is forced, so that a near tie cannot change what is compared."""

    def forced(prompt):
        return scored(prompt, max_tokens=8, allowed_token_ids=[7])

    expected = answer(reference.complete(**forced(prompt)))
    response = hand_over(prefill, decode, **forced(prompt))
    assert received(response) == nbytes
    assert_same_answer(response, expected, tolerance, f"fp8 to {decode.name}")
    other = forced([token ^ 1 for token in prompt[:-1]] + prompt[-1:])
    assert (answer(reference.complete(**other))[1] - expected[1]).abs().max() > 2 * tolerance


def received(response):
    return response["kv_transfer_params"]["bytes_transferred"]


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


def start_router(log, prefill, decodes):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        metrics_port = unused.getsockname()[1]
    command = [sys.executable, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation"]
    command += ["--prefill", prefill.url, *(f"--decode={decode.url}" for decode in decodes)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port)]
    command += ["--policy", "round_robin", "--health-check-interval-secs", "1"]
    command += ["--worker-startup-check-interval", "1", "--health-check-timeout-secs", "60"]
    router = Router("router", command, {}, log)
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


def kill(engine):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in engine.processes():
            process.kill()
    engine.stop()
