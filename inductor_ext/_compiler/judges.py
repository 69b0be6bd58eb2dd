"""Which card each pattern of a graph is judged for."""

import functools

import torch
from torch import fx

from .. import _private
from .._settings import Settings
from ..patterns.core import cards
from ..patterns.core.candidate import Candidate
from ..patterns.core.cards import Card
from ..patterns.core.graph import fake
from ..patterns.core.judge import Judge, product_seconds
from .record import tensors_in
from .trace import example_of

NO_GPU = 'the kernels need a GPU. Backend(gpu="h100").explain gives the verdicts of one without it'


class Judges:
    def __init__(self, graph: fx.GraphModule, settings: Settings, dry_run: bool) -> None:
        self._settings, self._dry_run, self._seconds = settings, dry_run, functools.cache(product_seconds)
        self._named = cards.named(settings.gpu) if settings.gpu else None
        self._anywhere = self._named if dry_run else None
        tensors = tensors_in([example_of(node) for node in graph.graph.nodes])
        # Ranks that share a DTensor must agree, and may not all have been calibrated.
        calibrated = not any(map(_private.is_dtensor, tensors))
        gpus = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._cards = {gpu: self._named or cards.present(gpu, calibrated) for gpu in gpus}
        if dry_run and not self._named and any(tensor.is_meta for tensor in tensors) and torch.cuda.is_available():
            self._cards[torch.device("meta")] = cards.present(torch.device("cuda", torch.cuda.current_device()))

    def card_of(self, node: fx.Node) -> Card | None:
        return self._cards.get(fake(node).device, self._anywhere)

    def unprofitable(self, graphs: tuple[fx.Graph, ...], occurrences: int, candidate: Candidate) -> str | None:
        """`graphs` keep the GPU busy while the host calls so many `occurrences` of the candidate's family."""
        if fake(candidate.output).is_meta and not self._dry_run:
            return "meta tensors are left to stock Inductor"
        if self._settings.force:
            return None
        if (card := self.card_of(candidate.output)) is None:
            return NO_GPU
        seconds = sum(self._seconds(card, graph) for graph in graphs)
        return candidate.unprofitable(Judge(card, self._settings, occurrences, seconds))
