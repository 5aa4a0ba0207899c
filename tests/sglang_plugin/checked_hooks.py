"""Run in SGLang's environment by `test_hooks_are_checked_and_only_set_for_altkv`."""

import sys

import pytest
from sglang.srt.disaggregation import utils
from sglang.srt.plugins import load_plugins

from altkv import AltKVError

get_kv_class = utils.get_kv_class
load_plugins()
assert utils.TransferBackend("nixl") is utils.TransferBackend.NIXL
with pytest.raises(ValueError, match="not a valid"):
    utils.TransferBackend("another")
assert utils.get_kv_class is get_kv_class
assert "altkv.sglang_plugin.compat.registry" in sys.modules
assert "altkv.transfer" not in sys.modules

from altkv.sglang_plugin.compat.hooks import wrap  # noqa: E402

for target, problem in [("gone", "has no attribute"), ("get_kv_class", "it takes")]:
    with pytest.raises(AltKVError, match=f"cannot hook .*{target} .*{problem}"):
        wrap(f"{utils.__name__}.{target}", lambda original, backend: None)
