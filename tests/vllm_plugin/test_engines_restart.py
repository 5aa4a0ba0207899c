"""Real engines behind a real router, while prefill is killed and comes back in another shape."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import altkv
from altkv.harness.engine import wait_until_ready
from models import greedy_tokens
from serving import (
    GPT2,
    STORY,
    assert_blocks_are_freed,
    at_once,
    counting,
    failing,
    free_ports,
    frozen,
    greedy,
    kill,
    running,
    start_gpt2,
    start_router,
    tokens_of,
    wait_for,
)

pytestmark = pytest.mark.long


def test_through_a_router_while_prefill_is_killed_and_restarted(tmp_path):
    story, _ = greedy_tokens(GPT2, STORY, 0)
    prompts = [story[:length] for length in (40, 64, 65, 90)]

    def serve_all():
        return at_once(lambda p: tokens_of(router.complete(**greedy(p, max_tokens=4))), prompts)

    def assert_served_by_transfers():
        with contextlib.ExitStack() as stack:
            for decode in decodes:
                stack.enter_context(counting(decode, "altkv_receive_seconds_count", 2))
            assert serve_all() == expected

    with running() as servers:
        for name, shape, role in [
            ("prefill", "tp=2,layout=NHD,block=32", "kv_producer"),
            ("first decode", "layout=HND,block=16", "kv_consumer"),
            ("second decode", "layout=BLNHC,block=4", "kv_consumer"),
        ]:
            servers.append(start_gpt2(tmp_path, name, shape, role=role))
        wait_until_ready(servers, lambda message: None)
        prefill, *decodes = servers
        router = start_router(tmp_path / "router.log", prefill, decodes)
        servers.append(router)
        alone = prefill.complete(**greedy(prompts, max_tokens=4))
        expected = [choice["token_ids"] for choice in alone["choices"]]

        assert_served_by_transfers()
        assert_blocks_are_freed(prefill, *decodes)

        # Prefill answers, and dies before either decode engine has asked it for anything.
        with (
            failing(decodes[0], "disconnected", 2),
            failing(decodes[1], "disconnected", 2),
            ThreadPoolExecutor(1) as pool,
        ):
            with frozen(*decodes):
                with counting(prefill, "request_success_total", len(prompts)):
                    answers = pool.submit(serve_all)
                kill(prefill)
            assert answers.result() == expected

        # It comes back at the same URL, as two data-parallel engines.
        first_port = free_ports(2)
        restarted = start_gpt2(
            tmp_path,
            "restarted",
            "layout=HND",
            role="kv_producer",
            policy="fail",
            flags=["--data-parallel-size=2", "--api-server-count=1"],
            env={"VLLM_NIXL_SIDE_CHANNEL_PORT": str(first_port)},
            port=prefill.port,
        )
        servers.append(restarted)
        wait_until_ready([restarted], lambda message: None)
        wait_for(router.has_every_worker, "the router to find the new engine")
        assert_served_by_transfers()
        listening = {c.laddr.port for c in psutil.net_connections() if c.status == "LISTEN"}
        assert {first_port, first_port + 1} <= listening

        body = greedy(story, max_tokens=1)
        offered = restarted.complete(**body, kv_transfer_params={"do_remote_decode": True})
        with pytest.raises(altkv.TransferError, match="this engine is a kv_producer"):
            restarted.complete(**body, kv_transfer_params=offered["kv_transfer_params"])
