"""Which card each pattern of a graph is judged for."""

from collections.abc import Hashable

import torch
from torch import fx

from .. import _private
from .._settings import Settings
from ..patterns.core import cards
from ..patterns.core.candidate import Candidate
from ..patterns.core.cards import Card
from ..patterns.core.graph import fake
from ..patterns.core.judge import Judge
from ..patterns.core.surroundings import products_in
from ..patterns.core.work import Work
from .record import tensors_in
from .trace import example_of

NO_GPU = 'the kernels need a GPU. Backend(gpu="h100").explain gives the verdicts of one without it'


class Judges:
    def __init__(self, graph: fx.GraphModule, settings: Settings, dry_run: bool, replayed: bool) -> None:
        self._settings, self._dry_run, self._replayed = settings, dry_run, replayed
        self._products: dict[Hashable, Work] = {}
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
        """`graphs` run together with it, and have so many `occurrences` of its family."""
        if fake(candidate.output).is_meta and not self._dry_run:
            return "meta tensors are left to stock Inductor"
        if self._settings.force:
            return None
        if (card := self.card_of(candidate.output)) is None:
            return NO_GPU
        if (key := (card, graphs)) not in self._products:
            self._products[key] = Work(tuple(kernel for graph in graphs for kernel in products_in(card, graph)))
        return candidate.unprofitable(Judge(card, self._settings, self._products[key], occurrences, self._replayed))
