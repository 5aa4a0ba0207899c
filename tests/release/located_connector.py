"""The connector of whichever altkv is first on the path. Each one logs where its code is from."""

import sys

from altkv.vllm_plugin import connector


class AltKVConnector(connector.AltKVConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "altkv":
                print(f"the {role.name} has loaded {module.__file__}")
