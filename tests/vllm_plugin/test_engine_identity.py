"""What two engines compare, from vLLM's real configs and requests."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from huggingface_hub import ResolvedRevision
from transformers import AutoConfig
from vllm import SamplingParams
from vllm.config import AttentionConfig, LoadConfig, LoRAConfig, ModelConfig, MultiModalConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)
from vllm.v1.request import Request

import altkv
from altkv.core.identity import first_difference
from altkv.transfer.engine.identity import config_facts
from altkv.vllm_plugin.compat.identity import model_identity
from altkv.vllm_plugin.compat.requests import EngineRequest

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "num_attention_heads": 8,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,
    "rope_theta": 10000.0,
}
THETA = {"rope_type": "default", "rope_theta": 50000.0}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 2048,
}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
LONG_ROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 64,
    "short_factor": [1.0] * 16,
    "long_factor": [4.0] * 16,
}


@pytest.fixture
def model(tmp_path):
    """Makes vLLM's config of a Llama whose config.json has these `fields`."""

    def make(fields=None, folder="model", **options):
        path = tmp_path / folder
        path.mkdir(exist_ok=True)
        (path / "config.json").write_text(json.dumps(LLAMA | (fields or {})))
        return ModelConfig(str(path), skip_tokenizer_init=True, **copy.deepcopy(options))

    return make


def identify(model_config, name=None, drafter=None, holds_drafts=True, load_format="auto"):
    layers = {"layer": SimpleNamespace(is_draft_layer=bool(drafter) and holds_drafts)}
    speculation = SimpleNamespace(
        draft_model_config=drafter, method="draft_model", parallel_drafting=False
    )
    config = SimpleNamespace(
        model_config=model_config,
        load_config=LoadConfig(load_format=load_format),
        attention_config=AttentionConfig(),
        compilation_config=SimpleNamespace(static_forward_context=layers),
        speculative_config=speculation if drafter else None,
    )
    return model_identity(config, name)


def differing_field(first, second):
    """The field that a refusal would name, which must not depend on who asks. None if they fit."""
    differences = [first_difference(first, second), first_difference(second, first)]
    if differences == [None, None]:
        return None
    assert differences[0].field == differences[1].field is not None
    return differences[0].field


def overridden(**fields):
    return {"hf_overrides": fields}


@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")
@pytest.mark.parametrize("name", [None, "weights"])
@pytest.mark.parametrize(
    ("first", "second", "field"),
    [
        ({}, overridden(rope_parameters=THETA), "rope_parameters.rope_theta"),
        ({}, overridden(rope_parameters=YARN), "rope_parameters.rope_type"),
        ({}, overridden(rope_scaling=YARN), "rope_parameters.rope_type"),
        (
            overridden(rope_parameters=YARN),
            overridden(rope_parameters=YARN | {"beta_fast": 16}),
            "rope_parameters",
        ),
        (
            overridden(rope_parameters=LONG_ROPE) | {"max_model_len": 64},
            overridden(rope_parameters=LONG_ROPE) | {"max_model_len": 65},
            "rope_parameters.factors_in_use",
        ),
        (
            overridden(rope_parameters=DYNAMIC),
            overridden(rope_parameters=DYNAMIC, max_position_embeddings=4096),
            "max_position_embeddings",
        ),
        ({}, overridden(rms_norm_eps=0.1), "rms_norm_eps"),
        ({}, overridden(is_causal=False), "config"),
        # These change no value.
        ({}, {"max_model_len": 100, "dtype": "bfloat16", "seed": 3}, None),
        ({}, overridden(max_position_embeddings=4096, eos_token_id=5), None),
        ({}, overridden(rope_parameters=THETA | {"rope_theta": 10000}, rope_theta=10000), None),
        (
            overridden(rope_parameters=YARN),
            overridden(rope_scaling=YARN | {"type": "yarn", "factor": 4}),
            None,
        ),
        (
            overridden(rope_parameters=LONG_ROPE) | {"max_model_len": 65},
            overridden(rope_parameters=LONG_ROPE) | {"max_model_len": 2000},
            None,
        ),
    ],
)
def test_configs_are_compared_by_what_decides_values(model, name, first, second, field):
    identities = [identify(model(**options), name) for options in (first, second)]
    assert identities[0].name == identities[1].name
    assert differing_field(*identities) == field


