"""Text in, text out. Importing this module imports neither torch nor transformers."""

import logging
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, Any, BinaryIO, Self

from ..errors import LineError, PostNormError
from ..text.glossary import Glossary
from ..text.lines import normalize_text
from ..text.memory import TranslationMemory
from ..text.policy import TextPolicy
from ..text.spans import SPAN_KINDS
from . import documents
from .batch import Sentence
from .codec import Codec
from .line_translator import LineTranslator, split_numbered_line
from .preparation import SegmentPreparer, resolve_text_policy
from .resources import PrefixReader, load_resource_pairs
from .results import Translation, TranslationResult, merge_translations
from .runtime import ModelRuntime
from .segment_translator import SegmentTranslator
from .segments import Segmenter
from .streams import iterate_chunks, zip_pairs

if TYPE_CHECKING:
    import torch
    from huggingface_hub import CommitInfo

    from ..documents.session import DocumentSummary
    from ..modeling import PostNormForConditionalGeneration
    from ..tokenization import PostNormTokenizer
    from .alignment import Alignment

logger = logging.getLogger(__name__)

LINE_BREAK = re.compile(r"\r\n?|\n")
PROGRESS_DELAY = 1.0
WARNINGS = {
    "unknown_symbols": "{} input token(s) are not in the model's vocabulary, and were read as <unk>",
    "truncated": "{} output(s) had not ended at their length limit, and were truncated. --max_new_tokens sets it.",
    "lost_span": "{} output(s) lack a placeholder, tag, address or number of their source. --jsonl flags them.",
    "missing_term": "{} output(s) lack a glossary term. --jsonl flags them.",
}


