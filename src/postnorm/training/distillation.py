"""Sequence-level distillation (Kim and Rush, 2016): a student learns its teacher's translations of the sources."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import batched
from pathlib import Path

from tqdm import tqdm

from ..data.cache import get_or_build_entry, hash_tokenizer
from ..data.corpus import Corpus
from ..data.encoding import encode_corpus
from ..data.pair_stream import Pair
from ..errors import PostNormError
from ..inference.translator import Translator
from ..loading import resolve_device
from ..text.languages import is_same_language
from .pretrained import PretrainedModel

CHUNK_SIZE = 5000  # pairs. Each chunk's translations are cached, so an interrupted teacher resumes.


def distill_corpus(corpus: Corpus, teacher: PretrainedModel, device: str | None) -> Corpus:
    """The corpus with the teacher's targets. A pair keeps its own target if the teacher gives no complete output."""
    check_direction(corpus, teacher)
    model, language = teacher.model, corpus.languages[1] if teacher.languages else None
    configs = model.config.to_dict(), model.generation_config.to_dict()
    key = "teacher outputs", teacher.weights_hash, configs, hash_tokenizer(teacher.tokenizer), language

    @cache
    def get_translator() -> Translator:
        return Translator(model.to(resolve_device(device)), teacher.tokenizer)

    def translate_chunk(sources: list[str], directory: Path) -> None:
        max_length = teacher.tokenizer.model_max_length + 1  # one more for a language tag
        results = get_translator().stream_results(sources, target_lang=language, max_length=max_length)
        outputs = [None if result.is_truncated else result.text for result in results]
        (directory / "outputs.json").write_text(json.dumps(outputs))

    def iter_pairs() -> Iterator[Pair]:
        rows = zip(corpus.iter_pairs(), encode_corpus(corpus, teacher.tokenizer).is_within_limit, strict=True)
        with tqdm(desc="Teacher", total=len(corpus), unit=" pairs", delay=1, smoothing=0) as bar:
            for chunk in batched(rows, CHUNK_SIZE):  # noqa: B911 (Python 3.12 has no `strict`)
                sources = [source for (source, _), is_within_limit in chunk if is_within_limit]
                directory = get_or_build_entry((key, sources), partial(translate_chunk, sources))
                outputs = iter(json.loads((directory / "outputs.json").read_bytes()))
                for (source, target), is_within_limit in chunk:
                    yield source, (next(outputs) if is_within_limit else None) or target
                bar.update(len(chunk))
        model.to("cpu")

    distilled = corpus.rewrite_pairs(key, iter_pairs, "the teacher's translations")
    return replace(distilled, notes=[*distilled.notes, "targets by the teacher"])


def check_direction(corpus: Corpus, teacher: PretrainedModel) -> None:
    """Only a reversal is certain to be a mistake: a label need not be a language."""
    source, target = teacher.model.config.source_lang, teacher.model.config.target_lang
    if not (source and target and all(corpus.languages)) or is_same_language(source, target):
        return
    if all(map(is_same_language, corpus.languages, (target, source))):
        raise PostNormError(f"the teacher translates {source} → {target}, and the pairs are {corpus.direction}")
