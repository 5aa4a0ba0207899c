"""Hooks that let SGLang's decode take over as vLLM's does, behind vllm-router.

SGLang's prefill samples the first token, and its decode starts from that. vLLM's prefill hands over
no token. So for such a request decode takes the cache of all but the prompt's last token, and runs
that one as its first step. Other requests are left as they are.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

from altkv.sglang_plugin.routes import is_packed

Original = Callable[..., Any]


def is_pending(req: Any) -> bool:
    """Return whether a request has yet to run its prompt's last token here."""
    return not req.output_ids and is_packed(req.bootstrap_host)


def fill_length(original: Original, req: Any) -> int:
    """Return for how many tokens a request takes pages."""
    return int(original(req)) - is_pending(req)


def match_prefix(original: Original, self: Any, req: Any) -> Any:
    """Keep the last token out of a radix cache hit, as its slot is about to be written."""
    if not is_pending(req):
        return original(self, req)
    with _replaced(req, origin_input_ids=req.origin_input_ids[:-1]):
        return original(self, req)


def commit_token(original: Original, self: Any, req: Any, *arguments: Any, **options: Any) -> None:
    """Add prefill's token to a request's output, if there is one."""
    if not is_pending(req):
        original(self, req, *arguments, **options)


def seed_first_step(original: Original, self: Any, future_map: Any) -> None:
    """Make the prompt's last token the first step's input. A grammar must not see it."""
    with contextlib.ExitStack() as stack:
        for req in filter(is_pending, self.reqs):
            stack.enter_context(_replaced(req, output_ids=req.origin_input_ids[-1:], grammar=None))
        original(self, future_map)


def release_pages(original: Original, req: Any, tree_cache: Any, **options: Any) -> None:
    """Free a request. One with a one-token prompt may have a row but no page, unlike SGLang's."""
    if not (req.kv.holds_kv and req.kv.is_kv_released and is_pending(req)):
        original(req, tree_cache, **options)
        return
    tree_cache.unlock(req.lock)
    req.lock = None
    tree_cache.on_release(req, checkpointed=False)
    storage = kv_storage_of(tree_cache.req_to_token_pool, tree_cache.token_to_kv_pool_allocator)
    storage.release_row(req)
    req.kv.mark_kv_released()


@contextlib.contextmanager
def _replaced(req: Any, **fields: Any) -> Iterator[None]:
    before = {name: getattr(req, name) for name in fields}
    for name, value in fields.items():
        setattr(req, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(req, name, value)
