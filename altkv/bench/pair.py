"""A prefill and a decode engine: proof that a cache really passes between them, and its time."""

import contextlib
import random
import secrets
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from altkv.bench.engines import ALTKV, Connector, Setup
from altkv.bench.shapes import BLOCK
from altkv.bench.traffic import Request, wait_for
from altkv.errors import TransferError
from altkv.harness.engine import Engine
from altkv.harness.model import COMMON

OUTPUT_TOKENS = 5
TOLERANCE = 1e-3  # of a log-probability


class Round(NamedTuple):
    """Times are `perf_counter`'s."""

    answered: float  # by prefill
    first_token: float
    step: float  # the mean seconds between decode's later tokens
    block_runs: tuple[int, int] | None  # of adjacent blocks, on prefill and on decode
    overtaken: bool = False  # by the long prompt, so prefill was not busy after all


class Counts(NamedTuple):
    """What the engines' own metrics have added up."""

    received_tokens: float
    cached_tokens: float
    nbytes: float
    seconds: float  # by the connector's own clock
    descriptors: float

    def since(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


class Pair:
    def __init__(self, connector: Connector, setup: Setup, prefill: Engine, decode: Engine) -> None:
        self.connector, self._setup, self.prefill, self.decode = connector, setup, prefill, decode
        self._draw = random.Random(0)
        self._owed_tokens = self._owed_cached = 0
        self._counted = Counts(0, 0, 0, 0, 0)
        self._latest: dict[str, Any] = {}  # the prompt that was last handed over
        self._address: dict[str, Any] = {}  # prefill's, as its answers give it

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """Pairs sleep between their turns, as NIXL's threads spin even when they have no work."""
        self.pause(False)
        yield
        self.pause(True)

    def pause(self, paused: bool) -> None:
        for engine in (self.prefill, self.decode):
            engine.pause(paused)

    def check(self, sizes: Sequence[int]) -> None:
        """Decode must continue prompts that it has never seen as one engine does alone.

        This also makes the handshake and compiles what the timed requests need.
        """
        scored = {"logprobs": 1, "max_tokens": OUTPUT_TOKENS}
        for size in sizes:
            # Alone, an engine has whole blocks in its prefix cache and computes the odd token.
            body = self._new_prompt(size + 1)
            ticket = self._ask_prefill(body).result()["kv_transfer_params"]
            found = Request(self.decode).send(**body, **scored, kv_transfer_params=ticket).result()
            self._owed_tokens += size
            expected = self._alone(body["prompt"], scored)
            if (distance := _distance(found, expected)) > TOLERANCE:
                raise TransferError(
                    f"after a handover of {size} tokens by {self.connector.name}, decode's "
                    f"log-probabilities are off by {distance:.2g}, so it is not timed"
                )
        if self.connector is ALTKV:
            changed = list(body["prompt"])
            changed[BLOCK : 2 * BLOCK] = self._new_prompt(BLOCK)["prompt"]
            if _distance(self._alone(changed, scored), expected) <= TOLERANCE:
                raise TransferError("this model would not show a wrong block, so nothing is timed")
        self.hand_over(sizes[0])
        self.settle()

    def arrange(self, orders: Sequence[Sequence[int]]) -> None:
        """Put each engine's free blocks in its order."""
        requests = [
            Request(engine).send(prompt=[0], max_tokens=1, vllm_xargs={"free_blocks": order})
            for engine, order in zip((self.prefill, self.decode), orders, strict=True)
        ]
        for request in requests:
            request.result()

    def hand_over(self, tokens: int, *, early: bool = False, busy: bool = False) -> Round:
        """`early` sends decode its request beside prefill's. `busy` queues a long prompt next."""
        self._latest = self._new_prompt(tokens)
        self._owed_tokens += tokens
        return self._timed(self._latest, transfer=True, early=early, busy=busy)

    def repeat(self, *, busy: bool = False) -> Round:
        """The same requests with nothing to move, as decode has the last prompt's cache."""
        self._owed_cached += len(self._latest["prompt"])
        body = self._latest | {"prompt": [*self._latest["prompt"], 0]}
        return self._timed(body, transfer=False, early=False, busy=busy)

    def settle(self) -> Counts:
        """Wait until both engines are idle and have accounted for every prompt since last time.

        A prompt that decode had computed for itself would never be counted.
        """
        tokens, cached, found = self._owed_tokens, self._owed_cached, self._counted

        def settled() -> bool:
            nonlocal found
            metrics = self.prefill.metrics(), self.decode.metrics()
            source = partial(metrics[1].total, "prompt_tokens_by_source_total")

            def both(*names: str, **labels: str) -> float:
                return sum(m.total(name, **labels) for m in metrics for name in names)

            found = Counts(
                source(source="external_kv_transfer"),
                source(source="local_cache_hit"),
                both("nixl_bytes_transferred_sum") + both("altkv_bytes_total", direction="receive"),
                both("nixl_xfer_time_seconds_sum", "altkv_receive_seconds_sum"),
                both("nixl_num_descriptors_sum"),
            )
            new = found.since(self._counted)
            moved = min(new.received_tokens, new.nbytes / self._setup.token_bytes)
            idle = not both("kv_cache_usage_perc")
            return idle and moved >= tokens and new.cached_tokens >= cached

        wait_for(settled, self.decode, f"{tokens} tokens to be counted as received, and freed")
        new, self._counted = found.since(self._counted), found
        self._owed_tokens = self._owed_cached = 0
        return new

    def _timed(self, body: dict[str, Any], *, transfer: bool, early: bool, busy: bool) -> Round:
        decode = Request(self.decode)
        ask_decode = partial(decode.send, **body, max_tokens=OUTPUT_TOKENS, stream=True)
        long_prompt = self._new_prompt(self._setup.long_prompt) if busy else None
        prefill = (
            self._ask_prefill(body)
            if transfer
            else Request(self.prefill).send(**body, max_tokens=1)
        )
        if early:
            ask_decode(kv_transfer_params=self._address)
        following = Request(self.prefill).send(**long_prompt, max_tokens=1) if long_prompt else None
        ticket = prefill.result()["kv_transfer_params"]
        if not early:
            ask_decode(kv_transfer_params=ticket)
        overtaken = bool(following and not following.is_unanswered())
        response = decode.result()
        if following:
            following.result()
        runs = None
        if transfer:
            runs = ticket["block_runs"], response["kv_transfer_params"]["block_runs"]
            self._address = {key: ticket[key] for key in ticket.keys() & _ADDRESS}
        step = (decode.times[-1] - decode.times[0]) / (OUTPUT_TOKENS - 1)
        return Round(prefill.times[0], decode.times[0], step, runs, overtaken)

    def _ask_prefill(self, body: dict[str, Any]) -> Request:
        params = {"do_remote_decode": True}
        return Request(self.prefill).send(**body, max_tokens=1, kv_transfer_params=params)

    def _alone(self, prompt: list[int], scored: dict[str, Any]) -> Any:
        body = {"prompt": prompt, "cache_salt": secrets.token_hex()}
        Request(self.prefill).send(**body, max_tokens=1).result()
        return Request(self.prefill).send(**body, **scored).result()

    def _new_prompt(self, tokens: int) -> dict[str, Any]:
        """The push connector pairs requests by their id."""
        prompt = self._draw.choices(range(int(COMMON["vocab_size"])), k=tokens)
        return {"prompt": prompt, "request_id": secrets.token_hex()}


# What a router can tell decode before prefill has answered.
_ADDRESS = {
    "do_remote_prefill",
    "remote_engine_id",
    "remote_request_id",
    "remote_host",
    "remote_port",
    "tp_size",
}


def _distance(*responses: Any) -> float:
    found, expected = (response["choices"][0]["logprobs"] for response in responses)
    if found["tokens"] != expected["tokens"]:
        return float("inf")
    pairs = zip(found["token_logprobs"], expected["token_logprobs"], strict=True)
    return max(abs(float(a - b)) for a, b in pairs)
