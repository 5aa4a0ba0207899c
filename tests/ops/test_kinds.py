"""Every kind of cache, between any parallel shapes and number formats."""

import itertools
import logging
from collections import Counter
from dataclasses import replace

import pytest
import torch

import altkv
import engines
import oracle
from altkv.core.groups import sections_of
from engines import Engine, check_move, draw_specs, move

STATE = altkv.StateSpec(
    layers=1,
    layer_names=["mamba"],
    conv_sections=[(2, 4), (2, 4), (2, 8)],
    conv_rows=3,
    conv_order="ND",
    conv_dtype="float32",
    ssm_heads=4,
    ssm_width=512,
    ssm_dtype="float32",
)


def named(*names, **fields):
    return oracle.spec(layers=len(names), layer_names=names, **fields)


def pair_of(src, dst, count, **options):
    return Engine(src, count, seed=1, **options), Engine(dst, count, seed=2, **options)


def test_plans_bring_every_needed_element_exactly_once_from_a_rank_that_has_it():
    for seed in range(150):
        src, dst, tokens = draw_specs(seed)
        sides = [{n: s for s in sections_of(spec) for n in s.spec.names} for spec in (src, dst)]

        def held(section, rank, name, start, tokens=tokens):
            spec = section.spec
            count = spec.block_size if section.state else tokens.stop
            if name not in spec.holding(rank).layers:
                return set()
            positions = [t for t in engines.owned(spec, rank, count) if t >= start]
            return set(itertools.product([rank], [name], engines.heads_of(spec, rank), positions))

        needed = set()
        for name, source in sides[0].items():
            starts = [engines.first_live(side[name].spec, tokens.stop) for side in sides]
            start = 0 if source.state else max(tokens.start, *starts)
            needed.update(*(held(sides[1][name], rank, name, start) for rank in range(dst.ranks)))
        arrived = Counter()
        for piece in altkv.plan_transfer(src, dst, tokens).pieces:
            elements = list(itertools.product(piece.layers, piece.heads, piece.tokens))
            has = set().union(*(held(sides[0][n], piece.sender, n, 0) for n in piece.layers))
            assert {(piece.sender, *element) for element in elements} <= has, seed
            arrived.update((piece.receiver, *element) for element in elements)
        assert arrived == dict.fromkeys(needed, 1), seed


def test_reshards_between_all_ranks_with_every_feature_at_once(target):
    count = {"torch": 40, "triton": 3, "pallas": 1}[target.backend]
    for seed in range(count if target.device == "cpu" else max(6, 5 * count)):
        *specs, tokens = draw_specs(seed)
        src, dst = pair_of(*specs, tokens.stop, device=target.device)
        expected = dst.expected(src.fill(), tokens.start, cleared=False)
        for source, cache in itertools.product(src.caches, dst.caches):
            altkv.reshard(source, src.blocks, cache, dst.blocks, tokens, backend=target.backend)
        dst.assert_holds(expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1012))
def test_transfers_with_every_feature_at_once(seed, device):
    *specs, tokens = draw_specs(seed)
    check_move(*pair_of(*specs, tokens.stop, device=device), tokens.start)


def test_each_side_expands_only_its_own_block_ids_and_never_a_state_slot():
    def hybrid(tp, ratio):
        attention = named("attention", tp=tp, kernel_block=2, block_size=2 * ratio)
        sections = [(4, 2), (1, 4), (1, 4)]
        return altkv.MixedSpec([attention, replace(STATE, tp=tp, conv_sections=sections)])

    prefill, decode = hybrid(4, 34), hybrid(1, 66)
    kernel_blocks = torch.arange(8 * 34.0).view(-1, 1, 1, 1)
    src = []
    for rank in range(4):
        pages = (kernel_blocks + 1000 * rank).repeat(1, 1, 2, 16)
        attention = altkv.PagedCache.adopt(prefill.groups[0], [pages], axes="BHNC", rank=rank)
        state = altkv.StateCache.allocate(prefill.groups[1], rank, num_blocks=80)
        state.tensors[0][1].copy_(torch.arange(80.0).view(-1, 1, 1) + 1000 * rank)
        src.append(altkv.MixedCache([attention, state]))
    dst = altkv.MixedCache.allocate(decode, num_blocks=4)

    move(src, [[5, 6], [2]], [dst], [[3, 1], [0]], range(136))
    keys, _ = altkv.read(dst.groups[0], 0, oracle.slots_of(decode.groups[0], [3, 1], range(136)))
    ranks = 1000 * torch.arange(4.0)
    assert torch.equal(keys[:, :, 0], torch.arange(170, 238).repeat_interleave(2)[:, None] + ranks)
    assert dst.groups[1].tensors[0][1][:, :, 0].tolist() == [(2 + ranks).tolist()] + [[0] * 4] * 3


