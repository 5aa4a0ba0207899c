"""A prefill and a decode engine: proof that a cache really passes between them, and its time."""

import random
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from altkv.bench.engines import ALTKV_CONNECTOR, ConnectorChoice, EngineSetup
from altkv.bench.traffic import TimedRequest, arrange_pools, push_address, wait_for
from altkv.bench.turns import Entrant
from altkv.bench.workload import BLOCK
from altkv.errors import TransferError
from altkv.harness.engine import Engine
from altkv.harness.model import COMMON_SETTINGS

OUTPUT_TOKENS = 5
TOLERANCE = 1e-3  # of a log-probability


class HandoverRound(NamedTuple):
    """One timed request through both engines. Times are `perf_counter`'s."""

    answered: float  # by prefill
    first_token: float
    step: float  # the mean seconds between decode's later tokens
    block_runs: tuple[int, int] | None  # of adjacent blocks, on prefill and on decode
    overtaken: bool = False  # by the long prompt, so prefill was not busy after all


class EngineCounts(NamedTuple):
    """What the engines' own metrics have added up."""

    received_tokens: float
    cached_tokens: float
    nbytes: float
    seconds: float  # by the connector's own clock
    descriptors: float

    def since(self, earlier: "EngineCounts") -> "EngineCounts":
        """Return what has been added since `earlier`."""
        return EngineCounts(*(now - then for now, then in zip(self, earlier, strict=True)))


