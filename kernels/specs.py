"""An op's constants are a named tuple, its spec. An argument cannot be a record, so a spec travels as text.

The text ends in a hash of the ops' and kernels' source. PyTorch's cache keys name a custom op and cover its arguments,
but neither its backward nor its lowering.
"""

import functools
import hashlib
import typing
from pathlib import Path
from typing import Any, TypeVar

Spec = TypeVar("Spec", bound=tuple[Any, ...])


def _source_hash() -> str:
    digest, kernels = hashlib.sha256(), Path(__file__).parent
    for folder in (kernels.parent / "ops", kernels):
        # A frozen application ships bytecode alone.
        for path in sorted(path for path in folder.rglob("*.py*") if path.parent.name != "__pycache__"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


VERSION = _source_hash()


def unstamped(text: str) -> str:
    return text.partition(" #")[0]


def stamped(text: str) -> str:
    return f"{unstamped(text)} #{VERSION}"


def _fields(spec: Any, prefix: str) -> list[str]:
    fields = []
    for name, value in zip(spec._fields, spec, strict=True):
        if isinstance(value, tuple):
            fields += _fields(value, f"{prefix}{name}.")
        elif value:
            fields.append(prefix + name if value is True else f"{prefix}{name}={value}")
    return fields


def encode(spec: tuple[Any, ...]) -> str:
    """As in "steps=6; first.eps=0.1; log". What is zero, false or empty is left out. Dynamo can trace this."""
    return stamped("; ".join(_fields(spec, "")))


def _take(kind: Any, prefix: str, fields: dict[str, str]) -> Any:
    if issubclass(kind, tuple):
        return kind(*(_take(part, f"{prefix}{name}.", fields) for name, part in typing.get_type_hints(kind).items()))
    return kind(fields.pop(name) or True) if (name := prefix.removesuffix(".")) in fields else kind()


@functools.lru_cache(1024)
def _decode(kind: Any, text: str) -> Any:
    fields = dict(field.strip().partition("=")[::2] for field in unstamped(text).split(";") if field.strip())
    spec = _take(kind, "", fields)
    if fields:
        raise ValueError(f"a spec has no field {min(fields)!r}")
    return spec


def decode(kind: type[Spec], text: str) -> Spec:
    return typing.cast(Spec, _decode(kind, text))
