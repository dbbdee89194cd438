"""`pipeline("postnorm-translation")`: through Translator where the package is installed, and otherwise generate()."""

import re
from collections.abc import Iterator
from importlib import import_module
from itertools import islice
from typing import Any

import torch
from transformers import Pipeline, StoppingCriteria, StoppingCriteriaList

from .pushing import PrivatePushMixin

LINE_BREAK = r"\s*[\r\n]\s*"
# After a sentence's end, other than an initial or a short abbreviation such as "Dr."
SENTENCE_BREAK = (
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][rst]\.)(?<!\bMrs\.)(?<!\.\w\.)[\"'”’»«)\]]*\s+|(?<=[。！？])\s*(?=\w)"
)
GENERATE_ONLY_OPTIONS = ("return_dict_in_generate", "generation_config", "do_sample", "streamer")
CHUNK_SIZE = 256  # texts read at once from a data set or a generator


class DecodedTextCriteria(StoppingCriteria):
    """Stops a row whose text contains a stop string. transformers' own criteria fail on closed vocabularies."""

    def __init__(self, tokenizer: Any, stop_strings: str | list[str]) -> None:
        self.tokenizer = tokenizer
        self.stop_strings = [stop_strings] if isinstance(stop_strings, str) else stop_strings

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        texts = self.tokenizer.decode(input_ids.tolist(), skip_special_tokens=True)
        is_done = [any(stop_string in text for stop_string in self.stop_strings) for text in texts]
        return torch.tensor(is_done, device=input_ids.device)


