"""Models and inputs for the tests of the search and its backends."""

import pytest
from helpers import EOS, make_examples, make_model

from postnorm.inference.batch import Sentence
from postnorm.inference.cpu.backend import CpuBackend
from postnorm.inference.runtime import ModelRuntime
from postnorm.inference.search import run_search

CONFIGS = [
    {},
    {"tie_word_embeddings": True, "output_bias": False},
    {"source_vocab_size": 33, "scale_embedding": False, "vocab_size": 1100},
    {"d_k": 5, "d_v": 21, "num_heads": 3, "d_model": 71, "d_ff": 130},
    {"num_heads": 1, "encoder_layers": 1, "decoder_layers": 3, "layer_norm_eps": 0.5},
    {"num_heads": 2, "d_model": 192, "activation_function": "swish"},
    {"num_heads": 8, "activation_function": "gelu"},
    {"num_heads": 20, "d_model": 40, "activation_function": "gelu_new"},
    {"pad_token_id": 39, "decoder_start_token_id": 39, "bos_token_id": None},
]


def make_terminating_model(**overrides):
    """Its outputs end, at different lengths."""
    model = make_model(**({"tie_word_embeddings": False, "output_bias": True} | overrides))
    if model.lm_head.bias is not None:
        model.lm_head.bias.data[EOS] += 1
    return model


def make_sentences(count=12):
    examples = make_examples([(1 + 7 * index % 19, 1) for index in range(count)])
    return [Sentence(example["input_ids"], 4 + len(example["input_ids"])) for example in examples]


def make_config(model, num_beams, **options):
    return ModelRuntime(model).build_search_config(num_beams, num_beams, **options)


def make_cpu_backend(model, int8=False):
    backend = ModelRuntime(model, int8=int8).build_step_backend()
    assert isinstance(backend, CpuBackend)
    return backend


def search_hypotheses(backend, config, sentences):
    run_search(backend, config, sentences)
    return [sentence.finished for sentence in sentences]


def assert_same_hypotheses(actual, expected):
    for actual_hypotheses, expected_hypotheses in zip(actual, expected, strict=True):
        actual_scores, actual_tokens = zip(*actual_hypotheses, strict=True)
        expected_scores, expected_tokens = zip(*expected_hypotheses, strict=True)
        assert actual_tokens == expected_tokens
        assert actual_scores == pytest.approx(expected_scores, abs=1e-4)