def test_long_rope_goes_by_the_length_that_the_model_was_built_for(model):
    rope = {"rope_parameters": LONG_ROPE | {"factor": 32.0}}
    fitted = model(rope, max_model_len=-1)
    expected = identify(model(rope, max_model_len=fitted.max_model_len))
    fitted.max_model_len = 32 if fitted.max_model_len > 64 else 2048
    assert differing_field(identify(fitted), expected) is None


def test_disabled_window_changes_nothing_while_requests_fit_in_it(model, monkeypatch):
    window = {"model_type": "mistral", "sliding_window": 128}
    disabled = identify(model(window, disable_sliding_window=True))
    assert differing_field(identify(model(window)), disabled) is None
    narrower = identify(model(window, **overridden(sliding_window=64)))
    assert differing_field(narrower, disabled) == "sliding_window"
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    longer = identify(model(window, disable_sliding_window=True, max_model_len=256))
    assert differing_field(identify(model(window)), longer) == "sliding_window"


def test_nested_config_and_each_layer_types_rope_are_compared():
    def facts(change):
        config = AutoConfig.for_model("gemma3")
        ModelConfig._apply_dict_overrides(config, change)
        return config_facts(config, 1024).items()

    local = {"rope_parameters": {"sliding_attention": {"rope_theta": 5.0}}}
    changed = facts({"text_config": local, "vision_config": {"patch_size": 7}}) - facts({})
    assert changed == {
        ("text_config.rope_parameters.sliding_attention.rope_theta", "5"),
        ("vision_config.patch_size", "7"),
    }


def test_config_with_more_fields_than_an_identity_holds_is_compared_whole(model):
    def many(last):
        return model({f"x{n:03}": n for n in range(400)} | {"z": [last] * 500})

    identities = [identify(many(last), drafter=many(0)) for last in (0, 0, 1)]
    assert differing_field(*identities[:2]) is None
    assert differing_field(*identities[1:]) == "the rest of the config"


def test_hub_model_is_known_by_its_commit_and_named_as_released(model):
    def hub(commit, typed=None, name=None):
        config = model()
        config.model, config.revision = "org/llama", ResolvedRevision(commit, typed)
        return identify(config, name)

    assert [hub("a").name, hub("a", "v2").name] == ["org/llama@main", "org/llama@v2"]
    assert differing_field(hub("a"), hub("b")) == "commit"
    assert differing_field(hub("a"), hub("a", "v2")) is None
    assert differing_field(hub("a", name="x"), hub("b", name="x")) is None
    assert differing_field(hub("a", name="x@1"), hub("a", name="x@2")) == "model setting"
    assert differing_field(hub("a", name="x"), hub("a")) == "model"
    assert differing_field(hub("a", name="org/llama@main"), hub("a")) is None


def test_model_setting_stands_for_the_path_and_the_quantisation(model, tmp_path):
    plain = model()
    assert identify(plain).name == str(tmp_path / "model")
    assert identify(plain, "weights").name == "weights"
    online = model()
    online.quantization = "fp8"
    assert differing_field(identify(plain), identify(online)) == "quantisation"
    dummy = identify(plain, "weights", load_format="dummy")
    assert differing_field(identify(plain, "weights"), dummy) == "dummy weights"

    packed = model({"dtype": "float16", "transformers_version": "4.0"}, "packed")
    packed.quantization = "awq"
    packed.hf_config.quantization_config = {"quant_method": "awq", "bits": 4}
    assert differing_field(identify(plain), identify(packed)) == "model"
    assert differing_field(identify(plain, "weights"), identify(packed, "weights")) is None


def test_drafters_are_compared_where_both_ranks_hold_their_layers(model):
    target, drafter, other = model(), model(folder="drafter"), model(folder="other")
    first = identify(target, drafter=drafter)
    assert differing_field(first, identify(target, drafter=model(folder="drafter"))) is None
    assert differing_field(first, identify(target, drafter=other)) == "drafter's path"
    assert differing_field(first, identify(target)) is None
    assert differing_field(first, identify(target, drafter=other, holds_drafts=False)) is None

    turned = model(folder="other", **overridden(rope_parameters=THETA))
    first, second, third = (identify(target, "x", one) for one in (drafter, other, turned))
    assert differing_field(first, second) is None
    assert differing_field(first, third) == "drafter's rope_parameters.rope_theta"


