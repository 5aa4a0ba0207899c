"""Each kind of cache between real SGLang and vLLM engines on the CPU, in all three ways."""

import pytest
from two_engines import (
    PROMPT,
    STEP,
    TOLERANCE,
    all_engines,
    ask,
    assert_every_page_is_free,
    assert_same,
    body_for,
    fault,
    gap,
    run_site,
    save_with_text,
)

from serving import assert_blocks_are_freed

pytestmark = pytest.mark.sglang

HALF = "--dtype=float16"  # SGLang's delta net takes no float32
CHUNKED = f"--chunked-prefill-size={STEP}"
REPLICAS = "--dp-size=2 --nccl-port=0"  # each takes a free port
# SGLang's flags as prefill and as decode, and vLLM's transfer mode.
SITES = {
    "mla": (f"{REPLICAS} {CHUNKED}", f"{REPLICAS} --page-size=8", "pull"),
    "gemma3": (f"--page-size=4 {CHUNKED}", "--page-size=2", "push"),
    "lfm2": (CHUNKED, "", "push"),
    "delta-net": (HALF, f"{HALF} --tp-size=2", "push"),
    "falcon-h1": ("--tp-size=2", "", "push"),
}
ON_REQUEST = ("delta-net", "falcon-h1")  # whose kernels take minutes in Triton's interpreter


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[all_engines] if name in ON_REQUEST else []) for name in SITES],
)
def test_log_probabilities_are_one_engines(tmp_path, name):
    prefill_flags, decode_flags, mode = SITES[name]
    model = save_with_text(name, tmp_path / "model")
    tolerance = 10 * TOLERANCE if HALF in prefill_flags else TOLERANCE
    with run_site(tmp_path, model, prefill_flags, decode_flags, mode=mode) as site:

        def complete(server, prompt):
            return ask(server, body_for(site, prompt, max_tokens=4))

        # The one-token prompt comes when no page or state is fresh any more.
        expected = {
            one: complete(site.vllm, one) for one in (PROMPT, PROMPT[: STEP + 1], PROMPT[:1])
        }
        for way, router in site.routers.items():
            for prompt in expected:
                print(f"{name}, {way}, {len(prompt)} tokens:", end=" ")
                assert_same(complete(router, prompt), expected[prompt], tolerance)
            with fault(site, "behind the checksum's back"):
                spoiled = gap(complete(router, PROMPT), expected[PROMPT])
            print(f"{name}, {way}, spoiled: off by {spoiled:.2g}")
            assert spoiled > 10 * tolerance
        assert_every_page_is_free(site.prefill, site.decode)
        assert_blocks_are_freed(site.vllm)