class Translator:
    """Thread-safe and picklable. docs/translating.md describes the options."""

    def __init__(
        self,
        model: "PostNormForConditionalGeneration | Sequence[PostNormForConditionalGeneration]",
        tokenizer: "PostNormTokenizer",
        int8: bool = False,
    ) -> None:
        """A list of models is an ensemble."""
        models = model if isinstance(model, Sequence) else [model]
        self.runtime = ModelRuntime.combine_members([ModelRuntime(member, tokenizer, int8) for member in models])

    @classmethod
    def from_runtimes(cls, runtimes: Sequence[ModelRuntime]) -> Self:
        translator = cls.__new__(cls)
        translator.runtime = ModelRuntime.combine_members(runtimes)
        return translator

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path | Sequence[str | Path],
        *,
        int8: bool = False,
        device: "str | torch.device | None" = None,
        dtype: "str | torch.dtype | None" = None,
        revision: str | None = None,
        token: str | None = None,
    ) -> Self:
        """Load a directory or a Hub id, or an ensemble of several, onto a GPU if there is one. `int8` is for a CPU."""
        load_runtime = partial(
            ModelRuntime.from_pretrained, int8=int8, device=device, dtype=dtype, revision=revision, token=token
        )
        return cls.from_runtimes([load_runtime(one) for one in ([name] if isinstance(name, str | PathLike) else name)])

    @classmethod
    def resolve(cls, model: "str | Path | Translator") -> "Translator":
        return model if isinstance(model, Translator) else cls.from_pretrained(model)

    @property
    def model(self) -> "PostNormForConditionalGeneration":
        """The torch model, built on first access."""
        if self.runtime.is_ensemble:
            raise PostNormError(
                f"this operation needs one model, and the Translator is an ensemble of {len(self.runtime.members)}"
            )
        return self.runtime.model

    @property
    def tokenizer(self) -> "PostNormTokenizer":
        return self.runtime.tokenizer

    @property
    def config(self) -> Any:
        """The fields of `model.config`, without loading torch."""
        return self.runtime.config

    @property
    def directory(self) -> Path | None:
        """The directory or Hub snapshot that the model was read from."""
        return self.runtime.directory

    @property
    def languages(self) -> list[str]:
        """The target languages of a multilingual model."""
        return self.runtime.source_codec.languages

    @property
    def text_policy(self) -> TextPolicy:
        """Whether this is a model of sentences, its letter case, and which spans are protected."""
        return resolve_text_policy(self.config, self.runtime.source_codec, self.runtime.target_codec)

    def translate(self, texts: Any, num_beams: int | None = None, *, progress: bool = False, **options: Any) -> Any:
        """A list with a result for each of `texts`, or one result for one string. Takes the options of `stream`.

        A missing value stays missing. A Series gives a Series, and a table takes `source_column`: see documents.md.
        """
        if documents.is_table(texts) or (hasattr(texts, "iloc") and not options.get("n_best")):
            return documents.translate_container(self, texts, num_beams=num_beams, progress=progress, **options)
        if isinstance(texts, str) or not isinstance(texts, Iterable):
            return self.translate([texts], num_beams, **options)[0]
        values = list(texts)
        results = self.stream(map(documents.get_source_text, values), num_beams, **options)
        tracked_results = track_progress(results, len(values)) if progress else results
        return [
            result if isinstance(value, str) else value for value, result in zip(values, tracked_results, strict=True)
        ]

    def translate_file(
        self, input_path: str | Path, output_path: str | Path | BinaryIO, **options: Any
    ) -> "DocumentSummary":
        """Write a catalog, table or subtitle file in the same format, with its texts translated."""
        return documents.translate_file(self, input_path, output_path, **options)

    def stream(
        self, texts: Iterable[str], num_beams: int | None = None, *, n_best: int | None = None, **options: Any
    ) -> Iterator[Any]:
        """The translation of each text, in order and in bounded memory. With `n_best`, a list of `Translation`s."""
        for translations in self._stream_translations(texts, num_beams, n_best, **options):
            yield translations if n_best else translations[0].text

    def stream_results(
        self, texts: Iterable[str], num_beams: int | None = None, *, n_best: int | None = None, **options: Any
    ) -> Iterator[TranslationResult]:
        """Like `stream`, but each result has its score, its flags and its sentences."""
        n_best = 1 if n_best is None else n_best
        return map(TranslationResult, self._stream_translations(texts, num_beams, n_best, **options))

    def _stream_translations(
        self,
        texts: Iterable[str],
        num_beams: int | None,
        n_best: int | None,
        *,
        target_lang: str | None = None,
        split_sentences: bool | None = None,
        max_length: int | None = None,
        protect_spans: bool | None = None,
        normalize_case: bool = True,
        glossary: Any = None,
        translation_memory: Any = None,
        target_prefix: str | Iterable[str] | None = None,
        target_prefix_file: str | Path | None = None,
        **generation_options: Any,
    ) -> Iterator[list[Translation]]:
        if documents.is_table(texts):
            raise PostNormError("stream takes texts. Pass one column, or give the table to translate.")
        config = self.runtime.build_search_config(num_beams, n_best, **generation_options)
        segmenter = self._build_segmenter(target_lang, split_sentences, protect_spans)
        if glossary is not None and not isinstance(glossary, Glossary):
            glossary = self.load_glossary(glossary, target_lang)
        if translation_memory is not None and not isinstance(translation_memory, TranslationMemory):
            translation_memory = self.load_translation_memory(translation_memory, target_lang)
        prefix_reader = PrefixReader(target_prefix, target_prefix_file, self.config, segmenter.target_lang)
        preparer = SegmentPreparer(
            self.text_policy,
            self.runtime.source_codec,
            segmenter.source_lang,
            segmenter.span_kinds,
            normalize_case,
            glossary,
        )
        segment_translator = SegmentTranslator(self.runtime, preparer, config, n_best, self._get_max_length(max_length))
        line_translator, line_count = LineTranslator(segmenter, segment_translator, translation_memory), 0
        for chunk in iterate_chunks([texts] if isinstance(texts, str) else texts, len):
            lines_by_text, lines, prefixes = [LINE_BREAK.split(text) for text in chunk], [], []
            for text, text_lines in zip(chunk, lines_by_text, strict=True):
                lines += text_lines
                prefixes += [prefix_reader.read_prefix(text)] + [""] * (len(text_lines) - 1)
            results = iter(line_translator.translate_lines(lines, prefixes, line_count))
            line_count += len(lines)
            for text_lines in lines_by_text:
                if len(text_lines) == 1:
                    yield next(results)
                else:
                    yield merge_translations(list(islice(results, len(text_lines))), "\n".join, n_best or 1)
        prefix_reader.check_exhausted()
        for flag, message in WARNINGS.items():
            if count := line_translator.counts[flag]:
                logger.warning(message.format(count))

    def load_glossary(self, data: Any, target_lang: str | None = None) -> Glossary:
        """Read a glossary once, to pass as `glossary` in many calls."""
        return Glossary(load_resource_pairs("glossary", data, self.config, target_lang))

    def load_translation_memory(self, data: Any, target_lang: str | None = None) -> TranslationMemory:
        """Read a translation memory once, to pass as `translation_memory` in many calls."""
        pairs = load_resource_pairs("translation_memory", data, self.config, target_lang)
        return TranslationMemory(pairs, ignore_case=self.text_policy.source_case in ("lower", "upper"))

    def search_ids(self, sources: list[list[int]], num_beams: int | None = None, **options: Any) -> list[list[int]]:
        """The best output of each source, as token ids, without the start token. No text processing applies."""
        config = self.runtime.build_search_config(num_beams, **options)
        sentences = [Sentence(source, config.get_output_limit(len(source))) for source in sources]
        self.runtime.search(config, sentences)
        return [sentence.finished[0].tokens for sentence in sentences]

    def check_lines(
        self,
        lines: Iterable[str],
        *,
        target_lang: str | None = None,
        split_sentences: bool | None = None,
        max_length: int | None = None,
        protect_spans: bool | None = None,
    ) -> int:
        """Raise now for any line that would fail in the middle of a long job. Returns the number of lines."""
        segmenter = self._build_segmenter(target_lang, split_sentences, protect_spans)
        codec, limit, line_number = self.runtime.source_codec, self._get_max_length(max_length), 0
        for line_number, line in enumerate(lines, 1):
            # A character is at most four tokens.
            if 4 * len(line) + 3 > limit or codec.languages or segmenter.source_fields:
                segments = split_numbered_line(segmenter, line, line_number).segments
                texts = [one.format_source(one.text) for one in segments if 4 * len(one.text) + 3 > limit]
                codec.encode(texts, limit, lambda _, problem: LineError(line_number, problem))  # noqa: B023
        return line_number

    def score(
        self,
        sources: str | Iterable[str],
        targets: str | Iterable[str],
        *,
        target_lang: str | None = None,
        max_length: int | None = None,
    ) -> Any:
        """The score of each given translation, on the scale of `Translation.score`."""
        if isinstance(sources, str) != isinstance(targets, str):
            raise PostNormError("score takes two strings, or two lists of them")
        if isinstance(sources, str):
            return self.score([sources], [str(targets)], target_lang=target_lang, max_length=max_length)[0]
        return list(self.stream_scores(sources, targets, target_lang=target_lang, max_length=max_length))

    def stream_scores(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        target_lang: str | None = None,
        max_length: int | None = None,
    ) -> Iterator[float]:
        segmenter, limit, pair_count = self._build_segmenter(target_lang, False), self._get_max_length(max_length), 0
        length_penalty = self.runtime.build_search_config(1).length_penalty

        def encode_side(codec: Codec, side: str, texts: list[str]) -> list[list[int]]:
            return codec.encode(
                texts,
                limit,
                lambda text, problem: PostNormError(f"{side} {pair_count + texts.index(text) + 1} {problem}"),
            )

        for chunk in iterate_chunks(zip_pairs(sources, targets), lambda pair: len(pair[0]) + len(pair[1])):
            source_texts = [segmenter.format_whole_line(source) for source, _ in chunk]
            source_ids = encode_side(self.runtime.source_codec, "source", source_texts)
            target_ids = encode_side(self.runtime.target_codec, "target", [normalize_text(text) for _, text in chunk])
            totals = self.runtime.compute_log_probs(source_ids, target_ids)
            yield from (total / len(ids) ** length_penalty for total, ids in zip(totals, target_ids, strict=True))
            pair_count += len(chunk)

    def align(self, text: str, target: str | None = None, num_beams: int | None = None) -> "Alignment":
        """Which source word each word of the translation, or of the given `target`, came from."""
        from .alignment import align_words

        return align_words(self.model, self.tokenizer, *self.get_token_ids(text, target, num_beams))

    def get_token_ids(
        self, text: str, target: str | None = None, num_beams: int | None = None, limit: int | None = None
    ) -> tuple[list[int], list[int]]:
        """The ids of one segment and of its translation, or of the given `target`. Neither may exceed `limit`."""
        limit, source_codec = self._get_max_length(limit), self.runtime.source_codec

        def check_length(side: str, ids: list[int]) -> list[int]:
            if len(ids) > limit:
                raise PostNormError(f"the {side} has {len(ids)} tokens, and the limit here is {limit}")
            return ids

        if not (text := self._build_segmenter(None, False).format_whole_line(text)):
            raise PostNormError("the text is empty")
        source = check_length("text", source_codec.backend.encode(text).ids)
        if unknown_count := source.count(source_codec.unk_token_id):
            logger.warning(WARNINGS["unknown_symbols"].format(unknown_count))
        if target is not None:
            return source, check_length("target", self.runtime.target_codec.backend.encode(normalize_text(target)).ids)
        return source, check_length("translation", self.search_ids([source], num_beams)[0])

    def push_to_hub(self, repo_id: str, **options: Any) -> "CommitInfo":
        """Upload the weights, config, tokenizer and code, with the card and the recipe that the model came with.

        Takes `private`, `token`, `revision`, `commit_message` and `create_pr`.
        """
        from ..hub import push_model

        origin = None if self.directory is None else {"path_or_repo_id": str(self.directory)}
        return push_model(self.model, self.tokenizer, origin, repo_id, **options)

    def _get_max_length(self, max_length: int | None) -> int:
        return self.runtime.max_length if max_length is None else max_length

    def _build_segmenter(
        self, target_lang: str | None, split_sentences: bool | None, protect_spans: bool | None = False
    ) -> Segmenter:
        if split_sentences is None:
            split_sentences = self.runtime.split_sentences
        kinds = self.text_policy.protected_kinds if protect_spans is None else SPAN_KINDS if protect_spans else ()
        return Segmenter(self.config, self.languages, target_lang, split_sentences, kinds)


def track_progress(results: Iterable[Any], total: int | None) -> Iterator[Any]:
    """Show a progress bar after PROGRESS_DELAY seconds. Until then tqdm is not imported, which saves 60 ms."""
    iterator, start_time = iter(results), time.time()
    for count, result in enumerate(iterator, 1):
        yield result
        if count != total and time.time() > start_time + PROGRESS_DELAY:
            from tqdm import tqdm

            tqdm.set_lock(RLock())  # the default lock starts a multiprocessing helper process
            with tqdm(desc="Translating", total=total, unit=" lines", smoothing=0) as bar:
                bar.start_t = start_time  # results come a chunk at a time, so the rate must include the first wait
                bar.update(count)
                for result in iterator:
                    yield result
                    bar.update()
