"""A hash of the ops' and kernels' source, which every call of an op carries in its string argument.

PyTorch's cache keys name a custom op and cover its arguments, but neither its backward nor its lowering.
"""

import hashlib
from pathlib import Path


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
