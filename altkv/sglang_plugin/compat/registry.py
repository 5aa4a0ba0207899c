"""Makes `altkv` a name that SGLang accepts for its transfer backend, and changes nothing else."""

from typing import Any

from sglang.srt.disaggregation.utils import TransferBackend
from sglang.srt.server_args import add_disagg_transfer_backend_choices

from altkv.sglang_plugin import BACKEND


def add_backend() -> None:
    """Add the command line's choice, and have SGLang's closed enum ask here about unknown names."""
    add_disagg_transfer_backend_choices([BACKEND])
    inherited = TransferBackend._missing_

    def missing(cls: Any, name: object) -> Any:
        """SGLang looks its backend up as each process sets up disaggregation."""
        if name != BACKEND:
            return inherited(name)
        from altkv.sglang_plugin.compat.hooks import install

        install()
        member = cls._value2member_map_[BACKEND] = object.__new__(cls)
        member._name_, member._value_ = BACKEND.upper(), BACKEND
        return member

    TransferBackend._missing_ = classmethod(missing)
