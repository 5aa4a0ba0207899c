"""SGLang's KV manager: one for each rank, in its scheduler's process."""

import logging
import os
import secrets
import threading
from types import SimpleNamespace
from typing import Any, ClassVar

import msgspec
from sglang.srt.disaggregation.base.conn import BaseKVManager

from altkv.core.identity import Identity
from altkv.errors import AltKVError
from altkv.sglang_plugin.compat import engine
from altkv.sglang_plugin.compat.first_token import FirstTokens
from altkv.sglang_plugin.compat.identity import Prompts, is_only_tokens, model_identity
from altkv.sglang_plugin.compat.pools import Pools
from altkv.sglang_plugin.decode import DecodeRank
from altkv.sglang_plugin.metrics import RankMetrics
from altkv.sglang_plugin.prefill import PrefillRank
from altkv.sglang_plugin.rank import OpenRequest
from altkv.sglang_plugin.routes import RequestRoute, read_route
from altkv.transfer.control.addresses import is_loopback
from altkv.transfer.engine.push.announcer import Announcer
from altkv.transfer.engine.push.finder import Finder
from altkv.transfer.engine.rank import RankEndpoints
from altkv.transfer.engine.settings import Roles

logger = logging.getLogger(__name__)


class _AnyPrefill:
    """SGLang asks which of prefill's replicas has a request. The directory knows: any will do."""

    def get(self, address: str) -> Any:
        return SimpleNamespace(dp_size=1)


class KVManager(BaseKVManager):
    """Holds what a rank's senders or receivers share. It is of use only after `start`.

    Attributes:
        running: This process's, once it has started.
    """

    running: ClassVar["KVManager | None"] = None

    # The scheduler reads these, though the base class does not declare them.
    deferred_bootstrap = None
    kv_shard_size = 1
    enable_all_cp_ranks_for_transfer = False
    prefill_info_table = _AnyPrefill()

    rank: PrefillRank | DecodeRank

    def __init__(self, args: Any, *_: Any) -> None:
        self.kv_args = args

    def register_to_bootstrap(self) -> None:
        """Do nothing: each ticket names its ranks."""

    def start(self, scheduler: Any) -> None:
        """Adopt the scheduler's cache, and start this rank's threads. All ranks call this together.

        Raises:
            AltKVError: If altkv does not know the cache, or cannot listen.
        """
        settings, ranks, host = engine.read_settings(), engine.Ranks(), engine.own_host()
        self.scheduler = scheduler
        self.side_stream = scheduler.device_module.Stream()  # for waits that hold up nothing else
        self.pools = Pools(scheduler, self.kv_args.state_types, ranks.rank, ranks.count)
        self.prompts = Prompts(scheduler.tp_worker.model_runner, is_named=bool(settings.model))
        self.token_rows = FirstTokens(scheduler.disagg_metadata_buffers)

        cache, news = self.pools.cache, threading.Event()
        roles = Roles(sends=engine.is_prefill(), receives=not engine.is_prefill())
        endpoints = RankEndpoints(
            cache,
            settings,
            roles,
            model=model_identity(scheduler.model_config, settings.model),
            staging=settings.staging_sizes(roles, cache.device.type),
            host=host,
            port=ranks.port(settings),
            backend=os.environ.get("ALTKV_BACKEND") or None,
            on_end=news.set,
        )
        metrics = None
        if scheduler.metrics_reporter.enable_metrics:
            metrics = RankMetrics("send" if roles.sends else "receive", ranks.labels())
        admission, timeout = settings.admission(), settings.timeout_seconds
        if roles.sends:
            directory = engine.directory_address(ranks.first_of_server(host))
            announcer = None
            if ranks.rank == 0:
                is_first = ranks.replica == 0
                announcer = Announcer(
                    admission, *directory, runs_directory=is_first, timeout=timeout
                )
            self.rank = PrefillRank(
                endpoints,
                news,
                metrics,
                admission=admission,
                senders=ranks.gather(str(endpoints.address)),
                ticket_key=ranks.gather(secrets.token_bytes(32))[0],
                announcer=announcer,
            )
        else:
            finder = None
            if ranks.rank == 0:
                finder = Finder(
                    admission,
                    allow_remote=not is_loopback(host),
                    timeout=timeout,
                    on_answer=news.set,
                )
            self.rank = DecodeRank(
                endpoints, news, metrics, admission=admission, finder=finder, ranks=ranks
            )
        KVManager.running = self
        for group in cache.spec.groups:
            logger.info("altkv rank %d holds its shard of %s", cache.rank, group)

    def admit(self, req: Any) -> tuple[RequestRoute | AltKVError, Identity]:
        """Return a new request's route, or what is wrong with it, and its prompt's identity."""
        prompt = self.prompts.identify(req)
        try:
            route = read_route(req.bootstrap_host, req.bootstrap_port, req.bootstrap_room)
        except AltKVError as error:
            return error.with_traceback(None), prompt
        if not (route.hands_over_token or route.rejection) and (unfit := _needs_sglang_alone(req)):
            reason = f"{unfit} go only from SGLang to SGLang, through sglang-router"
            route = msgspec.structs.replace(route, rejection=reason)
        return route, prompt

    def follow_scales(self, request: OpenRequest) -> None:
        """Take up the layers' fp8 scales just before a request's transfer starts, or fail it."""
        try:
            self.pools.follow_scales()
        except AltKVError as error:
            request.fail(error.with_traceback(None))


def _needs_sglang_alone(req: Any) -> str | None:
    """Return what a request has that cannot be served with `kv_transfer_params`, if anything."""
    if not is_only_tokens(req):
        return "prompts other than text or token ids"
    # Prefill computes those, and only sglang-router adds them to decode's response.
    scores_prompt = req.return_logprob and 0 <= req.logprob_start_len < len(req.origin_input_ids)
    if scores_prompt and not engine.is_prefill():
        return "requests for the prompt's log-probabilities"
    return None
