"""A GPU's rates, and the file in which `inductor-ext calibrate` stores them."""

import json
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

FORMAT = 1


class Profile(NamedTuple):
    """Under sustained load, for each second, with all SMs."""

    bandwidth: float  # bytes, read or written
    half: float  # FLOPs of cuBLAS, in bf16 or fp16
    tf32: float
    fp32: float
    fused_half: float  # and of this package's GEMMs
    fused_tf32: float
    fused_fp32: float


class Identity(NamedTuple):
    """A MIG slice has the name of its card, and fewer SMs."""

    name: str
    sm_count: int


def path_of(identity: Identity) -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) / "inductor_ext"
    return folder / f"{re.sub(r'[^a-z0-9]+', '-', identity.name.lower())}-{identity.sm_count}.json"


def store(identity: Identity, profile: Profile) -> Path:
    """A process that compiles meanwhile sees the old file or the new one."""
    (path := path_of(identity)).parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"format": FORMAT, "gpu": identity._asdict(), "rates": profile._asdict()}, indent=1)
    (draft := path.with_suffix(f".{os.getpid()}")).write_text(text + "\n", encoding="utf-8")
    return draft.replace(path)


def _parsed(text: bytes, identity: Identity) -> Profile:
    content = json.loads(text)
    if content["format"] != FORMAT:
        raise ValueError(f"its format is {content['format']!r}, and this release reads {FORMAT}")
    if (measured := Identity(**content["gpu"])) != identity:
        raise ValueError(f"it was measured on {measured.name} with {measured.sm_count} SMs")
    profile = Profile(**content["rates"])
    for name, rate in profile._asdict().items():
        if type(rate) not in (int, float) or not 1 <= rate < math.inf:
            raise ValueError(f"its {name} is {rate!r}, which is not a rate")
    return profile


def stored(identity: Identity) -> Profile | None:
    if not os.path.exists(path := path_of(identity)):
        return None
    try:
        return _parsed(path.read_bytes(), identity)
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{path} is not a profile of {identity.name} with {identity.sm_count} SMs: {cause}. "
            "Delete it, or run `inductor-ext calibrate` again"
        ) from None
