"""The engines of `altkv bench first-token`, and the ways in which a request goes through them."""

import contextlib
import dataclasses
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from altkv.bench import engines as shared
from altkv.bench.engines import ConnectorChoice, EngineSetup, start_engine
from altkv.bench.report import ALTKV, CEILING, ONE_ENGINE
from altkv.bench.traffic import TimedRequest, push_address, wait_for
from altkv.bench.turns import Entrant
from altkv.bench.workload import tcp_transports
from altkv.harness.engine import Server
from altkv.harness.model import COMMON_SETTINGS

VOCABULARY = int(COMMON_SETTINGS["vocab_size"])
IN_TURN = f"{ALTKV}, in turn"
UNLIKE = f"{ALTKV}, unlike layouts"
UNLIKE_BLOCK = 64

_FLAGS = ["--max-logprobs", str(VOCABULARY), "--max-model-len", "auto", "--max-num-seqs", "64"]
SETUPS = {
    "cuda": shared.SETUPS["cuda"]._replace(
        flags=[
            *("--attention-backend", "FLASH_ATTN"),
            *("--gpu-memory-utilization", "0.02"),  # vLLM checks that this is free
            *("--scheduler-cls", "altkv.bench.pool_scheduler.AsyncArrangedScheduler"),
            "--async-scheduling",
            *_FLAGS,
        ],
        pool_tokens=12288,
    ),
    "cpu": shared.SETUPS["cpu"]._replace(
        flags=[*shared.SETUPS["cpu"].flags, *_FLAGS], pool_tokens=12288
    ),
}
# Llama-3-8B's attention, with a quarter of its width, so that all the engines fit on one GPU.
MODELS: dict[str, dict[str, Any]] = {
    "cuda": {
        "num_attention_heads": 32,
        "hidden_size": 1024,
        "intermediate_size": 8192,
        "initializer_range": 0.02,
    },
    "cpu": {},
}


def connectors(device: str, *, tcp: bool) -> list[ConnectorChoice]:
    """Return altkv's connector and its peers, for a fast link or for TCP."""
    altkv = dataclasses.replace(shared.ALTKV_CONNECTOR, settings={"transfer_mode": "push"})
    if not tcp:
        module = {"kv_connector_module_path": "altkv.bench.ceiling_connector"}
        return [
            altkv,
            shared.IPC if device == "cuda" else shared.PULL,
            shared.PUSH,
            ConnectorChoice(ONE_ENGINE, None),
            ConnectorChoice(CEILING, "CeilingConnector", options=module),
        ]
    env = {"UCX_TLS": tcp_transports(device)}
    return [
        dataclasses.replace(altkv, name=f"{ALTKV} on TCP", env=env),
        ConnectorChoice(
            "NixlConnector, host buffer", "NixlConnector", env, options={"kv_buffer_device": "cpu"}
        ),
    ]


class TimedAnswer(NamedTuple):
    """What a client saw of one request. Times are seconds since it was sent."""

    token_times: list[float]
    prefill_time: float | None  # of prefill's answer, where there is one
    response: Any


@dataclass(eq=False)
class Contender:
    """One way through a deployment, as a router would take it. Any thread may `ask`.

    Attributes:
        prefill: None if `decode` computes the prompt itself.
        at_once: Whether decode is asked together with prefill, from the second request on.
        signals: For the ceiling, the folder in which its prefill says that it is done.
    """

    name: str
    prefill: Server | None
    decode: Server
    at_once: bool = False
    signals: Path | None = None
    _address: dict[str, Any] | None = None

    @property
    def engines(self) -> list[Server]:
        """Those that a request passes."""
        return [engine for engine in (self.prefill, self.decode) if engine]

    def ask(self, prompt: list[int], **options: Any) -> TimedAnswer:
        """Send a request, and wait for all of its answer. `options` go to decode.

        Raises:
            TransferError: An engine failed.
        """
        request_id = secrets.token_hex()
        # With a salt of its own, a prompt that was sent before is in no prefix cache.
        body = {"prompt": prompt, "request_id": request_id, "cache_salt": request_id}
        requests = [TimedRequest(engine) for engine in self.engines]
        first, last = requests[0], requests[-1]
        if self.prefill is None:
            last.send(**body, **options)
        else:
            both = {"signal": str(self.signals / request_id)} if self.signals else {}
            early = {"do_remote_prefill": True} if self.signals else self._address
            first.send(**body, max_tokens=1, kv_transfer_params={"do_remote_decode": True} | both)
            if early:
                params = early | both | {"remote_request_id": request_id}
                last.send(**body, **options, kv_transfer_params=params)
            ticket = first.result()["kv_transfer_params"]
            if not early:
                last.send(**body, **options, kv_transfer_params=ticket)
            if self.at_once:
                self._address = push_address(ticket)
        response = last.result()
        times = [at - first.sent_at for at in last.times]
        return TimedAnswer(
            times, first.times[0] - first.sent_at if self.prefill else None, response
        )

    def logprobs(self, prompt: list[int]) -> list[float]:
        """Return every word's log-probability of coming next."""
        answer = self.ask(
            prompt, max_tokens=1, logprobs=VOCABULARY, return_tokens_as_token_ids=True
        )
        (top,) = answer.response["choices"][0]["logprobs"]["top_logprobs"]
        return [top[f"token_id:{word}"] for word in range(VOCABULARY)]

    @contextlib.contextmanager
    def accounted(self) -> Iterator[list[list[int]]]:
        """Yield a list for the prompts that are asked, and then hold the engines' metrics to it.

        Raises:
            TransferError: Decode computed a prompt for itself, or blocks stay in use.
        """
        prompts: list[list[int]] = []
        before = self._received_tokens()
        yield prompts
        expected = sum(len(prompt) - 1 for prompt in prompts) if self.prefill else 0

        def settled() -> bool:
            in_use = any(engine.metrics().total("kv_cache_usage_perc") for engine in self.engines)
            return not in_use and self._received_tokens() - before >= expected

        wait_for(settled, self.decode, f"{expected} tokens to be counted as received, and freed")

    def _received_tokens(self) -> float:
        metrics = self.decode.metrics()
        return metrics.total("prompt_tokens_by_source_total", source="external_kv_transfer")


class Deployment(Entrant):
    """One connector's engines, and the ways through them."""

    def __init__(self, connector: ConnectorChoice, tcp: bool = False) -> None:
        super().__init__(connector)
        self.tcp = tcp
        self.contenders: list[Contender] = []

    def start(self, stack: contextlib.ExitStack, setup: EngineSetup, model: str) -> None:
        """Start its engines, as `start_engine` does."""
        connector = self.connector

        def start(
            role: str, choice: ConnectorChoice = connector, its: EngineSetup = setup
        ) -> Server:
            self.engines.append(start_engine(stack, choice, role, its, model))
            return self.engines[-1]

        decode = start("decode")
        prefill = start("prefill") if connector.kind else None
        name = ALTKV if connector.kind == shared.ALTKV_CONNECTOR.kind else connector.name
        signals = Path(model).parent if name == CEILING else None
        self.contenders.append(Contender(name, prefill, decode, connector.pushes, signals))
        if name == ALTKV and not self.tcp:
            choice = dataclasses.replace(
                connector, name=UNLIKE, env={"VLLM_KV_CACHE_LAYOUT": "NHD"}
            )
            spec = dataclasses.replace(setup.spec, block_size=UNLIKE_BLOCK)
            unlike = start("decode", choice, setup._replace(spec=spec))
            self.contenders.append(Contender(UNLIKE, prefill, unlike, at_once=True))
            self.contenders.append(Contender(IN_TURN, prefill, decode))
