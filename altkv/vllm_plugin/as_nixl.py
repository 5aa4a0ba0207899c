"""`AltKVConnector` under `NixlConnector`'s name, for a framework that accepts no other.

Give vLLM `"kv_connector": "NixlConnector"`, and this module as `kv_connector_module_path`.
"""

from altkv.vllm_plugin.connector import AltKVConnector

NixlConnector = AltKVConnector
