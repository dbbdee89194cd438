"""Several models in one search, against one model and against a plain torch implementation."""

import json
import pickle
import sys

import numpy as np
import pytest
import torch
from helpers import EOS, make_capital_pairs, make_words, run_program, write_pairs
from search_helpers import assert_same_hypotheses, make_sentences, make_terminating_model

from postnorm import PostNormError, Translator, evaluate, train_tokenizer
from postnorm.inference.cpu.backend import CpuBackend
from postnorm.inference.cpu.target import get_target

LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789"  # with the special tokens, the 40 of make_model
each_backend = pytest.mark.parametrize("uses_torch", [False, True], ids=["engine", "torch"])


def make_tokenizer(letters=LETTERS):
    """Its ids are in the order of `letters`."""
    return train_tokenizer([letter * (len(letters) - rank) for rank, letter in enumerate(letters)], kind="characters")


def make_members(uses_torch=False):
    shapes = [{}, {"d_model": 48, "num_heads": 3, "decoder_layers": 1}, {"activation_function": "gelu"}]
    models = [make_terminating_model(seed=seed, **shape) for seed, shape in enumerate(shapes)]
    for model in models * uses_torch:
        model.lm_head.register_forward_hook(lambda *_: None)  # the engine does not run a model with hooks
    return models


def search_sentences(translator, num_beams, count=12, **options):
    sentences = make_sentences(count)
    translator.runtime.search(translator.runtime.build_search_config(num_beams, num_beams, **options), sentences)
    return [sentence.finished for sentence in sentences]


@torch.no_grad()
def compute_reference_log_probs(models, source, decoder_input_ids):
    """[rows, positions, vocabulary], with no cache."""
    input_ids = torch.tensor([source] * len(decoder_input_ids))
    logits = [model(input_ids, decoder_input_ids=decoder_input_ids, use_cache=False).logits for model in models]
    return torch.stack(logits).softmax(-1).mean(0).log()


@each_backend
@pytest.mark.parametrize("num_beams", [1, 4])
@pytest.mark.parametrize("options", [{}, {"renormalize_logits": True, "suppress_tokens": [0, 1, 7, 9]}], ids=str)
def test_one_model_twice_equals_that_model(options, num_beams, uses_torch):
    model, tokenizer = make_members(uses_torch)[0], make_tokenizer()
    actual, expected = (
        search_sentences(Translator(models, tokenizer), num_beams, 70, **options) for models in ([model, model], model)
    )
    assert_same_hypotheses(actual, expected)


@pytest.mark.parametrize("int8", [False, True][: 1 + get_target(int8=True).supports_int8])
def test_one_model_twice_equals_that_model_with_a_large_vocabulary_and_a_growing_cache(int8):
    model, tokenizer = make_terminating_model(vocab_size=2100), make_tokenizer()
    model.lm_head.bias.data[EOS] = -20
    sources = [sentence.source for sentence in make_sentences(5)]
    actual, expected = (
        Translator(models, tokenizer, int8).search_ids(sources, 2, max_new_tokens=50)
        for models in ([model, model], model)
    )
    assert actual == expected


@each_backend
@pytest.mark.parametrize("num_beams", [1, 3])
def test_the_search_equals_generate_with_averaged_probabilities(num_beams, uses_torch):
    models, sentences = make_members(uses_torch), make_sentences(6)
    translator = Translator(models, make_tokenizer())
    backends = [member.backend for member in translator.runtime.build_step_backend().members]
    assert [isinstance(backend, CpuBackend) for backend in backends] == [not uses_torch] * 3
    actual = translator.search_ids([sentence.source for sentence in sentences], num_beams, max_new_tokens=9)
    for sentence, tokens in zip(sentences, actual, strict=True):

        def replace_scores(decoder_input_ids, scores, source=sentence.source):
            log_probs = compute_reference_log_probs(models, source, decoder_input_ids)[:, -1]
            return log_probs.masked_fill(scores.isinf(), -torch.inf)

        expected = models[0].generate(
            torch.tensor([sentence.source]), num_beams=num_beams, max_new_tokens=9, logits_processor=[replace_scores]
        )
        assert tokens == expected[0, 1:].tolist()


@each_backend
def test_scores_are_those_of_the_averaged_probabilities(uses_torch):
    models, sources = make_members(uses_torch), [sentence.source for sentence in make_sentences(5)]
    targets = [[5, 39] * count + [EOS] for count in range(5)]
    expected = [
        compute_reference_log_probs(models, source, torch.tensor([[1, *target[:-1]]]))[0, range(len(target)), target]
        for source, target in zip(sources, targets, strict=True)
    ]
    actual = Translator(models, make_tokenizer()).runtime.compute_log_probs(sources, targets)
    assert actual == pytest.approx([float(row.sum()) for row in expected], rel=1e-5)


