"""vLLM's tables of connectors and attention backends. They take names, and import nothing."""

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend


def add_connector(name: str, module: str) -> None:
    """Register the class `name` of `module`, unless the name is taken."""
    if name not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(name, module, name)


def add_custom_backend(path: str) -> None:
    """Have `--attention-backend CUSTOM` name the class at `path`, unless it is taken."""
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, path)