class EnginePair(Entrant):
    """Drives one connector's two engines, from one thread at a time.

    It notes every prompt that it sends, so that `reconcile` can hold the engines' metrics to them.
    If an engine fails or does not answer in time, its methods raise `TransferError`.
    """

    def __init__(
        self, connector: ConnectorChoice, setup: EngineSetup, prefill: Engine, decode: Engine
    ) -> None:
        super().__init__(connector, (prefill, decode))
        self.prefill = prefill
        self.decode = decode
        self._setup = setup
        self._draw = random.Random(0)
        self._expected_received = 0  # tokens, since the last `reconcile`
        self._expected_cached = 0
        self._counted = EngineCounts(0, 0, 0, 0, 0)
        self._latest: dict[str, Any] = {}  # the prompt that was last handed over
        self._address: dict[str, Any] = {}  # prefill's, as its answers give it

    def check(self, sizes: Sequence[int]) -> None:
        """Require decode to continue a new prompt of each size as one engine does alone.

        This also makes the handshake and compiles what the timed requests need.
        """
        scored = {"logprobs": 1, "max_tokens": OUTPUT_TOKENS}
        for size in sizes:
            # Alone, an engine has whole blocks in its prefix cache and computes the odd token.
            body = self._new_prompt(size + 1)
            ticket = self._ask_prefill(body).result()["kv_transfer_params"]
            request = TimedRequest(self.decode).send(**body, **scored, kv_transfer_params=ticket)
            response = request.result()
            self._expected_received += size
            expected = self._alone(body["prompt"], scored)
            distance = _distance(response, expected)
            if distance > TOLERANCE:
                raise TransferError(
                    f"after a handover of {size} tokens by {self.connector.name}, decode's "
                    f"log-probabilities are off by {distance:.2g}, so it is not timed"
                )
        if self.connector is ALTKV_CONNECTOR:
            changed = list(body["prompt"])
            changed[BLOCK : 2 * BLOCK] = self._new_prompt(BLOCK)["prompt"]
            if _distance(self._alone(changed, scored), expected) <= TOLERANCE:
                raise TransferError("this model would not show a wrong block, so nothing is timed")
        self.hand_over(sizes[0])
        self.reconcile()

    def arrange(self, orders: Sequence[Sequence[int]]) -> None:
        """Put prefill's free blocks in the first order, and decode's in the second."""
        arrange_pools((self.prefill, self.decode), orders)

    def hand_over(self, tokens: int, *, early: bool = False, busy: bool = False) -> HandoverRound:
        """Time a new prompt through prefill and then decode.

        Args:
            tokens: The prompt's length.
            early: Send decode's request together with prefill's.
            busy: Queue a long prompt on prefill right behind this one.
        """
        self._latest = self._new_prompt(tokens)
        self._expected_received += tokens
        return self._timed(self._latest, transfer=True, early=early, busy=busy)

    def repeat(self, *, busy: bool = False) -> HandoverRound:
        """Time the last prompt again, with nothing to move, as decode has its cache."""
        self._expected_cached += len(self._latest["prompt"])
        body = self._latest | {"prompt": [*self._latest["prompt"], 0]}
        return self._timed(body, transfer=False, early=False, busy=busy)

    def reconcile(self) -> EngineCounts:
        """Wait until both engines are idle and have accounted for every prompt since last time.

        A prompt that decode had computed for itself would never be counted. Returns what the
        metrics have added since then.
        """
        totals = self._counted

        def accounted_for() -> bool:
            nonlocal totals
            totals, idle = self._read_metrics()
            new = totals.since(self._counted)
            moved = min(new.received_tokens, new.nbytes / self._setup.token_bytes)
            cached = new.cached_tokens
            return idle and moved >= self._expected_received and cached >= self._expected_cached

        what = f"{self._expected_received} tokens to be counted as received, and freed"
        wait_for(accounted_for, self.decode, what)
        new = totals.since(self._counted)
        self._counted = totals
        self._expected_received = 0
        self._expected_cached = 0
        return new

    def _read_metrics(self) -> tuple[EngineCounts, bool]:
        """Return the engines' totals, and whether both have freed all their blocks."""
        prefill = self.prefill.metrics()
        decode = self.decode.metrics()

        def both(*names: str, **labels: str) -> float:
            return sum(each.total(name, **labels) for each in (prefill, decode) for name in names)

        prompt_tokens = partial(decode.total, "prompt_tokens_by_source_total")
        altkv_bytes = both("altkv_bytes_total", direction="receive")
        totals = EngineCounts(
            received_tokens=prompt_tokens(source="external_kv_transfer"),
            cached_tokens=prompt_tokens(source="local_cache_hit"),
            nbytes=both("nixl_bytes_transferred_sum") + altkv_bytes,
            seconds=both("nixl_xfer_time_seconds_sum", "altkv_receive_seconds_sum"),
            descriptors=both("nixl_num_descriptors_sum"),
        )
        return totals, not both("kv_cache_usage_perc")

    def _timed(
        self, body: dict[str, Any], *, transfer: bool, early: bool, busy: bool
    ) -> HandoverRound:
        decode = TimedRequest(self.decode)
        ask_decode = partial(decode.send, **body, max_tokens=OUTPUT_TOKENS, stream=True)
        long_prompt = self._new_prompt(self._setup.long_prompt) if busy else None
        prefill = (
            self._ask_prefill(body)
            if transfer
            else TimedRequest(self.prefill).send(**body, max_tokens=1)
        )
        if early:
            ask_decode(kv_transfer_params=self._address)
        following = (
            TimedRequest(self.prefill).send(**long_prompt, max_tokens=1) if long_prompt else None
        )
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
            self._address = push_address(ticket)
        step = (decode.times[-1] - decode.times[0]) / (OUTPUT_TOKENS - 1)
        return HandoverRound(prefill.times[0], decode.times[0], step, runs, overtaken)

    def _ask_prefill(self, body: dict[str, Any]) -> TimedRequest:
        params = {"do_remote_decode": True}
        return TimedRequest(self.prefill).send(**body, max_tokens=1, kv_transfer_params=params)

    def _alone(self, prompt: list[int], scored: dict[str, Any]) -> Any:
        body = {"prompt": prompt, "cache_salt": secrets.token_hex()}
        TimedRequest(self.prefill).send(**body, max_tokens=1).result()
        return TimedRequest(self.prefill).send(**body, **scored).result()

    def _new_prompt(self, tokens: int) -> dict[str, Any]:
        """Draw a prompt. It has an id, by which the push connector pairs its two requests."""
        prompt = self._draw.choices(range(int(COMMON_SETTINGS["vocab_size"])), k=tokens)
        return {"prompt": prompt, "request_id": secrets.token_hex()}


def _distance(*responses: Any) -> float:
    """Return the largest difference in log-probability, or infinity if the tokens differ."""
    actual, expected = (response["choices"][0]["logprobs"] for response in responses)
    if actual["tokens"] != expected["tokens"]:
        return float("inf")
    pairs = zip(actual["token_logprobs"], expected["token_logprobs"], strict=True)
    return max(abs(float(a - b)) for a, b in pairs)
