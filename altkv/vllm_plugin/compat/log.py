"""Logging through vLLM's handler, and at its level."""

import logging
from typing import Any

from vllm.logger import init_logger


def get_logger(name: str) -> Any:
    """Return a logger for the module `name`. It also has vLLM's `info_once` and `warning_once`."""
    return init_logger(f"vllm.{name}")


def forward_library_logs() -> None:
    """Show what the rest of altkv logs among vLLM's lines."""
    logging.getLogger("altkv").parent = logging.getLogger("vllm")
