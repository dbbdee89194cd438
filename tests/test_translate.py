"""Translator, `postnorm translate` and `postnorm evaluate`."""

import copy
import json
import os
import pickle
import shutil
import sys

import pytest
import torch
from helpers import EOS, POSTNORM, make_words, run_program, write_pairs

from postnorm import PostNormError, Translator


@pytest.fixture
def translator(trained):
    return Translator.from_pretrained(trained)


@pytest.mark.parametrize("beams", [1, 4])
def test_outputs_keep_their_order_across_batches(translator, beams, monkeypatch):
    texts = make_words(30, seed=9)
    alone = [translator.translate(text, beams) for text in texts]
    monkeypatch.setattr("postnorm.inference.streams.MAX_CHUNK_ITEMS", 7)
    assert translator.translate(iter(texts * 2), beams) == alone * 2
    assert sum(output == text.upper() for output, text in zip(alone, texts, strict=True)) >= 27


def test_blanks_stay_blank_and_line_breaks_are_kept(translator):
    assert translator.translate(["", "  ", "face\n\nbad"]) == ["", "", "FACE\n\nBAD"]
    assert translator.translate([]) == []


def test_unknown_symbols_are_counted(translator, caplog):
    translator.translate(["ab😀", "zab"])
    assert "2 input token(s)" in caplog.text


def test_an_output_without_eos_is_truncated_and_is_reported(translator, caplog):
    translator.model.generation_config.suppress_tokens += [EOS, 3]
    assert 5 < len(translator.translate("ab")) < 30
    assert "had not ended" in caplog.text
    assert [result.is_truncated for result in translator.stream_results(["ab", "", "\nab"])] == [True, False, True]


@pytest.mark.parametrize("as_keywords", [True, False])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"max_new_tokens": 2}, "FA"),
        ({"stop_strings": ["C"]}, "FAC"),
        ({"max_time": 1e-9}, "F"),
        ({"top_k": 1}, "FACE"),
    ],
    ids=str,
)
def test_generation_settings_are_obeyed(translator, settings, expected, as_keywords):
    if not as_keywords:
        vars(translator.model.generation_config).update(settings)
    assert translator.translate("face", 1, **(settings if as_keywords else {})) == expected


def test_keywords_override_the_generation_config(translator):
    score = translator.translate("face", n_best=1)[0].score
    for options in ({}, {"min_new_tokens": 1}):  # our search, and generate()
        assert translator.translate("face", n_best=1, length_penalty=0, **options)[0].score == pytest.approx(
            5 * score, abs=1e-4
        )
    translator.model.generation_config.update(no_repeat_ngram_size=1, max_new_tokens=3)
    assert translator.translate("abab") != "ABA"
    assert translator.translate("abab", no_repeat_ngram_size=0, max_new_tokens=9, min_new_tokens=1) == "ABAB"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beam": 2}, "num_beam is neither an option"),
        ({"num_beams": 10**6}, "num_beams must be an integer from 1 to 256"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"decoder_start_token_id": 10**6}, "below vocab_size"),
        ({"num_return_sequences": 2}, "use n_best"),
        ({"repetition_penalty": -1.0}, "penalty"),
    ],
    ids=str,
)
def test_invalid_generation_settings_are_refused(translator, options, message):
    with pytest.raises(PostNormError, match=message):
        translator.translate("face", **options)


@pytest.mark.parametrize("load_torch_model", [False, True])
def test_a_copy_gives_the_same_output_and_holds_no_token(trained, load_torch_model):
    translator = Translator.from_pretrained(trained, token="hf_secret_token")
    if load_torch_model:
        assert translator.model.config.vocab_size == len(translator.tokenizer.target)
    expected, pickled = translator.translate("ab <eos> cd", n_best=2), pickle.dumps(translator)
    assert b"hf_secret_token" not in pickled
    for duplicate in (pickle.loads(pickled), copy.deepcopy(translator)):
        assert duplicate.translate("ab <eos> cd", n_best=2) == expected


def test_an_input_past_the_limit_is_refused_with_its_line_and_both_numbers(translator):
    with pytest.raises(PostNormError, match="line 3 has 1101 tokens, and the limit is 1024"):
        translator.translate(["ab", "", "a" * 1100])
    with pytest.raises(PostNormError, match="line 1 has 5 tokens, and the limit is 4"):
        translator.translate("face", max_length=4)
    with pytest.raises(PostNormError, match="line 2 has more than 1,000,000 characters"):
        translator.translate(["ab", "a. " * 400_000], split_sentences=True)


def test_dtype_is_honoured(trained):
    translator = Translator.from_pretrained(trained, device="cpu", dtype="bfloat16")
    assert (translator.model.dtype, translator.translate("face")) == (torch.bfloat16, "FACE")


def test_the_command_reads_stdin_as_utf8_in_any_locale(trained):
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert (
        run_program(POSTNORM, "translate", trained, input="\ufeffface\r\n\n\u00a0\nbad", env=ascii_locale)
        == "FACE\n\n\nBAD\n"
    )


def test_a_failed_run_leaves_the_output_and_the_input_alone(command, trained, tmp_path):
    source, output = tmp_path / "in.txt", tmp_path / "out.txt"
    source.write_text("face\n")
    assert command("translate", trained, "--input", source, "--output", output)[:2] == (0, "")
    assert command("translate", trained, "--input", source, "--output", output, "--max_length", 2)[0] == 1
    assert command("translate", trained, "--input", source, "--output", source)[0] == 1
    assert (source.read_text(), output.read_text(), len(list(tmp_path.iterdir()))) == ("face\n", "FACE\n", 2)


def test_a_directory_that_is_no_complete_model_gets_a_message(command, trained, tmp_path):
    assert "no finished model" in command("translate", tmp_path)[2]
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert "not a postnorm model" in command("translate", tmp_path)[2]
    shutil.copytree(trained, tmp_path / "cut")
    (tmp_path / "cut/model.safetensors").write_bytes(b"half")
    assert "damaged" in command("translate", tmp_path / "cut")[2]


def test_evaluate_scores_generated_text(command, trained, tmp_path):
    pairs = write_pairs(tmp_path / "test.tsv", [("face", "FAKE"), ("face", "FACE"), ("bad", "BED"), ("cab", "")])
    code, out, err = command("evaluate", trained, "--test", pairs, "--json")
    scores = json.loads(out)
    assert (code, scores["exact_match"], scores["pairs"], scores["sources"]) == (0, 50, 3, 2)
    assert scores["token_error_rate"] == pytest.approx(100 / 7)
    assert {"bleu", "chrf", "bleu_signature"} <= scores.keys()
    assert "1 skipped" in err
    assert "tok:char" in command("evaluate", trained, "--test", pairs, "--tokenize", "char")[1]


def test_the_command_and_translator_import_without_torch():
    code = "import sys, postnorm.scripts; postnorm.Translator; print({'torch', 'transformers'} & set(sys.modules))"
    assert run_program(sys.executable, "-c", code).strip() == "set()"
    assert "--max_minutes" in run_program(POSTNORM, "train", "--help")
