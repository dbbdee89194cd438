"""The search gives the hypotheses of generate(), on the torch backend and on the CPU engine."""

import pytest
import torch
from helpers import EOS
from search_helpers import (
    CONFIGS,
    assert_same_hypotheses,
    make_config,
    make_cpu_backend,
    make_sentences,
    make_terminating_model,
    search_hypotheses,
)

from postnorm.inference.batch import Sentence
from postnorm.inference.generate_backend import search_with_generate
from postnorm.inference.runtime import ModelRuntime
from postnorm.inference.torch_steps import TorchBackend


def generate_hypotheses(model, config, sentences):
    search_with_generate(model, None, config, sentences)
    return [sentence.finished for sentence in sentences]


def assert_equals_generate(model, num_beams, make_inputs=make_sentences):
    config = make_config(model, num_beams)
    expected = generate_hypotheses(model, config, make_inputs())
    for backend in (TorchBackend(model), make_cpu_backend(model)):
        backend.max_rows = 4 * num_beams  # so that slots are reused
        assert_same_hypotheses(search_hypotheses(backend, config, make_inputs()), expected)


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize("overrides", CONFIGS, ids=str)
def test_the_search_equals_generate_for_every_config(overrides, num_beams):
    assert_equals_generate(make_terminating_model(**overrides), num_beams)


@pytest.mark.parametrize("num_beams", [1, 4])
@pytest.mark.parametrize(
    "settings",
    [
        {"early_stopping": True},
        {"early_stopping": "never"},
        {"length_penalty": 0.0},
        {"length_penalty": 2.0},
        {"forced_eos_token_id": EOS, "length_penalty": 3.0},
        {"renormalize_logits": True, "suppress_tokens": list(range(4, 20))},
    ],
    ids=str,
)
def test_the_search_follows_the_generation_config(settings, num_beams):
    model = make_terminating_model()
    model.generation_config.update(**settings)
    if num_beams > 1:
        return assert_equals_generate(model, num_beams)
    config = ModelRuntime(model).build_search_config(1)  # generate() has no greedy score, so only tokens are compared
    expected = [hypotheses[0].tokens for hypotheses in generate_hypotheses(model, config, make_sentences())]
    for backend in (TorchBackend(model), make_cpu_backend(model)):
        assert [hypotheses[0].tokens for hypotheses in search_hypotheses(backend, config, make_sentences())] == expected


def test_eager_attention_in_a_large_torch_batch_changes_nothing():
    model = make_terminating_model(d_k=5, d_v=7, num_heads=2)
    config, serial_backend = make_config(model, 3), TorchBackend(model)
    serial_backend.max_rows = 3
    expected = search_hypotheses(serial_backend, config, make_sentences(20))
    assert_same_hypotheses(search_hypotheses(TorchBackend(model), config, make_sentences(20)), expected)


def test_a_large_vocabulary_gets_its_true_best_tokens():
    assert_equals_generate(make_terminating_model(vocab_size=9011), 3, lambda: make_sentences(5))


@pytest.mark.parametrize("make_backend", [TorchBackend, make_cpu_backend])
def test_outputs_that_outgrow_the_cache_are_unchanged(make_backend):
    model = make_terminating_model()
    model.generation_config.suppress_tokens += [EOS]
    config, backend = make_config(model, 2), make_backend(model)

    def make_inputs():
        return [Sentence(sentence.source, 70) for sentence in make_sentences(3)]

    expected = generate_hypotheses(model, config, make_inputs())
    for backend.max_cached_positions in (100, 100_000):
        assert_same_hypotheses(search_hypotheses(backend, config, make_inputs()), expected)


def test_the_search_runs_in_half_precision():
    model = make_terminating_model()
    config = make_config(model, 2)
    expected = [hypotheses[0].score for hypotheses in search_hypotheses(TorchBackend(model), config, make_sentences())]
    actual = search_hypotheses(TorchBackend(model.to(torch.bfloat16)), config, make_sentences())
    assert [hypotheses[0].score for hypotheses in actual] == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize(
    ("settings", "ratio", "expected"),
    [
        ({}, None, 1024),
        ({}, 2.0, 39),
        ({}, 200.0, 2019),
        ({"max_length": 8}, 2.0, 7),
        ({"max_new_tokens": 99}, 2.0, 99),
    ],
    ids=str,
)
def test_the_output_limit_of_a_source_of_ten_tokens(settings, ratio, expected):
    model = make_terminating_model(output_length_ratio=ratio)
    model.generation_config.update(**settings)
    assert make_config(model, 1).get_output_limit(10) == expected


def test_only_enabled_settings_that_the_search_lacks_go_to_generate():
    model = make_terminating_model()
    disabled = {"do_sample": False, "top_k": 5, "repetition_penalty": 1.0, "eos_token_id": [EOS], "use_cache": False}
    enabled = {"do_sample": True, "top_k": 5, "max_time": 1.0, "eos_token_id": [EOS, 5], "a_future_setting": 0}
    assert make_config(model, 1, **disabled).unsupported_options == {}
    assert make_config(model, 1, **enabled).unsupported_options == enabled
