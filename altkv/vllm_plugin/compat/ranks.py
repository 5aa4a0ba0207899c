"""Which of an engine's workers are altkv's ranks.

Without prefill context parallelism (PCP), each is. PCP adds groups of workers that all compute the
same MLA cache. Either each group keeps all of it, and then only the first one sends, or DCP deals
its tokens out among them, which to altkv is TP with DCP.
"""

from typing import Any, NamedTuple

from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group

from altkv.errors import AltKVError
from altkv.vllm_plugin.compat import version


class WorkerPlace(NamedTuple):
    """A worker's pipeline stage, and its rank among the `stage_ranks` of that stage."""

    stage: int
    rank: int


def stage_ranks(parallel: Any) -> int:
    """Return a cache's `tp`: the ranks of one pipeline stage that take part in transfers."""
    return int(max(parallel.tensor_parallel_size, parallel.decode_context_parallel_size))


def worker_place(parallel: Any) -> WorkerPlace | None:
    """Return this worker's place, or None if it only has a replica of another's cache."""
    stage = get_pp_group().rank_in_group
    pcp_rank = get_pcp_group().rank_in_group if parallel.prefill_context_parallel_size > 1 else 0
    if not pcp_rank:
        return WorkerPlace(stage, get_tp_group().rank_in_group)
    return WorkerPlace(stage, pcp_rank) if parallel.decode_context_parallel_size > 1 else None


def check_prefill_context(parallel: Any, *, receives: bool) -> None:
    """Raise `AltKVError` for a use of PCP that altkv does not serve. Nor does `NixlConnector`."""
    pcp, tp = parallel.prefill_context_parallel_size, parallel.tensor_parallel_size
    if pcp == 1:
        return
    flag = f"--prefill-context-parallel-size {pcp}"
    if version.is_oldest():
        raise AltKVError(f"with {flag}, AltKVConnector needs vLLM {version.SUPPORTED}")
    if receives:
        raise AltKVError(
            f"an engine with {flag} can only send its cache: "
            "make it a kv_producer without bidirectional_kv_xfer"
        )
    if parallel.decode_context_parallel_size > 1 and tp > 1:
        raise AltKVError(
            f"with both {flag} and --decode-context-parallel-size, AltKVConnector needs "
            f"--tensor-parallel-size 1, not {tp}"
        )
