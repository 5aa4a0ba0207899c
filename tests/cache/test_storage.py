"""An adopted tensor's storage may move, and is followed. One that is replaced is refused."""

import copy
import gc
import weakref

import pytest
import torch

import altkv
import engines
import oracle
from pairs import WAIT

SPEC = oracle.spec()
STATE = altkv.StateSpec(
    layers=1,
    layer_names=["mamba"],
    conv_sections=[(2, 4)],
    conv_rows=3,
    conv_order="ND",
    conv_dtype="float32",
    ssm_heads=2,
    ssm_width=8,
    ssm_dtype="float32",
)


def adopted(device="cpu"):
    """A zeroed cache, and the tensor of each of its layers."""
    layers = [torch.zeros(4, 4, 4, 16, device=device) for _ in range(2)]
    return altkv.PagedCache.adopt(SPEC, layers, axes="BHNC"), layers


def move_storage(tensor):
    """Move the contents elsewhere. On the CPU, `resize_` is refused once NumPy has a view."""
    address = tensor.data_ptr()
    if tensor.is_cuda:
        tensor.untyped_storage().resize_(4 * tensor.nbytes)
    else:
        tensor.share_memory_()
    assert tensor.data_ptr() != address


def set_other_storage(tensor):
    tensor.set_(tensor.clone())


def assign_data(tensor):
    tensor.data = tensor.clone()


def free_storage(tensor):
    tensor.untyped_storage().resize_(0)


@pytest.mark.parametrize("side", [0, 1], ids=["src", "dst"])
def test_reshard_follows_a_storage_that_moves(target, side):
    (src, src_layers), (dst, dst_layers) = adopted(target.device), adopted(target.device)
    altkv.reshard(src, [0], dst, [1], range(4), backend=target.backend)
    move_storage((src_layers, dst_layers)[side][1])
    src_layers[1][0] = 7
    altkv.reshard(src, [0], dst, [1], range(4), backend=target.backend)
    assert dst_layers[1][1].unique().tolist() == [7]


def test_write_follows_a_storage_that_moves(target):
    cache, layers = adopted(target.device)
    rows = torch.ones(1, 4, 8, device=target.device)
    slots = torch.tensor([5], device=target.device)
    altkv.write(cache, 1, rows, rows, slots, backend=target.backend)
    move_storage(layers[1])
    altkv.write(cache, 1, 7 * rows, 7 * rows, slots, backend=target.backend)
    assert layers[1][1, :, 1].unique().tolist() == [7]


def test_running_endpoints_follow_storages_that_move(device):
    (src, src_layers), (dst, dst_layers) = adopted(device), adopted(device)
    with engines.connected([src], [dst]) as ([sender], [receiver]):
        sender.offer("first", [0], 3)
        receiver.receive("first", [sender.address], [1], range(3)).result(WAIT)
        move_storage(src_layers[1])
        move_storage(dst_layers[1])
        src_layers[1][0] = 7
        dst_layers[1][1] = 9
        sender.offer("second", [0], 3)
        receiver.receive("second", [sender.address], [1], range(3)).result(WAIT)
    assert dst_layers[1][1, 0, :, 0].tolist() == [7, 7, 7, 0]


@pytest.mark.parametrize(
    ("replace", "match"),
    [
        (set_other_storage, "given other memory"),
        (assign_data, "given other memory"),
        (free_storage, "had 4096 bytes and now has 0"),
    ],
)
def test_every_use_is_refused_once_a_tensor_has_lost_its_memory(device, replace, match):
    cache, layers = adopted(device)
    other, _ = adopted(device)
    rows = torch.ones(1, 4, 8, device=device)
    slots = torch.tensor([5], device=device)
    uses = [
        lambda: altkv.write(cache, 1, rows, rows, slots, backend="triton"),
        lambda: altkv.read(cache, 1, slots, backend="triton"),
        lambda: altkv.reshard(cache, [0], other, [0], range(4), backend="triton"),
        lambda: altkv.reshard(other, [0], cache, [0], range(4), backend="triton"),
    ]
    for use in uses:
        use()
    replace(layers[1])
    for use in uses:
        with pytest.raises(altkv.AltKVError, match=match):
            use()


def test_a_transfer_is_refused_once_a_tensor_has_lost_its_memory():
    (src, src_layers), (dst, dst_layers) = adopted(), adopted()
    src_layers[0].fill_(7)
    with engines.connected([src], [dst]) as ([sender], [receiver]):
        sender.offer("ticket", [0], 4)
        set_other_storage(dst_layers[1])
        with pytest.raises(altkv.AltKVError, match="given other memory"):
            receiver.receive("ticket", [sender.address], [1], range(4)).result(WAIT)
    assert not dst_layers[0].any()


def test_state_and_mixed_caches_watch_their_tensors():
    spec = altkv.MixedSpec([SPEC, STATE])
    src, dst = (altkv.MixedCache.allocate(spec, num_blocks=2) for _ in range(2))
    conv, ssm = dst.groups[1].tensors[0]
    altkv.reshard(src, [[0], [0]], dst, [[1], [1]], range(4))
    move_storage(ssm)
    src.groups[1].tensors[0][1][0] = 7
    altkv.reshard(src, [[0], [0]], dst, [[1], [1]], range(4))
    assert ssm[1].unique().tolist() == [7]
    set_other_storage(conv)
    with pytest.raises(altkv.AltKVError, match="given other memory"):
        altkv.reshard(src, [[0], [0]], dst, [[1], [1]], range(4))


@pytest.mark.slow
def test_jax_is_refused_the_memory_that_torch_has_moved():
    cache = oracle.blank(SPEC)
    shared = altkv.JaxCache.from_torch(cache)
    move_storage(cache.buffer)
    for use in (lambda: altkv.read(shared, 0, [0]), shared.tree_flatten):
        with pytest.raises(altkv.AltKVError, match="from_torch again"):
            use()


def test_a_copy_of_a_cache_has_memory_of_its_own():
    cache, layers = adopted()
    copied = copy.deepcopy(cache)
    set_other_storage(layers[0])
    rows = torch.ones(1, 4, 8)
    altkv.write(copied, 1, rows, rows, [0])
    assert torch.equal(altkv.read(copied, 1, [0])[0], rows)
    assert not layers[1].any()


def test_a_dropped_cache_is_freed_without_a_garbage_collection():
    spec = altkv.MixedSpec([oracle.spec(dtype="fp8"), STATE])
    src, dst = (altkv.MixedCache.allocate(spec, num_blocks=2) for _ in range(2))
    rows = torch.ones(1, 4, 8)
    gc.disable()
    try:
        altkv.write(dst.groups[0], 0, rows, rows, [0])
        altkv.reshard(src, [[0], [0]], dst, [[1], [1]], range(4))
        storage = weakref.ref(dst.groups[0].buffer.untyped_storage())
        del dst
        assert storage() is None
    finally:
        gc.enable()
