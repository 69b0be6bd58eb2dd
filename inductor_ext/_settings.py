"""The backend's own settings, and the environment variables behind them."""

import os
from dataclasses import dataclass
from pathlib import Path

from .kernels import workspace as budgets

_TRUTH = {"1": True, "true": True, "0": False, "false": False, "": False}


@dataclass(frozen=True)
class Settings:
    force: bool
    dump: Path | None
    drop_logits: bool = False
    workspace: int | None = None
    recompute_mlp: bool = False


def _flag(given: bool | None, variable: str) -> bool:
    if given is not None:
        return given
    text = os.environ.get(variable, "")
    if text.lower() not in _TRUTH:
        raise ValueError(f"{variable} must be 1, 0, true or false, not {text!r}")
    return _TRUTH[text.lower()]


def resolve(
    force: bool | None,
    dump: str | os.PathLike[str] | None,
    drop_logits: bool | None,
    workspace: int | None,
    recompute_mlp: bool | None,
) -> Settings:
    """Fill what was left as None from the environment."""
    if dump is None:
        dump = os.environ.get("INDUCTOR_EXT_DUMP")
    if workspace is None and (text := os.environ.get("INDUCTOR_EXT_WORKSPACE")):
        if not text.isdecimal():
            raise ValueError(f"INDUCTOR_EXT_WORKSPACE must be a whole number of bytes, not {text!r}")
        workspace = budgets.checked(int(text))
    force, drop_logits = _flag(force, "INDUCTOR_EXT_FORCE"), _flag(drop_logits, "INDUCTOR_EXT_DROP_LOGITS")
    recompute_mlp = _flag(recompute_mlp, "INDUCTOR_EXT_RECOMPUTE_MLP")
    return Settings(force, Path(dump) if dump else None, drop_logits, workspace, recompute_mlp)
