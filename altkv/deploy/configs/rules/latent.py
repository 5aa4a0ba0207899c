"""Models that keep one vector a token: MLA's latents, and the indexers of sparse attention."""

from dataclasses import replace

from altkv.deploy.configs.keys import Config
from altkv.deploy.configs.rules.common import (
    FULL,
    SLIDING,
    attention_of,
    check_depth,
    checked_types,
    depth_of,
    listed_types,
    per_layer_flags,
    per_layer_list,
)
from altkv.deploy.configs.shapes import Attention, Layer
from altkv.errors import AltKVError

# They describe the heads that a latent expands to.
EXPANDED_HEADS = (
    *("num_key_value_heads", "head_dim", "hidden_size", "q_lora_rank"),
    *("qk_head_dim", "qk_nope_head_dim", "v_head_dim"),
)
INDEXED_TYPES = ("indexed_attention", "deepseek_sparse_attention", FULL)
INDEXER_CHANNELS = 128  # all that vLLM's kernels take

M3_BLOCK = 128  # MiniMax-M3 selects whole blocks

# DeepSeek V4's types of layer, and the tokens that each compresses into one slot.
V4_RATIOS = {SLIDING: 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
V4_CHANNELS = 512
V4_WINDOW_BLOCK = 64


def latent_of(config: Config) -> Attention:
    """Return MLA's cache: a token's compressed keys and values, and its rotary channels."""
    for key in EXPANDED_HEADS:
        config.get(key)
    width = config.number("kv_lora_rank") + config.number("qk_rope_head_dim")
    return Attention(1, width, v_head_dim=0)


def latent(config: Config) -> list[Attention]:
    """MLA in every layer."""
    return [latent_of(config)] * depth_of(config)


def glm_latent(config: Config) -> list[Attention]:
    """MLA, in a config for which `head_dim` is another name of `qk_rope_head_dim`."""
    config.expect("head_dim", config.number("qk_rope_head_dim"))
    return latent(config)


def longcat(config: Config) -> list[Layer]:
    """Each of `num_layers` layers attends twice, with MLA."""
    first = latent_of(config)
    depth = depth_of(config, "num_layers")
    config.expect("num_hidden_layers", 2 * depth)  # it counts each attention
    return [(first, replace(first, part="second latent"))] * depth


def indexed_latent(config: Config) -> list[Layer]:
    """MLA with an indexer, which some layers may share with the one before them."""
    listed_types(config, INDEXED_TYPES)
    main, indexer = latent_of(config), _fp8_indexer(config)
    return [(main, indexer) if own else main for own in _own_indexers(config)]


def _own_indexers(config: Config) -> list[bool]:
    """Whether each layer has an indexer of its own. Three sets of keys can say it."""
    layers = range(depth_of(config))
    pattern = config.get("index_topk_pattern")
    period = config.optional("index_topk_freq") or 1
    given = config.get("index_skip_topk_offset") is not None
    offset = config.count("index_skip_topk_offset") if given else 2
    if config.get("indexer_types"):
        listed = per_layer_list(config, "indexer_types")
        types = checked_types("indexer_types", listed, ("full", "shared"))
        return [kind == "full" for kind in types]
    if pattern is not None:
        letters = checked_types("index_topk_pattern", str(pattern), ("F", "S"))
        check_depth("index_topk_pattern", letters, len(layers))
        return [letter == "F" for letter in letters]
    return [max(layer - offset + 1, 0) % period == 0 for layer in layers]


def _fp8_indexer(config: Config) -> Attention:
    channels = config.expect("index_head_dim", INDEXER_CHANNELS)
    return Attention(1, channels, v_head_dim=0, part="indexer", dtype="fp8_indexer")


def minimax_m3(config: Config) -> list[Layer]:
    """Keys and values, with an indexer in bfloat16 beside those of the sparse layers."""
    older = config.part("sparse_attention_config")
    channels = older.optional("sparse_index_dim") or config.number("index_head_dim")
    config.get("index_head_dim")
    for keys, name in ((older, "sparse_block_size"), (config, "index_block_size")):
        keys.expect(name, M3_BLOCK)
    depth = depth_of(config)
    sparse = [False] * depth
    if listed := listed_types(config, (FULL, "minimax_m3_sparse")):
        sparse = [kind != FULL for kind in listed]
    elif older.get("sparse_attention_freq"):
        sparse = per_layer_flags(older, "sparse_attention_freq", depth)
    main = attention_of(config)
    indexer = Attention(1, channels, v_head_dim=0, part="indexer", dtype="bfloat16")
    return [(main, indexer) if flag else main for flag in sparse]


def deepseek_v4(config: Config) -> list[Layer]:
    """A window of latents in every layer. Most add a compressed cache, and some an indexer."""
    main = Attention(1, config.expect("head_dim", V4_CHANNELS), v_head_dim=0)
    window = replace(
        main, part="latent", window=config.number("sliding_window"), block=V4_WINDOW_BLOCK
    )
    indexer = replace(_fp8_indexer(config), tokens_per_slot=4)
    # A compressor keeps a value and a score for each channel of the tokens that it has yet to sum
    # up. At a ratio of 4 its groups overlap, so it keeps twice as many of each.
    layers: dict[int, Layer] = {
        0: window,
        4: (
            replace(main, part="compressed latent", tokens_per_slot=4),
            window,
            _compressor("compressor", 4 * V4_CHANNELS, window=8, block=4),
            indexer,
            _compressor("indexer compressor", 4 * INDEXER_CHANNELS, window=8, block=4),
        ),
        128: (
            replace(main, part="compressed latent", tokens_per_slot=128),
            window,
            _compressor("compressor", 2 * V4_CHANNELS, window=128, block=8),
        ),
    }
    return [layers[V4_RATIOS[kind]] for kind in _v4_types(config)]


def _compressor(part: str, channels: int, *, window: int, block: int) -> Attention:
    return Attention(1, channels, 0, window, part=part, dtype="float32", block=block)


def _v4_types(config: Config) -> list[str]:
    """A list may go on past the last layer, for MTP."""
    rates = config.part("compress_rates")
    for kind, ratio in V4_RATIOS.items():
        if ratio:
            rates.expect(kind, ratio)
    type_of = {ratio: kind for kind, ratio in V4_RATIOS.items()}
    ratios = checked_types(
        "compress_ratios", config.items("compress_ratios") or (), [*map(str, type_of)]
    )
    listed = checked_types("layer_types", config.items("layer_types") or (), [*V4_RATIOS])
    types = listed or [type_of[int(ratio)] for ratio in ratios]
    if not types:
        raise AltKVError("it has no compress_ratios or layer_types: give the model's whole config")
    depth = depth_of(config)
    check_depth("layer_types" if listed else "compress_ratios", types[:depth], depth)
    return types[:depth]