def prompt(tokens=(1, 2, 300), caches=True, processor=None, lora=None, **fields):
    multimodal = MultiModalConfig(
        mm_processor_cache_gb=4 if caches else 0, mm_processor_kwargs=processor
    )
    config = SimpleNamespace(
        model_config=SimpleNamespace(multimodal_config=multimodal, hf_image_processor_config={}),
        cache_config=SimpleNamespace(enable_prefix_caching=caches),
        lora_config=LoRAConfig(**lora or {}),
    )
    request = Request("r", list(tokens), SamplingParams(max_tokens=1), None, **fields)
    return EngineRequest(request, config, None).identify()


def image(name, pixel=None, offset=1):
    data = None
    if pixel is not None:
        pixels = MultiModalFieldElem(torch.full((3, 2, 2), pixel), MultiModalBatchedField())
        data = MultiModalKwargsItem({"pixel_values": pixels})
    return {
        "mm_features": [MultiModalFeatureSpec(data, "image", name, PlaceholderRange(offset, 2))]
    }


def adapter(name):
    return {"lora_request": LoRARequest(name, 1, "/adapter")}


def test_prompt_is_named_as_released():
    everything = adapter("ad") | image("uuid:cat") | {"cache_salt": "salt"}
    assert prompt().name == "c032f0021ddf1eb3401215d5b8ac635c2917bd1279e3263e9b487d80a9145b70"
    assert (
        prompt(**everything, prompt_embeds=torch.ones(3, 4)).name
        == "a85befe6216aed2c56785746d05ffdedd1b9f2441e627ab0154f3161ef3cddf6"
    )


EMBEDDED = {"prompt_embeds": torch.ones(3, 4)}


@pytest.mark.parametrize(
    ("first", "second", "field"),
    [
        ({}, {"tokens": (2, 1, 300)}, "tokens"),
        ({}, {"cache_salt": "none"}, "cache salt"),
        ({"cache_salt": "a"}, {"cache_salt": "b"}, "cache salt"),
        ({}, adapter("none"), "adapter"),
        (adapter("a"), adapter("b"), "adapter"),
        (
            adapter("a"),
            adapter("a") | {"lora": {"target_modules": ["o_proj"]}},
            "lora_target_modules",
        ),
        ({}, EMBEDDED, "embeddings"),
        (EMBEDDED, {"prompt_embeds": torch.zeros(3, 4)}, "embeddings"),
        (
            EMBEDDED | {"prompt_is_token_ids": [True, False, False]},
            EMBEDDED | {"prompt_is_token_ids": [True, True, False]},
            "positions given as tokens",
        ),
        ({}, image("content:a"), "media"),
        (image("content:a"), image("content:b"), "media"),
        (image("content:a"), image("content:a", offset=0), "media"),
        (image("a"), image("a") | {"processor": {"do_normalize": False}}, "mm_processor_kwargs"),
        # An engine's settings for media and adapters do not touch other prompts.
        ({}, {"processor": {"do_normalize": False}, "lora": {"target_modules": ["o_proj"]}}, None),
        (image("content:a"), image("content:a") | {"processor": {"device": "cpu"}}, None),
    ],
)
def test_prompts_are_compared_by_all_that_their_caches_depend_on(first, second, field):
    assert differing_field(prompt(**first), prompt(**first)) is None
    assert differing_field(prompt(**first), prompt(**second)) == field


def test_a_decoder_of_ones_own_names_a_prompt_by_its_ids_in_any_container():
    ids = np.array([5, 300, 70000])
    for same in (ids, list(ids), torch.tensor(ids)):
        assert altkv.prompt_identity(same) == altkv.prompt_identity([5, 300, 70000])
    for wrong in ("Paris is", ids[None], ids / 1):
        with pytest.raises(altkv.AltKVError, match="one prompt's token ids"):
            altkv.prompt_identity(wrong)


def test_salt_is_not_shown():
    assert "hunter2" not in str(prompt(cache_salt="hunter2"))


@pytest.mark.parametrize(
    "name",
    ["uuid:renderer0-mm-{}-image-0", "content:{}"],
    ids=["a count", "a hash of a count and the request's options"],
)
def test_images_that_vllm_only_counts_are_known_by_their_contents(name):
    def counted(count, pixel):
        return prompt(caches=False, **image(name.format(count), pixel))

    assert differing_field(counted(1, 0.5), counted(2, 0.5)) is None
    assert differing_field(counted(1, 0.5), counted(1, 0.25)) == "media"
    assert differing_field(counted(1, None), counted(1, None)) == "media"
    assert differing_field(counted(1, 0.5), prompt(**image(name.format(1), 0.25))) == "media"
    by_client = image("uuid:cat")
    assert differing_field(prompt(caches=False, **by_client), prompt(**by_client)) is None
