"""The backend's own settings, and the environment variables behind them."""

import os
from dataclasses import dataclass
from pathlib import Path

_TRUTH = {"1": True, "true": True, "0": False, "false": False, "": False}


@dataclass(frozen=True)
class Settings:
    force: bool
    dump: Path | None


def resolve(force: bool | None, dump: str | os.PathLike[str] | None) -> Settings:
    """Fill what was left as None from the environment."""
    if force is None:
        text = os.environ.get("INDUCTOR_EXT_FORCE", "")
        if text.lower() not in _TRUTH:
            raise ValueError(f"INDUCTOR_EXT_FORCE must be 1, 0, true or false, not {text!r}")
        force = _TRUTH[text.lower()]
    if dump is None:
        dump = os.environ.get("INDUCTOR_EXT_DUMP")
    return Settings(force, Path(dump) if dump else None)
