"""Runs the official CUDA wheel of vLLM on the CPU, for trying and testing with no GPU.

That wheel has none of vLLM's CPU kernels. So the model runs in plain torch, and the model runner's
Triton kernels run in Triton's interpreter.
"""

import os
import sys
from typing import Any

import torch

from altkv.errors import AltKVError
from altkv.vllm_plugin.compat.version import check_version

check_version()

from vllm.platforms.cpu import CpuPlatform
from vllm.utils.cpu_resource_utils import get_memory_affinity

DEFAULT_CACHE_BYTES = 1 << 28  # vLLM would otherwise take most of the machine's memory
START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


class AltKVCpuPlatform(CpuPlatform):
    """vLLM's CPU platform, less all that needs its CPU build.

    Every process of an engine calls these methods on its main thread as it starts.
    """

    @classmethod
    def import_kernels(cls) -> None:
        """Define the native operators that start-up looks for."""
        if not hasattr(torch.ops._C, "init_cpu_memory_env"):
            # It binds the process to a NUMA node, which only affects speed.
            torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
            torch.library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)
            # Each activation looks its operator up, and then runs its torch form instead.
            for name in ("gelu_new", "gelu_fast", "gelu_quick"):
                torch.library.define(f"_C::{name}", "(Tensor(a!) out, Tensor input) -> ()")

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """Inspect a model's class in this process.

        vLLM would import itself again in another, only so as not to initialise CUDA in this one.
        """
        from vllm.model_executor.models import registry

        registry._run_in_subprocess = lambda inspect: inspect()

    @classmethod
    def verify_model_arch(cls, model_arch: str) -> None:
        """Prepare for a model's class. Kimi's code is too slow to import for any other."""
        if model_arch == "KimiLinearForCausalLM":
            from altkv.vllm_cpu import kimi

            kimi.install()

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        """Return the import path of the torch backend for a layer.

        Raises:
            AltKVError: If another backend was asked for, or the layer needs what torch's lacks.
        """
        from altkv.vllm_cpu.attention import TorchBackend
        from altkv.vllm_cpu.mla import TorchMLABackend

        if selected_backend is not None and selected_backend.name != "CUSTOM":
            raise AltKVError(
                f"attention backend {selected_backend.name} cannot run with ALTKV_CPU=1: use CUSTOM"
            )
        config = attn_selector_config._asdict()
        backend = TorchMLABackend if attn_selector_config.use_mla else TorchBackend
        if attn_selector_config.use_mla and attn_selector_config.use_sparse:
            from altkv.vllm_cpu import sparse

            sparse.install()
            backend = sparse.TorchSparseMLABackend
        reasons = backend.validate_configuration(device_capability=None, **config)
        if reasons:
            raise AltKVError(f"this model needs a GPU; with ALTKV_CPU=1, {', '.join(reasons)}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def discover_numa_topology(cls) -> list[list[int]]:
        """Return no cores for `NixlConnector` to pin its thread to."""
        return []

    @classmethod
    def device_id_to_physical_device_id(cls, device_id: int) -> int:
        """Data-parallel engines share a NUMA node. vLLM would want one for each."""
        return int(get_memory_affinity()[0])

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Apply vLLM's settings for a CPU, but keep those that the user chose or a GPU would have.

        Raises:
            AltKVError: If Triton is not interpreting, or the model is to be compiled.
        """
        from triton.runtime.interpreter import InterpretedFunction

        if not isinstance(sys.modules["triton.language"].sum, InterpretedFunction):
            raise AltKVError(
                "ALTKV_CPU=1 needs Triton's interpreter, but Triton was imported before vLLM could "
                "ask for it: set TRITON_INTERPRET=1 before starting Python"
            )
        if vllm_config.model_config and not vllm_config.model_config.enforce_eager:
            raise AltKVError("ALTKV_CPU=1 cannot compile a model: pass --enforce-eager")
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = DEFAULT_CACHE_BYTES
        vllm_config.compilation_config.custom_ops = ["none"]

        cache = vllm_config.cache_config
        scheduler = vllm_config.scheduler_config
        start_method = os.environ.get(START_METHOD, "fork")
        async_scheduling = scheduler.async_scheduling
        block_size = cache.block_size
        prefix_caching = cache.enable_prefix_caching
        chunked_prefill = scheduler.enable_chunked_prefill
        batched_tokens = scheduler.max_num_batched_tokens

        cache.enable_prefix_caching = False  # or it would refuse MLA beside recurrent layers
        super().check_and_update_config(vllm_config)

        # vLLM spawns so that each worker can bind its OpenMP threads. None does here, and forking
        # saves every worker from importing vLLM again.
        os.environ[START_METHOD] = start_method
        # vLLM turns this off because a CPU gains nothing by it. It is the default on a GPU, and it
        # changes the order in which a connector is called, so it must run here too.
        scheduler.async_scheduling = async_scheduling
        # vLLM's own MLA kernel for the CPU has limits on these that attention in torch does not.
        cache.block_size = block_size
        cache.enable_prefix_caching = prefix_caching
        scheduler.enable_chunked_prefill = chunked_prefill
        scheduler.max_num_batched_tokens = batched_tokens

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Sample in torch. Interpreted, the sampler takes seconds, and its top-k kernel fails."""
        from vllm.model_executor.layers import utils
        from vllm.v1.sample.ops import topk_topp_sampler
        from vllm.v1.worker.gpu.sample import sampler

        from altkv.vllm_cpu import experts, recurrent

        topk_topp_sampler.HAS_TRITON = False
        sampler.gumbel_sample = _sample
        # These kernels are in the CPU wheel only. vLLM picks the last on processors with AMX.
        recurrent.install()
        experts.install()
        utils.check_cpu_sgl_kernel = lambda *shape: False


def _sample(
    logits: torch.Tensor,  # already divided by the temperature
    requests: torch.Tensor,
    temperature: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    **options: Any,
) -> torch.Tensor:
    """Return a token for each row of `logits`. Its request's seed and its position decide it."""
    tokens = logits.argmax(dim=-1)
    for row in temperature[requests].nonzero().flatten().tolist():
        seed = hash((int(seeds[requests[row]]), int(positions[row])))
        generator = torch.Generator().manual_seed(seed)
        tokens[row] = torch.multinomial(logits[row].softmax(-1), 1, generator=generator)[0]
    return tokens