@pytest.mark.parametrize("ratios", [(10, 6), (6, 10)])
@pytest.mark.parametrize("cached", [0, 384])
def test_prefix_hit_when_the_ratios_of_kernel_blocks_differ(ratios, cached):
    specs = [oracle.spec(kernel_block=64, block_size=64 * ratio) for ratio in ratios]
    assert check_move(*pair_of(*specs, 640), cached) == [(640 - cached) * 512]


@pytest.mark.parametrize("sizes", [[(96, 16), (40, 8)], [(40, 8), (96, 16)]])
def test_the_rest_of_the_last_logical_block_is_zeroed(sizes):
    src, dst = pair_of(*(oracle.spec(block_size=b, kernel_block=k) for b, k in sizes), 100)
    dst.caches[0].buffer.view(torch.float32).fill_(torch.nan)
    check_move(src, dst)
    rest = dst.slots("0")[100:]
    assert len(rest) == -100 % sizes[1][0]
    assert not torch.stack(altkv.read(dst.caches[0], 1, rest)).any()


@pytest.mark.parametrize(("tps", "blocks"), [((1, 2), (4, 8)), ((2, 1), (8, 4))])
def test_window_layers_send_only_their_live_blocks(tps, blocks):
    specs = [
        altkv.MixedSpec([named("0", "2", window=10, **side), named("1", **side)])
        for side in ({"tp": tp, "block_size": size} for tp, size in zip(tps, blocks, strict=True))
    ]
    src, dst = pair_of(*specs, 54)  # the next token sees 45 and on: from 44 in blocks of 4
    src.blocks = [[-1] * (44 // blocks[0]) + src.tables[0][44 // blocks[0] :], src.tables[1]]
    assert sum(check_move(src, dst)) == (2 * 10 + 54) * 256


def test_inline_scales_travel_with_their_heads_and_padding_is_untouched():
    spec = oracle.spec(layers=1, head_dim=64, dtype="int8_per_token_head")

    def pages(heads, seed):
        memory = torch.randint(256, (7 + 5 * 3000,), generator=torch.Generator().manual_seed(seed))
        memory = memory.to(torch.int8)
        return memory, memory.as_strided((5, heads, 4, 136), (3000, 4 * 136, 136, 1), 7)

    (_, source), targets = pages(4, 0), [pages(2, rank + 1) for rank in range(2)]
    expected = [pages(2, rank + 1) for rank in range(2)]
    for rank, (_, view) in enumerate(expected):
        view[[1, 4]] = source[[3, 0], 2 * rank : 2 * rank + 2]
    dst = [
        altkv.PagedCache.adopt(replace(spec, tp=2), [view], axes="BHNC", rank=rank)
        for rank, (_, view) in enumerate(targets)
    ]
    move([altkv.PagedCache.adopt(spec, [source], axes="BHNC")], [3, 0], dst, [1, 4], range(8))
    assert all(
        torch.equal(actual[0], wanted[0]) for actual, wanted in zip(targets, expected, strict=True)
    )


@pytest.mark.parametrize("tps", [(4, 2), (2, 4)])
def test_latent_goes_whole_to_each_receiver_while_heads_are_sliced(tps):
    specs = [
        altkv.MixedSpec(
            [named("gqa", tp=tp), named("mla", tp=tp, kv_heads=1, head_dim=576, v_head_dim=0)]
        )
        for tp in tps
    ]
    received = check_move(*pair_of(*specs, 9))
    assert received == [9 * (256 // tps[1] + 576 * 4)] * tps[1]
    pieces = altkv.plan_transfer(*specs, range(9)).pieces
    senders = [piece.sender for piece in pieces if piece.layers == ("mla",)]
    assert senders == {4: [0, 2], 2: [0, 0, 1, 1]}[tps[0]]


def test_write_and_read_latents(target):
    spec = oracle.spec(kv_heads=1, head_dim=576, v_head_dim=0, dtype="fp8")
    cache = oracle.blank(spec, device=target.device, k_scale=[1, 0.5])
    latents = torch.arange(2 * 576, device=target.device).view(2, 1, 576) % 7.0
    altkv.write(cache, 1, latents, None, [9, 2], backend=target.backend)
    stored, value = altkv.read(cache, 1, [9, 2], backend=target.backend)
    assert (stored.float().tolist(), value) == ((2 * latents).tolist(), None)
    with pytest.raises(altkv.AltKVError, match="holds only latents"):
        altkv.write(cache, 1, latents, latents, [9, 2])


@pytest.mark.parametrize("order", ["ND", "DN"])
def test_each_conv_section_is_sharded_by_itself(order):
    whole, again = (altkv.StateCache.allocate(STATE, num_blocks=3) for _ in range(2))
    whole.tensors[0][0][2] = torch.arange(32) + 100 * torch.arange(3)[:, None]
    whole.tensors[0][1][2].normal_()
    split = replace(STATE, tp=2, conv_order=order)
    halves = [altkv.StateCache.allocate(split, rank, num_blocks=2) for rank in range(2)]
    move([whole], [2], halves, [1], range(5))
    conv = halves[1].tensors[0][0][1]
    channels = [*range(4, 8), *range(12, 16), *range(24, 32)]
    assert torch.equal(conv if order == "ND" else conv.T, whole.tensors[0][0][2][:, channels])
    move(halves, [1], [again], [2], range(5))
    assert all(map(torch.equal, whole.tensors[0], again.tensors[0]))


@pytest.mark.parametrize("spec", [STATE, oracle.spec(window=4)], ids=["state", "window"])
def test_state_and_windows_move_only_as_of_the_last_token_offered(spec):
    src, dst = pair_of(spec, spec, 10)
    before = dst.contents()
    for wanted, match in [(10, "only 9 were offered"), (8, "as they were after 9")]:
        with pytest.raises(altkv.TransferError, match=match):
            move(src.caches, src.blocks, dst.caches, dst.blocks, range(wanted), offered=9)
    dst.assert_holds(before)


def test_uneven_stages_are_matched_by_name_and_a_draft_layer_is_zeroed():
    names = [f"layers.{n}" for n in range(15)]
    prefill = named(*names, pp=2, stages=[7, 8])
    decode = named("draft", *reversed(names), draft_layers=["draft"])
    assert check_move(*pair_of(prefill, decode, 6)) == [15 * 6 * 256]
    with pytest.raises(altkv.AltKVError, match="layer 'draft' is on one side only"):
        altkv.plan_transfer(prefill, replace(decode, draft_layers=()), range(8))
    with pytest.raises(altkv.AltKVError, match=r"layer 'layers\.14' is on one side only"):
        check_move(*pair_of(prefill, named(*names[:-1], pp=2), 6))


@pytest.mark.parametrize(
    ("second", "match"),
    [(["b", "c"], None), (["b"], "'c' is on the receiver only"), (["a", "b", "c"], "exactly once")],
)
def test_stages_that_know_only_their_own_layers(second, match):
    stages = [named("a", pp=2, stages=[1, 0]), named(*second, pp=2, stages=[0, len(second)])]
    src = [altkv.PagedCache.allocate(spec, n, num_blocks=1) for n, spec in enumerate(stages)]
    dst = oracle.blank(named("a", "b", "c"), num_blocks=1)
    if match:
        with pytest.raises(altkv.AltKVError, match=match):
            move(src, [0], [dst], [0], range(4))
    else:
        move(src, [0], [dst], [0], range(4))
    assert dst.buffer.unique().tolist() == [oracle.SENTINEL if match else 0]


@pytest.mark.parametrize(("count", "held_tokens"), [(35, [9, 9, 9, 8]), (3, [1, 1, 1, 0])])
def test_dcp_deals_the_tokens_and_a_rank_with_none_completes(count, held_tokens):
    received = check_move(*pair_of(oracle.spec(), oracle.spec(tp=4, dcp=4), count))
    assert received == [512 * tokens for tokens in held_tokens]


@pytest.mark.parametrize(
    ("dtypes", "scales", "stored", "wire_bytes"),
    [
        (("bf16", "e4m3"), (1, 1), [3, -0.5, 448, 20], 1),
        (("e4m3", "e5m2"), (1, 1), [3, -0.5, 448, 20], 1),
        (("e4m3", "e4m3"), (0.5, 2), [0.75, -0.125, 112, 5], 1),
        (("e4m3", "fp32"), (0.5, 1), [1.5, -0.25, 224, 10], 1),
        (("fp32", "fp16"), (1, 1), [3, -0.5, 448, 20], 2),
    ],
)
def test_values_are_converted_and_the_narrower_type_is_sent(
    dtypes, scales, stored, wire_bytes, device, caplog
):
    specs = [oracle.spec(layers=1, kv_heads=1, head_dim=4, dtype=dtype) for dtype in dtypes]
    src, dst = (
        oracle.blank(s, device=device, k_scale=k) for s, k in zip(specs, scales, strict=True)
    )
    row = torch.tensor([[[3, -0.5, 448, 20]]], device=device).to(src.dtype)
    altkv.write(src, 0, row, row, [0])
    with caplog.at_level(logging.WARNING, "altkv"):
        assert move([src], [0], [dst], [1], range(1)) == [8 * wire_bytes]
    key, value = (part.float().flatten().tolist() for part in altkv.read(dst, 0, [4]))
    assert (key, value) == (stored, [3, -0.5, 448, 20])
    assert ("rounds the sender's" in caplog.text) == (dtypes[1] != "fp32")


@pytest.mark.parametrize(
    ("src", "dst", "match"),
    [
        (oracle.spec(window=8), oracle.spec(), "window is 8 at the source and None"),
        (oracle.spec(window=8), oracle.spec(window=9), "dropped tokens that the destination"),
        (oracle.spec(dtype="fp8_per_token_head"), oracle.spec(dtype="fp8"), "only to its like"),
        (oracle.spec(v_head_dim=0), oracle.spec(), "v_head_dim is 0 at the source and 8"),
        (STATE, replace(STATE, conv_rows=4), "'mamba:conv0': the number of rows of state is 3"),
        (STATE, replace(STATE, ssm_width=256), "'mamba:ssm': the number of rows of state is 2"),
        (STATE, named("mamba"), "on one side only"),
        (*(oracle.spec(tp=2, dcp=2, interleave=n) for n in (1021, 1031)), "common factors"),
    ],
)
def test_what_cannot_be_moved_exactly_is_refused(src, dst, match):
    with pytest.raises(altkv.AltKVError, match=match):
        altkv.plan_transfer(src, dst, range(1))


def state(**fields):
    return altkv.StateCache.allocate(replace(STATE, **fields), num_blocks=2)


def mixed():
    return altkv.MixedCache([oracle.blank(oracle.spec()), state()])


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda: oracle.spec(pp=2, stages=[2, 1]), "add up to the 2 layers"),
        (lambda: oracle.spec(tp=6, dcp=2), "use one of 2, 4, 8, or a multiple of 8"),
        (lambda: oracle.spec(draft_layers=["x"]), "'x' is not among"),
        (lambda: oracle.spec(draft_layers="0"), "draft_layers must be a list"),
        (lambda: oracle.spec(dtype="fp8_ds_mla"), "head_dim=576 and v_head_dim=0"),
        (lambda: oracle.blank(oracle.spec(pp=2, stages=[0, 2])), "has none of this spec's layers"),
        (lambda: named("\udce9"), "valid Unicode"),
        (lambda: altkv.plan_transfer(STATE, STATE, range(2**64)), "the end of tokens"),
        (lambda: state(conv_order=""), "conv_order must be 'ND'"),
        (lambda: state(conv_sections=[8, 8]), "a conv section must be a list"),
        (lambda: state(ssm_dtype="fp8"), "ssm_dtype must be float32"),
        (lambda: state(tp=3), "conv0 section: tp=3 does not fit"),
        (lambda: altkv.StateCache.adopt(STATE, state(conv_order="DN").tensors), "check conv_sec"),
        (lambda: altkv.StateCache.adopt(STATE, state(ssm_heads=2).tensors), "an SSM state has"),
        (lambda: altkv.MixedSpec([]), "1 to 1024 sections"),
        (lambda: altkv.MixedSpec([oracle.spec()] * 2), "layer '0' is in 2 groups"),
        (lambda: altkv.MixedSpec([STATE, oracle.spec(tp=2)]), r"the same \(tp, pp\)"),
        (lambda: altkv.MixedCache([state(), oracle.spec()]), "has layers of group 1"),
        (lambda: altkv.reshard(mixed(), [0], mixed(), [0], range(1)), "for each of 2 groups"),
        (lambda: altkv.reshard(mixed(), [0, 0], mixed(), [0, 0], range(1)), "a flat list"),
        (lambda: altkv.reshard(state(), [0, 1], state(), [0], range(1)), "in just one"),
        (lambda: altkv.read(mixed(), 0, [0]), "must be a PagedCache"),
    ],
)
def test_bad_input(make, match):
    with pytest.raises(altkv.AltKVError, match=match):
        make()
