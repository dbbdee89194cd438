"""Translation memories: sources whose translations are already known."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from .glossary import fold_case


class TranslationMemory:
    def __init__(self, pairs: Iterable[tuple[str, str]], ignore_case: bool = False) -> None:
        """`pairs` are normalized. With `ignore_case`, a source that has no exact match may match in another case."""
        self.ignore_case = ignore_case
        self.targets: dict[str, list[str]] = defaultdict(list)
        self.folded_sources: dict[str, str] = {}
        for source, target in pairs:
            self.targets[source].append(target)
            if ignore_case:
                self.folded_sources.setdefault(fold_case(source), source)

    def find_targets(self, source: str, prefix: str = "") -> list[str]:
        """The distinct translations that start with `prefix`: the most frequent first, and then in file order."""
        if self.ignore_case and source not in self.targets:
            source = self.folded_sources.get(fold_case(source), source)
        counts = Counter(self.targets.get(source, ()))
        return [target for target, _ in counts.most_common() if target.startswith(prefix)]
