"""A corpus as token ids, memory-mapped."""

import json
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer
from tqdm import tqdm

from ..errors import PostNormError
from ..text.fields import FIELD_SEPARATOR
from ..tokenization import PostNormTokenizer
from .cache import get_or_build_entry, hash_tokenizer
from .corpus import Corpus

TOKEN_IDS = pa.list_(pa.int32())
SCHEMA = pa.schema({"input_ids": TOKEN_IDS, "labels": TOKEN_IDS})


@dataclass(frozen=True)
class EncodedCorpus:
    dataset: datasets.Dataset  # input_ids and labels, each ending in <eos>
    is_within_limit: np.ndarray  # for each of the corpus's pairs, whether it is in the dataset
    unknown_token_count: int  # tokens that became <unk>

    @property
    def too_long_count(self) -> int:
        return int((~self.is_within_limit).sum())


def encode_corpus(corpus: Corpus, tokenizer: PostNormTokenizer) -> EncodedCorpus:
    """Tokenize the pairs, leaving out any with a side over `tokenizer.model_max_length` tokens."""
    backends = {"source": tokenizer.backend_tokenizer, "target": tokenizer.target.backend_tokenizer}
    limit = tokenizer.model_max_length

    def write_entry(directory: Path) -> None:
        row_masks, unknown_token_count = [], 0
        progress = tqdm(desc="Tokenizing", total=len(corpus), unit=" pairs", unit_scale=True, delay=2, leave=False)
        with progress, pa.ipc.new_stream(str(directory / "ids.arrow"), SCHEMA) as writer:
            for batch in corpus.iter_batches():
                sides = [encode_texts(backend, batch[side].combine_chunks()) for side, backend in backends.items()]
                row_masks.append(np.maximum(*(pc.list_value_length(ids).to_numpy() for ids in sides)) <= limit)
                kept = pa.record_batch(sides, SCHEMA).filter(row_masks[-1])
                for ids in kept.columns:
                    unknown_token_count += int((ids.flatten().to_numpy() == tokenizer.unk_token_id).sum())
                writer.write_batch(kept)
                progress.update(len(batch))
        if not any(row_mask.any() for row_mask in row_masks):
            raise PostNormError(f"every pair is over the limit of {limit:,} tokens. Raise it with --max_length.")
        np.save(directory / "is_within_limit.npy", np.concatenate(row_masks))
        (directory / "unknown.json").write_text(json.dumps(unknown_token_count))

    directory = get_or_build_entry(("ids", corpus.fingerprint, hash_tokenizer(tokenizer)), write_entry)
    dataset = datasets.Dataset.from_file(str(directory / "ids.arrow"))
    unknown_token_count = json.loads((directory / "unknown.json").read_text())
    return EncodedCorpus(dataset, np.load(directory / "is_within_limit.npy"), unknown_token_count)


def encode_texts(backend: Tokenizer, texts: pa.Array) -> pa.Array:
    """The ids of normalized texts. Where no token spans a space, each different word is tokenized only once."""

    def encode_each(strings: list[str], add_eos: bool) -> pa.Array:
        return pa.array([one.ids for one in backend.encode_batch_fast(strings, add_special_tokens=add_eos)], TOKEN_IDS)

    first, second, both = encode_each(["a", "b", "a b"], add_eos=False).to_pylist()
    has_spaced_token = any(" " in token.content for token in backend.get_added_tokens_decoder().values())
    if both != first + second or has_spaced_token or pc.any(pc.match_substring(texts, FIELD_SEPARATOR)).as_py():
        return encode_each(texts.to_pylist(), add_eos=True)
    words = pc.split_pattern(texts, " ")
    distinct_words = words.flatten().dictionary_encode()
    pieces = encode_each(distinct_words.dictionary.to_pylist(), add_eos=False).take(distinct_words.indices)
    starts = pieces.offsets.to_numpy()[words.offsets.to_numpy()]
    ids = np.insert(pieces.flatten().to_numpy(), starts[1:], backend.encode("").ids[0])  # <eos> after each text
    return pa.ListArray.from_arrays(pa.array(starts + np.arange(len(starts)), pa.int32()), ids)
