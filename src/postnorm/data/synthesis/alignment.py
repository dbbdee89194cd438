"""Monotonic alignment by expectation maximisation: each source token emits the next zero or more target tokens."""

import math
from collections.abc import Sequence

import numpy as np

Ids = tuple[int, ...]
Unit = tuple[int, Ids]  # a source token, and the target tokens that it emits
ITERATION_COUNT = 6
MAX_EMISSION_SIZE = 4
SIZE_PRIOR = 0.3  # a factor for each token by which an emission's size differs from 1


def align_pairs(pairs: Sequence[tuple[Ids, Ids]]) -> list[list[Unit]]:
    """The likeliest alignment of each pair, leaving out any whose target is too long for its source."""
    ratio = sum(len(target) for _, target in pairs) / sum(len(source) for source, _ in pairs)
    max_size = min(math.ceil(ratio + 0.5), MAX_EMISSION_SIZE)
    pairs = [(source, target) for source, target in pairs if 0 < len(target) <= max_size * len(source)]
    if not pairs:
        return []
    lattice = Lattice(pairs, max_size)
    probabilities = np.ones(len(lattice.unit_sources))
    for _ in range(ITERATION_COUNT):
        counts = lattice.count_units(probabilities) + 1e-6
        probabilities = counts / np.bincount(lattice.unit_sources, counts)[lattice.unit_sources]
    alignments = []
    for (source, target), ends in zip(pairs, lattice.find_best_paths(probabilities).tolist(), strict=True):
        alignments.append([(token, target[ends[index] : ends[index + 1]]) for index, token in enumerate(source)])
    return alignments


class Lattice:
    """All the alignments of all the pairs. A node is (pair, source tokens read, target tokens written).

    The edges that read source token i are listed in `edges[i]`, as a start node, an end node and a unit's index. Nodes
    are numbered within their i, as pair * width + target tokens written.
    """

    def __init__(self, pairs: Sequence[tuple[Ids, Ids]], max_size: int) -> None:
        self.source_lengths, self.target_lengths = (np.array([len(pair[side]) for pair in pairs]) for side in (0, 1))
        self.width, source_width = int(self.target_lengths.max()) + 1, int(self.source_lengths.max())
        sources = np.array([source + (0,) * (source_width - len(source)) for source, _ in pairs])
        targets = np.array([target + (0,) * (self.width + max_size - len(target)) for _, target in pairs])
        # An id for each run of target tokens: [size, pair, start]
        run_ids = np.zeros((max_size + 1, len(pairs), self.width), np.int64)
        for size in range(1, max_size + 1):
            keys = run_ids[size - 1] * (targets.max() + 1) + targets[:, size - 1 : size - 1 + self.width]
            run_ids[size] = run_ids.max() + 1 + np.unique(keys, return_inverse=True)[1]

        sizes, written = np.arange(max_size + 1)[:, None, None], np.arange(self.width)
        remaining, run_count, steps = self.target_lengths[:, None] - written - sizes, run_ids.max() + 1, []
        for index in range(source_width):
            capacity = max_size * (self.source_lengths[:, None] - index - 1)
            size, pair, start = np.nonzero((remaining >= 0) & (remaining <= capacity) & (written <= max_size * index))
            steps.append(
                (pair * self.width + start, size, sources[pair, index] * run_count + run_ids[size, pair, start])
            )
        unit_keys = np.unique(np.concatenate([keys for _, _, keys in steps]))
        self.unit_sources = unit_keys // run_count
        self.edges = [(start, start + size, np.searchsorted(unit_keys, keys)) for start, size, keys in steps]
        self.first_nodes = np.arange(len(pairs)) * self.width
        self.node_count = len(pairs) * self.width

    def compute_edge_weights(self, probabilities: np.ndarray) -> list[np.ndarray]:
        return [probabilities[units] * SIZE_PRIOR ** np.abs(end - start - 1) for start, end, units in self.edges]

    def count_units(self, probabilities: np.ndarray) -> np.ndarray:
        """Each unit's expected count, by the forward-backward algorithm."""
        weights = self.compute_edge_weights(probabilities)
        forward = [np.bincount(self.first_nodes, minlength=self.node_count).astype(float)]
        for (start, end, _), weight in zip(self.edges, weights, strict=True):
            forward.append(np.bincount(end, forward[-1][start] * weight, self.node_count))
        counts, backward = np.zeros_like(probabilities), np.zeros(self.node_count)
        for index, (start, end, units) in reversed(list(enumerate(self.edges))):
            last_nodes = (self.first_nodes + self.target_lengths)[self.source_lengths == index + 1]
            backward[last_nodes] = 1 / np.maximum(forward[index + 1][last_nodes], 1e-300)
            flow = weights[index] * backward[end]
            counts += np.bincount(units, forward[index][start] * flow, len(counts))
            backward = np.bincount(start, flow, self.node_count)
        return counts

    def find_best_paths(self, probabilities: np.ndarray) -> np.ndarray:
        """[pairs, source tokens + 1]: how many target tokens are written after each number of source tokens."""
        scores, predecessors = np.bincount(self.first_nodes, minlength=self.node_count).astype(float), []
        for (start, end, _), weight in zip(self.edges, self.compute_edge_weights(probabilities), strict=True):
            candidates, scores = scores[start] * weight, np.zeros(self.node_count)
            np.maximum.at(scores, end, candidates)
            is_best = candidates == scores[end]
            predecessors.append(np.arange(self.node_count))  # a pair whose source has ended stays at its last node
            predecessors[-1][end[is_best]] = start[is_best]
        nodes = [self.first_nodes + self.target_lengths]
        for predecessor in reversed(predecessors):
            nodes.append(predecessor[nodes[-1]])
        return np.stack(nodes[::-1], 1) - self.first_nodes[:, None]
