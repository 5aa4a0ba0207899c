"""An engine that a test steps: vLLM's real scheduler, the real connector, and a stand-in model.

A token's value depends on its layer and on every token up to it. Like attention, each step reads
the tokens before those that it computes, and so fails the test if one is wrong.
"""

import copy
import itertools
import json
import zlib
from collections import Counter

import numpy as np
import torch
from vllm import ModelRegistry, SamplingParams
from vllm import config as configs
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.parallel_sampling import ParentRequest
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from altkv.vllm_plugin.compat.engine import read_worker_config
from altkv.vllm_plugin.connector import AltKVConnector
from altkv.vllm_plugin.staging import StagingReservation
from altkv.vllm_plugin.worker import Worker
from cache_plans import FULL, PAGE, adopted, engine, group

BLOCK = PAGE.block_size
LONGEST = 512
SAMPLED = 7


class SteppedForCausalLM(torch.nn.Module):
    """What vLLM asks of a model's class. It takes ten seconds to look at one of its own."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


def model_config(folder):
    ModelRegistry.register_model(SteppedForCausalLM.__name__, SteppedForCausalLM)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"architectures": [SteppedForCausalLM.__name__], "model_type": "llama", **sizes}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": LONGEST}))
    return configs.ModelConfig(
        str(folder), skip_tokenizer_init=True, dtype="float16", enforce_eager=True
    )


def values_of(tokens, layer):
    sums = itertools.accumulate(
        tokens, lambda crc, token: zlib.crc32(b"%d" % token, crc), initial=0
    )
    return torch.tensor([(crc + ord(layer)) % 2000 + 1 for crc in sums][1:], dtype=torch.float16)


class SteppedEngine:
    """`layers` maps the names of each cache group's layers, a letter each, to its policy.

    Attributes:
        computed: How many tokens it has computed, by the client's id.
        responses: The `kv_transfer_params` of the requests that have ended, likewise.
    """

    def __init__(
        self,
        model,
        role,
        settings,
        *,
        layers=None,
        drafts="",
        blocks=256,
        budget=LONGEST,
        micro_batches=1,
        replica=0,
        policy="fail",
        parallel=None,
        **scheduling,
    ):
        transfer = configs.KVTransferConfig(
            "AltKVConnector",
            kv_role=role,
            kv_connector_module_path=AltKVConnector.__module__,
            kv_connector_extra_config=settings,
            kv_load_failure_policy=policy,
        )
        config = configs.VllmConfig(
            model_config=model,
            device_config=configs.DeviceConfig("cpu"),
            cache_config=configs.CacheConfig(block_size=BLOCK),
            scheduler_config=configs.SchedulerConfig(
                max_model_len=LONGEST,
                is_encoder_decoder=False,
                max_num_batched_tokens=budget,
                max_num_seqs=4,
                **scheduling,
            ),
            kv_transfer_config=transfer,
        )
        config.cache_config.num_gpu_blocks = blocks + 1
        config.parallel_config.data_parallel_index = replica
        config.parallel_config.ubatch_size = micro_batches
        for name, value in (parallel or {}).items():
            setattr(config.parallel_config, name, value)
        layers = layers or {"abcd": FULL}
        groups = [group(policy, PAGE, *names) for names, policy in layers.items()]
        model_side, self.plan = engine(*groups, drafts=drafts, num_blocks=blocks + 1)
        self.tensors, cache = adopted(model_side, self.plan)
        self.scheduler = AsyncScheduler(config, self.plan, StructuredOutputManager(config), BLOCK)
        self.connector = AltKVConnector(config, KVConnectorRole.WORKER, self.plan)
        worker_config = read_worker_config(config, rank=0)
        staging = StagingReservation().take(torch.device("cpu"), [1 << 12], 0)
        self.worker = self.connector._worker = Worker(
            worker_config, cache, model="m", staging=staging
        )
        if address := self.connector.get_handshake_metadata():
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): address})
        init_none_hash(sha256)
        self.drafts, self.micro_batches = drafts, micro_batches
        self.group_of = {name: index for index, names in enumerate(layers) for name in names}
        self.computed = Counter()
        self.responses = {}
        self._clients = {}

    def close(self):
        self.scheduler.connector.shutdown()
        self.connector.shutdown()

    def add(self, client_id, prompt, params, *, rejected=False, salt=None, **sampling):
        """Add a client's request, named and split into samples as vLLM's API server does it."""
        message = EngineCoreRequest(
            request_id=client_id,
            prompt_token_ids=np.array(prompt, dtype=np.int32),
            mm_features=None,
            sampling_params=SamplingParams(
                extra_args={"kv_transfer_params": params}, **{"max_tokens": 1} | sampling
            ),
            pooling_params=None,
            arrival_time=0.0,
            lora_request=None,
            cache_salt=salt,
            data_parallel_rank=None,
            abort_immediately=rejected,
        )
        InputProcessor.assign_request_id(message)
        parent, samples = ParentRequest(message), []
        for index in range(parent.n):
            if parent.n > 1:
                message.request_id, message.sampling_params = parent.get_child_info(index)
            hasher = get_request_block_hasher(BLOCK, sha256)
            samples.append(Request.from_engine_core_request(message, hasher))
            self._clients[samples[-1].request_id] = client_id
            self.scheduler.add_request(samples[-1])
        if rejected:
            self.abort(samples[0])
        return samples[0]

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    @property
    def used_blocks(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()

    def step(self, **options):
        """Take a step if vLLM would."""
        if self.scheduler.has_requests():
            self.take_output(*self.run(**options))

    def take_output(self, step, output):
        for outputs in self.scheduler.update_from_output(step, output).values():
            for ended in filter(lambda one: one.finished, outputs.outputs):
                self.responses[self._clients[ended.request_id]] = ended.kv_transfer_params

    def run(self, at=lambda point: None, hooks=True):
        """Schedule and run a step, and return what `take_output` takes.

        Args:
            at: Called with "zeroed", "bound", each layer's name, "forward" and "drafted".
            hooks: Whether layers are reported, as they are not in a full CUDA graph.
        """
        connector = self.connector
        output = self.scheduler.schedule()
        batch = []
        for request_id, count in output.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            tables = copy.deepcopy(self.scheduler.kv_cache_manager.get_block_ids(request_id))
            stop = request.num_computed_tokens
            tokens = [*request.all_token_ids, *[SAMPLED] * (stop - request.num_tokens)]
            batch.append((tokens, tables, range(stop - count, stop)))
            self.computed[self._clients[request_id]] += count

        for name, (_, tables, span) in itertools.product(self.tensors, batch):
            self._rows(name, tables, span, write=torch.zeros(len(span), dtype=torch.float16))
        at("zeroed")
        connector.bind_connector_metadata(output.kv_connector_metadata)
        at("bound")
        for part in range(self.micro_batches):
            for name in self.tensors:
                if name not in self.drafts and batch:
                    self._layer(name, batch, part, self.micro_batches)
                    if hooks:
                        connector.save_kv_layer(name, self.tensors[name], None)
                    at(name)
        connector.finish_forward()
        at("forward")
        for name in self.drafts:
            self._layer(name, batch, 0, 1)
        connector.wait_for_save()
        at("drafted")
        return output, self._results(output, batch)

    def _layer(self, name, batch, part, parts):
        for tokens, tables, span in batch:
            own = span[len(span) * part // parts : len(span) * (part + 1) // parts]
            self._rows(name, tables, own, write=values_of(tokens, name)[own.start : own.stop])
        if part == parts - 1:
            policy = self.plan.kv_cache_groups[self.group_of[name]]
            windowed = policy.manager_cls is not FULL.manager_cls
            for tokens, tables, span in batch:
                first = max(0, span.start - policy.sliding_window_reach) if windowed else 0
                rows = self._rows(name, tables, range(first, span.stop))
                expected = values_of(tokens, name)[first : span.stop]
                assert (rows == expected[:, None, None]).all(), f"layer {name} reads a wrong token"

    def _rows(self, name, tables, span, write=None):
        positions = torch.arange(span.start, span.stop)
        blocks = torch.tensor(tables[self.group_of[name]])[positions // BLOCK]
        if write is not None:
            self.tensors[name][blocks, :, positions % BLOCK] = write[:, None, None]
        return self.tensors[name][blocks, :, positions % BLOCK]

    def _results(self, output, batch):
        ended = self.connector.get_transfer_results(set())
        transfers = KVConnectorOutput(
            finished_sending=ended.finished_sending,
            finished_recving=ended.finished_recving,
            failed_recving=ended.failed_recving,
            kv_connector_worker_meta=self.connector.build_connector_worker_meta(),
        )
        sampled = [[SAMPLED] if span.stop == len(tokens) else [] for tokens, _, span in batch]
        request_ids = list(output.num_scheduled_tokens)
        return ModelRunnerOutput(request_ids, sampled, kv_connector_output=transfers)