def test_members_can_number_the_same_tokens_differently():
    tokenizers = make_tokenizer(), make_tokenizer(LETTERS[5:] + LETTERS[:5])
    model, renumbered = make_terminating_model(), make_terminating_model()
    order = tokenizers[0].convert_tokens_to_ids(tokenizers[1].convert_ids_to_tokens(list(range(40))))
    assert order != sorted(order)
    for weight in renumbered.parameters():
        if len(weight) == 40:
            weight.data = weight.data[order]
    members = Translator(model, tokenizers[0]), Translator(renumbered, tokenizers[1])
    ensemble = Translator.from_runtimes([member.runtime for member in members])
    assert_same_hypotheses(search_sentences(ensemble, 3), search_sentences(members[0], 3))
    assert members[0].model is model


def test_a_change_to_any_member_takes_effect_in_the_next_call():
    models = make_members()
    translator = Translator(models, make_tokenizer())
    before = search_sentences(translator, 2)
    assert search_sentences(pickle.loads(pickle.dumps(translator)), 2) == before
    models[2].lm_head.bias.data[7] += 20
    assert search_sentences(translator, 2) != before
    models[2].model.decoder.layers[0].feed_forward.fc2.bias.data[0] = np.nan
    with pytest.raises(PostNormError, match="NaN"):
        search_sentences(translator, 2)


@each_backend
def test_glossaries_prefixes_and_spans_are_forced(uses_torch):
    tokenizer = train_tokenizer(["the cat has 17 hats", "a dog and a bird"] * 3, vocab_size=300)
    models = [make_terminating_model(seed=seed, vocab_size=len(tokenizer)) for seed in range(2)]
    for model in models * uses_torch:
        model.lm_head.register_forward_hook(lambda *_: None)
    options = {"glossary": {"cat": "bird"}, "target_prefix": "a dog", "protect_spans": True, "max_new_tokens": 20}
    output = Translator(models, tokenizer).translate("the cat has 17 hats", **options)
    assert output.startswith("a dog") and "bird" in output and "17" in output


def test_mismatched_members_are_refused_with_the_cause():
    def combine_models(second_model, second_tokenizer):
        first = Translator(make_terminating_model(target_lang="de"), make_tokenizer())
        return Translator.from_runtimes([first.runtime, Translator(second_model, second_tokenizer).runtime])

    with pytest.raises(PostNormError, match="model 1 and model 2 .* target vocabularies differ.* such as '9'"):
        combine_models(make_terminating_model(), make_tokenizer(LETTERS[:-1]))
    for overrides, message in [
        ({"vocab_size": 41}, "vocab_size is 40 and 41"),
        ({"decoder_start_token_id": 0}, "decoder_start_token_id"),
        ({"target_lang": "fr"}, "target_lang is 'de' and 'fr'"),
    ]:
        with pytest.raises(PostNormError, match=message):
            combine_models(make_terminating_model(**overrides), make_tokenizer())
    with pytest.raises(PostNormError, match="empty"):
        Translator.from_pretrained([])


def test_operations_on_one_model_are_refused():
    translator = Translator(make_members(), make_tokenizer())
    with pytest.raises(PostNormError, match="an ensemble does not support .* no_repeat_ngram_size"):
        translator.translate("face", no_repeat_ngram_size=2)
    with pytest.raises(PostNormError, match="needs one model"):
        translator.align("face")


def test_the_commands_take_several_models(trained, command, tmp_path):
    words = make_words(20, seed=1)
    (input_path := tmp_path / "input.txt").write_text("\n".join(words))
    expected = command("translate", trained, "--input", input_path)[1]
    code = f"""import sys
sys.modules["torch"] = None
from postnorm.scripts import main
sys.exit(main(["translate", {str(trained)!r}, {str(trained)!r}, "--device", "cpu"]))"""
    assert run_program(sys.executable, "-c", code, input="\n".join(words)) == expected
    exit_code, _, errors = command("translate", trained, input_path)
    assert exit_code == 1 and "use --input" in errors

    test_path = write_pairs(tmp_path / "test.tsv", make_capital_pairs(20, seed=1))
    scores = json.loads(command("evaluate", trained, trained, "--test", test_path, "--json")[1])
    assert scores == json.loads(command("evaluate", trained, "--test", test_path, "--json")[1])
    translator = Translator.from_pretrained(trained)
    assert evaluate([translator, trained], test_path).to_dict()["exact_match"] == scores["exact_match"]
