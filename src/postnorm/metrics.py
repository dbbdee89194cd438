"""The public import path of the `evaluate` metrics."""

from .evaluation.metrics import Bleu, CharacterAccuracy, Chrf, ExactMatch, TokenErrorRate

__all__ = ["Bleu", "CharacterAccuracy", "Chrf", "ExactMatch", "TokenErrorRate"]
