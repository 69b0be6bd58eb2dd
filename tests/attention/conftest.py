import pytest

from inductor_ext._compiler.judges import Judges
from inductor_ext.patterns.core import cards


@pytest.fixture
def unfused_flex(monkeypatch):
    """Without Inductor, `flex_attention` runs in plain PyTorch, on the CPU too."""
    monkeypatch.setattr(Judges, "card_of", lambda self, node: cards.named("h100"))
