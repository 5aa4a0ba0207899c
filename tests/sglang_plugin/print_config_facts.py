"""`python -m print_config_facts FOLDER` prints what this engine makes of each config there."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from altkv.transfer.engine.identity import config_facts


def read(path):
    if "vllm" in sys.modules:
        from vllm.transformers_utils.config import get_config

        return get_config(path, trust_remote_code=False)

    from altkv.sglang_plugin.compat.config import read_config

    unset = dict.fromkeys(["trust_remote_code", "revision", "decrypted_config_file"])
    defaults = {"json_model_override_args": "{}", "model_config_parser": "auto"}
    return read_config(SimpleNamespace(model_path=path, **unset, **defaults))


folders = Path(sys.argv[1]).iterdir()
print(json.dumps({folder.name: config_facts(read(str(folder)), 256) for folder in folders}))