def convert_stop_strings(settings: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """Keywords for generate() that replace the `stop_strings` in `settings` with DecodedTextCriteria."""
    if not settings.get("stop_strings"):
        return {}
    criteria = [*(settings.get("stopping_criteria") or ()), DecodedTextCriteria(tokenizer, settings["stop_strings"])]
    return {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}


def join_outputs(outputs: tuple[dict[str, Any], ...], separators: list[str]) -> dict[str, Any]:
    texts = (output["translation_text"] + separator for output, separator in zip(outputs, separators, strict=True))
    joined: dict[str, Any] = {"translation_text": "".join(texts)}
    if "translation_token_ids" in outputs[0]:
        joined["translation_token_ids"] = [token for output in outputs for token in output["translation_token_ids"]]
    if "score" in outputs[0]:
        joined["score"] = min(output["score"] for output in outputs)
    return joined


class PostNormPipeline(PrivatePushMixin, Pipeline):
    """Returns `{"translation_text": ...}` for each text, or a list of them with `num_return_sequences`.

    `truncation=True` truncates a text to the tokenizer's limit instead of raising. Other keywords go to Translator or
    generate(). `return_dict_in_generate=True` always uses generate(), and adds `translation_token_ids` and, for beam
    search with `output_scores`, `score`.
    """

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False
    _translator: Any = None

    def __call__(self, inputs: Any, **options: Any) -> Any:
        if isinstance(inputs, str):
            return self.translate_texts([inputs], options)[0]
        if isinstance(inputs, list | tuple):
            return self.translate_texts(list(inputs), options)
        return self.stream_texts(inputs, options)

    def stream_texts(self, texts: Any, options: dict[str, Any]) -> Iterator[Any]:
        iterator = iter(texts)
        while chunk := list(islice(iterator, CHUNK_SIZE)):  # itertools.batched needs Python 3.12
            yield from self.translate_texts(chunk, options)

    def translate_texts(self, texts: list[str], options: dict[str, Any]) -> list[Any]:
        settings = self._preprocess_params | self._forward_params | options
        if not any(settings.get(name) for name in GENERATE_ONLY_OPTIONS) and self.load_translator():
            results = self.call_translator(texts, settings)
        else:
            results = self.call_generate(texts, options)
        return [alternatives[0] if len(alternatives) == 1 else alternatives for alternatives in results]

    def load_translator(self) -> bool:
        if self._translator is None:
            try:
                module = import_module("postnorm.inference.translator")
            except ModuleNotFoundError:
                return False
            self._translator = module.Translator(self.model, self.tokenizer)
        return True

    def call_translator(self, texts: list[str], settings: dict[str, Any]) -> list[list[dict[str, Any]]]:
        settings = {name: value for name, value in settings.items() if name not in ("batch_size", "num_workers")}
        if settings.pop("truncation", False) not in (False, None, "do_not_truncate"):
            texts = [self.truncate_text(text) for text in texts]
        if max_length := settings.pop("max_length", None):  # for generate() it limits the output, start token included
            settings.setdefault("max_new_tokens", max_length - 1)
        results = self._translator.stream_results(texts, n_best=settings.pop("num_return_sequences", None), **settings)
        return [[{"translation_text": translation.text} for translation in result.n_best] for result in results]

    def truncate_text(self, text: str) -> str:
        limit = self.tokenizer.model_max_length
        offsets = self.tokenizer(text, return_offsets_mapping=True, verbose=False)["offset_mapping"]
        return text[: offsets[limit - 1][0]] if len(offsets) > limit else text

    def call_generate(self, texts: list[str], options: dict[str, Any]) -> list[list[dict[str, Any]]]:
        """A model of single sentences gets one at a time, since it would drop all but the first."""
        pattern = f"{LINE_BREAK}|{SENTENCE_BREAK}" if self.model.config.split_sentences else LINE_BREAK
        parts_by_text = [re.split(f"({pattern})", text) for text in texts]  # a segment, a separator, and so on
        outputs = iter(
            super().__call__([part for parts in parts_by_text for part in parts[::2]], **options) if texts else ()
        )
        results = []
        for parts in parts_by_text:
            rows = [row if isinstance(row, list) else [row] for row in islice(outputs, len(parts[::2]))]
            results.append([join_outputs(column, [*parts[1::2], ""]) for column in zip(*rows, strict=True)])
        return results

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        preprocess_options = {"truncation": options.pop("truncation")} if "truncation" in options else {}
        return preprocess_options, options, {}

    def preprocess(self, text: str, truncation: bool | str = False) -> Any:
        batch = self.tokenizer(
            re.sub(r"[^\S\t]+" if getattr(self.model.config, "source_fields", None) else r"\s+", " ", text).strip(),
            truncation=truncation,
            return_tensors="pt",
            verbose=False,
        )
        length, limit = batch["input_ids"].shape[1], self.tokenizer.model_max_length
        if length > limit:
            raise ValueError(
                f"the text has {length} tokens, and the limit is {limit}. Split it, or pass truncation=True."
            )
        return batch

    def _forward(self, batch: Any, **options: Any) -> dict[str, Any]:
        batch_size, length = batch["input_ids"].shape
        settings = vars(options.get("generation_config") or self.model.generation_config) | options
        defaults = {} if settings["max_new_tokens"] else self.model.config.get_output_limit_options(length)
        outputs = self.model.generate(**batch, **(defaults | options | convert_stop_strings(settings, self.tokenizer)))
        sequences = getattr(outputs, "sequences", outputs)
        results = {"ids": sequences.view(batch_size, -1, sequences.shape[1])}
        if sequences is not outputs:
            results["translation_token_ids"] = results["ids"]
            if getattr(outputs, "sequences_scores", None) is not None:
                results["score"] = outputs.sequences_scores.view(batch_size, -1)
        return results | {"is_blank": batch["attention_mask"].sum(1) == 1}

    def postprocess(self, outputs: dict[str, Any]) -> Any:
        texts = self.tokenizer.decode(outputs["ids"][0], skip_special_tokens=True)
        details = {name: outputs[name][0].tolist() for name in ("translation_token_ids", "score") if name in outputs}
        results = [
            {"translation_text": "" if outputs["is_blank"] else text.strip()}
            | {name: values[index] for name, values in details.items()}
            for index, text in enumerate(texts)
        ]
        return results[0] if len(results) == 1 else results
