"""A SIDE on the command line: `tp=2,layout=HND,block=16,dtype=bf16`."""

from dataclasses import dataclass

from altkv.cli.models import Model
from altkv.errors import AltKVError
from altkv.spec import CacheSpec

KEYS = ("tp", "layout", "block", "dtype", "backend")
ALIASES = {"block_size": "block"}


@dataclass(frozen=True)
class Side:
    role: str  # "prefill" or "decode"
    spec: CacheSpec
    backend: str | None

    def __str__(self) -> str:
        spec = self.spec
        text = f"tp={spec.tp},layout={spec.layout},block={spec.block_size},dtype={spec.dtype}"
        return f"{text},backend={self.backend}" if self.backend else text


def parse_side(role: str, text: str, model: Model) -> Side:
    try:
        fields = _fields(text)
        spec = CacheSpec(
            layers=model.layers,
            kv_heads=model.kv_heads,
            head_dim=model.head_dim,
            dtype=fields.get("dtype", model.dtype),
            layout=fields.get("layout", "HND"),
            block_size=_number(fields, "block", 16),
            tp=_number(fields, "tp", 1),
        )
        backend = fields.get("backend")
        if backend is not None:
            from altkv.backends import check_backend

            backend = check_backend(backend.lower())
    except AltKVError as error:
        raise AltKVError(f"--{role}: {error}") from None
    return Side(role, spec, backend)


def _fields(text: str) -> dict[str, str]:
    fields: dict[str, str] = {}
    for item in filter(None, map(str.strip, text.split(","))):
        key, _, value = map(str.strip, item.partition("="))
        key = ALIASES.get(key.lower(), key.lower())
        if key not in KEYS or not value:
            raise AltKVError(
                f"cannot read {item!r}: write key=value pairs such as tp=2,layout=HND,block=16, "
                f"with the keys {', '.join(KEYS)}"
            )
        if key in fields:
            raise AltKVError(f"{key} is given twice, as {fields[key]!r} and {value!r}: keep one")
        fields[key] = value
    return fields


def _number(fields: dict[str, str], key: str, default: int) -> int:
    try:
        return int(fields.get(key, default))
    except ValueError:
        raise AltKVError(f"{key} must be a whole number, not {fields[key]!r}") from None
