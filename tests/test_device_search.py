"""The GPU backend's search gives generate()'s tokens. Without a GPU, it runs on the CPU with no graphs."""

import pytest
import torch
from helpers import EOS, make_examples, make_model

from postnorm.inference.batch import Sentence
from postnorm.inference.cuda import workspace
from postnorm.inference.cuda.backend import CudaBackend
from postnorm.inference.generate_backend import search_with_generate
from postnorm.inference.runtime import ModelRuntime

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_ending_model(**overrides):
    model = make_model(tie_word_embeddings=False, output_bias=True, **overrides)
    model.lm_head.bias.data[EOS] += 1
    return model.to(DEVICE)


def make_sentences(count=7, limit=None):
    examples = make_examples([(1 + 7 * index % 19, 1) for index in range(count)])
    return [Sentence(example["input_ids"], limit or 4 + len(example["input_ids"])) for example in examples]


def assert_same_as_generate(backend, num_beams, **options):
    config = ModelRuntime(backend.model).build_search_config(num_beams, num_beams)
    results, references = make_sentences(**options), make_sentences(**options)
    backend(config, results)
    for result, reference in zip(results, references, strict=True):
        search_with_generate(backend.model, None, config, [reference])
        assert [one.tokens for one in result.finished] == [one.tokens for one in reference.finished]
        if num_beams > 1:
            expected = pytest.approx([one.score for one in reference.finished], abs=1e-4)
            assert [one.score for one in result.finished] == expected


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({}, {}),
        ({"d_k": 5, "d_v": 21, "num_heads": 3, "d_model": 70}, {"early_stopping": True}),
        ({"source_vocab_size": 33, "vocab_size": 50}, {"early_stopping": "never"}),
        ({"pad_token_id": 39, "decoder_start_token_id": 39, "bos_token_id": None}, {"length_penalty": 0.0}),
        ({"decoder_layers": 3}, {"forced_eos_token_id": EOS, "length_penalty": 3.0}),
        ({}, {"renormalize_logits": True, "suppress_tokens": list(range(4, 20))}),
    ],
    ids=str,
)
def test_the_search_equals_generate(config, settings, num_beams, monkeypatch):
    monkeypatch.setattr(workspace, "MIN_COMPACTED_ROWS", 1)
    model = make_ending_model(**config)
    model.generation_config.update(**settings)
    assert_same_as_generate(CudaBackend(model), num_beams)


def test_outputs_longer_than_the_static_cache_are_complete():
    model = make_ending_model(encoder_layers=1, decoder_layers=1)
    model.generation_config.suppress_tokens += [EOS]
    assert_same_as_generate(CudaBackend(model), 2, count=2, limit=70)


def test_a_reused_backend_follows_changes_to_the_weights(monkeypatch):
    monkeypatch.setattr(workspace, "MAX_CAPTURED_ENCODER_TOKENS", 128)
    backend = CudaBackend(make_ending_model())
    for count in (3, 7):
        assert_same_as_generate(backend, 2, count=count)
        backend.model.load_state_dict(make_ending_model(seed=count).state_dict())
        assert_same_as_generate(backend, 2, count=count)
    backend.model.load_state_dict(make_ending_model(seed=9).state_dict(), assign=True)
    assert_same_as_generate(backend, 2)
