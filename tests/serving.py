"""For tests of running engines: their metrics, a router, and things that go wrong."""

import contextlib
import functools
import http.client
import json
import socket
import sys

import psutil
from prometheus_client.parser import text_string_to_metric_families

import ranks
from altkv.cli.engine import Server, wait_until_ready

wait_for = functools.partial(ranks.wait_for, pause=0.2)


def connect(server):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, ranks.WAIT))


def get(server, path):
    with connect(server) as client:
        client.request("GET", path)
        return client.getresponse().read().decode()


def metric(engine, name, *, default=0, **labels):
    """The sum of the samples that have these labels."""
    lines = [line for line in get(engine, "/metrics").splitlines() if name in line]
    values = [
        sample.value
        for family in text_string_to_metric_families("\n".join(lines))
        for sample in family.samples
        if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else default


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


def _processes(engine):
    return psutil.Process(engine.pid).children(recursive=True)


@contextlib.contextmanager
def frozen(*engines):
    with contextlib.ExitStack() as stack:
        for engine in engines:
            for process in _processes(engine):
                process.suspend()
                stack.callback(process.resume)
        yield


def kill(engine):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in _processes(engine):
            process.kill()
    engine.stop()
