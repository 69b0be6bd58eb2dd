from typing import Any, NamedTuple


class Problem(NamedTuple):
    spec: Any
    stored: Any
    batch: int
    features: int
    trains: bool
    trained: Any
    stays: bool
