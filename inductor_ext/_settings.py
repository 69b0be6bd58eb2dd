"""The backend's own settings, and the environment variables behind them."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

DEFAULT_WORKSPACE, SMALLEST_WORKSPACE = 1 << 30, 128 << 20

GPUS = ("h100", "h200", "a100", "l40s", "rtx4090", "rtx5090", "b200")

_PREFIX = "INDUCTOR_EXT_"
_TRUTH = {"1": True, "true": True, "0": False, "false": False}


@dataclasses.dataclass(frozen=True)
class Settings:
    force: bool = False
    dump: Path | None = None
    drop_logits: bool = False
    workspace: int | None = None
    recompute_mlp: bool = False
    gpu: str | None = None


NAMES = tuple(field.name for field in dataclasses.fields(Settings))
FLAGS = tuple(field.name for field in dataclasses.fields(Settings) if field.type is bool)
VARIABLES = {_PREFIX + name.upper(): name for name in NAMES}


def workspace_bytes(budget: int | None) -> int:
    """A budget that a user gave, or the default."""
    if budget is None:
        return DEFAULT_WORKSPACE
    if isinstance(budget, bool) or not isinstance(budget, int):
        raise TypeError(f"workspace must be a whole number of bytes or None, not {budget!r}")
    if budget < SMALLEST_WORKSPACE:
        least = f"{SMALLEST_WORKSPACE} bytes ({SMALLEST_WORKSPACE >> 20} MiB)"
        raise ValueError(f"workspace must be at least {least}, not {budget}")
    return budget


def gpu_name(name: str | None) -> str | None:
    if name is not None and (not isinstance(name, str) or name.lower() not in GPUS):
        raise ValueError(f"gpu must be one of {', '.join(GPUS)}, not {name!r}")
    return name and name.lower()


def unknown(given: Iterable[str], valid: Iterable[str]) -> str | None:
    """The message for a name that is not valid."""
    strays = sorted(set(given).difference(valid))
    return f"inductor_ext has no setting {strays[0]}. The settings are {', '.join(valid)}." if strays else None


def _read(variable: str, text: str) -> Any:
    if VARIABLES[variable] in FLAGS:
        if text.lower() not in _TRUTH:
            raise ValueError(f"{variable} must be 1, 0, true or false, not {text!r}")
        return _TRUTH[text.lower()]
    if VARIABLES[variable] == "workspace":
        if not text.isdecimal():
            raise ValueError(f"{variable} must be a whole number of bytes, not {text!r}")
        return workspace_bytes(int(text))
    return text


def resolve(**given: Any) -> Settings:
    """Fill what is missing or None from the environment."""
    texts = {variable: text for variable, text in os.environ.items() if variable.startswith(_PREFIX) and text}
    if message := unknown(texts, VARIABLES):
        raise ValueError(message)
    values = {name: value for name, value in given.items() if value is not None}
    values |= {VARIABLES[key]: _read(key, text) for key, text in texts.items() if VARIABLES[key] not in values}
    values["dump"] = Path(values["dump"]) if values.get("dump") else None
    values["gpu"] = gpu_name(values.get("gpu"))
    return Settings(**values)
