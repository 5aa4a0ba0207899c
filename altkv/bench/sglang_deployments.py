"""The SGLang servers of `altkv bench first-token`, and how a request goes through them."""

import contextlib
import json
import secrets
from collections.abc import Iterator
from typing import Any

from altkv.bench import deployments
from altkv.bench.deployments import Contender, Deployment, TimedAnswer
from altkv.bench.engines import ConnectorChoice, EngineSetup, log_of
from altkv.bench.report import ALTKV, ONE_ENGINE
from altkv.bench.traffic import TimedRequest
from altkv.deploy.sglang_serve import CPU_ARGUMENTS
from altkv.harness.sglang_engine import SGLANG_CPU_ENVIRONMENT, SglangEngine
from altkv.harness.small_engines import SGLANG_SHARING_ARGUMENTS

METHOD = (
    "from the client's request to decode's first token; both servers are asked at once with a "
    "room, as sglang-router does, and prefill samples that token"
)
CONNECTORS = [
    ConnectorChoice(ALTKV, "altkv"),
    # Decode would take a prefill that sleeps between turns for dead.
    ConnectorChoice("SGLang's NIXL", "nixl", {"SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "86400"}),
    ConnectorChoice(ONE_ENGINE, None),
]
SETUPS = {
    "cuda": deployments.SETUPS["cuda"]._replace(
        flags=[
            *("--attention-backend", "triton"),
            *("--cuda-graph-max-bs-decode", "16"),
            "--disable-prefill-cuda-graph",
        ]
    ),
    "cpu": deployments.SETUPS["cpu"]._replace(
        flags=CPU_ARGUMENTS,
        # The eight threads of SGLang's backend would spin on the cores that compute.
        env=SGLANG_CPU_ENVIRONMENT
        | {"SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS": json.dumps({"num_threads": "0"})},
    ),
}

# The first token is prefill's, so it says nothing of the cache, and only the likeliest 128 words
# are handed over with it. So biases fix that token, and the words that are scored for the second.
SCORED_WORDS = 64
_BIASES = {str(word): 30 if word else 60 for word in range(SCORED_WORDS)}


class RoomContender(Contender):
    """A way through SGLang servers. A pair finds each other by the room that both are given."""

    def ask(self, prompt: list[int], **options: Any) -> TimedAnswer:
        """Send a request to every server at once, and wait for all of their answers."""
        body = {"prompt": prompt, "cache_salt": secrets.token_hex(), **options}
        requests = [TimedRequest(engine) for engine in self.engines]
        first, last = requests[0], requests[-1]
        if not isinstance(self.prefill, SglangEngine):
            response = last.send(**body).result()
            return TimedAnswer([at - last.sent_at for at in last.times], None, response)
        body |= {
            "bootstrap_host": "127.0.0.1",
            "bootstrap_port": self.prefill.bootstrap_port,
            "bootstrap_room": 1 + secrets.randbits(62),
        }
        first.send(**body | {"stream": False})
        # Prefill answers only after the transfer, so waiting for it could delay the first token.
        response = last.send(**body).result()
        first.result()
        return TimedAnswer([at - first.sent_at for at in last.times], None, response)

    def logprobs(self, prompt: list[int]) -> list[float]:
        """Return some words' log-probabilities of coming second, after a fixed first."""
        answer = self.ask(prompt, max_tokens=2, logprobs=SCORED_WORDS, logit_bias=_BIASES)
        _, top = answer.response["choices"][0]["logprobs"]["top_logprobs"]
        by_word = {word.strip(): logprob for word, logprob in top.items()}
        scores = [by_word[f"w{word}"] for word in range(1, SCORED_WORDS)]
        mean = sum(scores) / len(scores)  # or the fixed word's share would count in each of them
        return [score - mean for score in scores]

    @contextlib.contextmanager
    def accounted(self) -> Iterator[list[list[int]]]:
        """Check nothing: SGLang's decode never computes a prompt, and stops if it loses a page."""
        yield []


class SglangDeployment(Deployment):
    """One transfer backend's servers."""

    def start(self, stack: contextlib.ExitStack, setup: EngineSetup, model: str) -> None:
        """Start them without waiting. Their logs go beside the model."""
        backend = self.connector.kind
        arguments = [
            *("--dtype", setup.spec.dtype),
            *("--page-size", str(setup.spec.block_size)),
            *("--max-total-tokens", str(setup.pool_tokens)),
            *("--chunked-prefill-size", str(setup.sizes[-1])),
            *("--max-running-requests", "64"),
            *SGLANG_SHARING_ARGUMENTS,
            *setup.flags,
        ]
        env = {"UCX_NET_DEVICES": "lo", "OMP_NUM_THREADS": "1"} | setup.env | self.connector.env
        for role in ("prefill", "decode") if backend else ("decode",):
            name = f"{self.connector.name} {role}"
            its = list(arguments)
            if backend:
                its += ["--disaggregation-mode", role, "--disaggregation-transfer-backend", backend]
            self.engines.append(SglangEngine(name, model, its, env, log_of(name, model)))
        prefill = self.engines[0] if backend else None
        self.contenders.append(RoomContender(self.connector.name, prefill, self.engines[-1]))
