"""Translator's interface beyond plain lists: streams, threads, paragraphs, n-best lists, scores and the pipeline."""

import json
import os
import pty
import select
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice

import pytest
from helpers import POSTNORM, QUICK, make_words, run_without_postnorm
from transformers import pipeline

from postnorm import PostNormError, Translator, train
from postnorm.inference.streams import MAX_CHUNK_ITEMS


@pytest.fixture
def translator(trained):
    return Translator.from_pretrained(trained, device="cpu")


@pytest.fixture(scope="module")
def sentence_model(tmp_path_factory):
    pairs = [(f"The {word} is here now.", f"{word} ist da.") for word in make_words(60)]
    return train(pairs, tmp_path_factory.mktemp("sentences") / "model", **(QUICK | {"max_steps": 40})).output_dir


def test_an_endless_stream_is_read_one_chunk_ahead(translator):
    read = count()
    outputs = translator.stream(("face", "bad")[next(read) % 2] for _ in count())
    assert list(islice(outputs, 3)) == ["FACE", "BAD", "FACE"]
    assert next(read) == MAX_CHUNK_ITEMS


@pytest.mark.parametrize("int8", [False, True])
def test_threads_share_a_translator(trained, int8):
    translator = Translator.from_pretrained(trained, int8=int8, device="cpu")
    jobs = [(make_words(20, seed), 1 + seed % 4) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda job: translator.translate(*job), jobs))
    assert together == [translator.translate(*job) for job in jobs]


def test_n_best_lists_are_ranked_and_agree_with_the_scores_of_given_pairs(translator):
    found = translator.translate("face", n_best=3)
    texts, scores = [item.text for item in found], [item.score for item in found]
    assert (texts[0], len(set(texts)), list(scores)) == ("FACE", 3, sorted(scores, reverse=True))
    assert translator.score(["face"] * 3, texts) == pytest.approx(scores, abs=1e-4)
    assert translator.translate("face\nbad", n_best=2)[0].text == "FACE\nBAD"
    with pytest.raises(PostNormError, match="n_best is 5, which is more than the 2"):
        translator.translate("face", 2, n_best=5)
    with pytest.raises(PostNormError, match="2 sources and 1 targets"):
        translator.score(["face", "bad"], ["FACE"])


def test_the_commands_forms_of_output(command, trained, tmp_path):
    (tmp_path / "in").write_text("face\n\nbad\n")
    (tmp_path / "given").write_text("FACE\n\nDAB\n")
    start = "translate", trained, "--input", tmp_path / "in"
    rows = [line.split("\t") for line in command(*start, "--n_best", 2)[1].splitlines()]
    assert ([row[0] for row in rows], rows[0][2], rows[2][2]) == (["1", "1", "2", "3", "3"], "FACE", "")
    records = [json.loads(line) for line in command(*start, "--jsonl")[1].splitlines()]
    assert [(one["line"], one["translation"]) for one in records] == [(1, "FACE"), (2, ""), (3, "BAD")]
    right, _, wrong = map(float, command(*start, "--score", tmp_path / "given")[1].split())
    assert wrong < right == pytest.approx(records[0]["score"], abs=1e-3)
    assert command(*start, "--int8")[1] == "FACE\n\nBAD\n"


def test_a_paragraph_is_split_only_for_a_model_of_sentences(sentence_model, translator):
    prose, parts = Translator.from_pretrained(sentence_model), ["The fad is here now.", "The Dr. Bead is here now."]
    first, second = prose.translate(parts)
    assert prose.translate(f"{parts[0]} {parts[1]}\n\n{parts[0]}") == f"{first} {second}\n\n{first}"
    assert prose.translate(" ".join(parts), split_sentences=False) != f"{first} {second}"
    assert prose.translate(["hi", "", "  ", "-"])[1:] == ["", "", "-"]
    assert prose.translate(f"{parts[0]} " * 400).count(first) == 400  # the limit is for each sentence
    assert translator.model.config.split_sentences is False


def test_a_typed_line_is_answered_before_the_next_comes(trained):
    controller, terminal = pty.openpty()
    with subprocess.Popen([POSTNORM, "translate", trained], stdin=terminal, stdout=subprocess.PIPE) as process:
        try:
            for word in (b"face\n", b"bad\n"):
                os.write(controller, word)
                assert select.select([process.stdout], [], [], 120)[0]
                assert process.stdout.readline() == word.upper()
            os.write(controller, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(controller)
            os.close(terminal)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_leaves_the_earlier_output(trained, tmp_path, signal_number):
    output = tmp_path / "out.txt"
    output.write_text("earlier\n")
    with subprocess.Popen([POSTNORM, "translate", trained, "--output", output], stdin=subprocess.PIPE) as process:
        process.stdin.write(b"face\n")
        process.stdin.flush()
        deadline = time.monotonic() + 120
        while not any(b"FACE" in path.read_bytes() for path in tmp_path.iterdir()):
            assert time.monotonic() < deadline and process.poll() is None
            time.sleep(0.1)
        process.send_signal(signal_number)
        assert process.wait(30) != 0
    assert output.read_text() == "earlier\n"
    assert signal_number == signal.SIGKILL or list(tmp_path.iterdir()) == [output]


def test_output_to_an_open_descriptor_keeps_its_earlier_lines(command, trained, tmp_path):
    source, log = tmp_path / "in.txt", tmp_path / "log"
    source.write_text("face\n")
    log.write_text("earlier\n")
    with log.open("a") as file:
        arguments = ["translate", trained, "--input", source, "--output"]
        subprocess.run([POSTNORM, *arguments, "/dev/stdout"], stdout=file, check=True)
        assert command(*arguments, f"/dev/fd/{file.fileno()}")[0] == 0
    assert log.read_text() == "earlier\nFACE\nFACE\n"
    assert command(*arguments, os.devnull)[:2] == (0, "")


def test_the_pipeline_obeys_its_keywords(trained):
    pipe = pipeline("postnorm-translation", str(trained), trust_remote_code=True)
    assert pipe("face", max_new_tokens=2) == pipe("face", stop_strings="A", num_beams=1) == {"translation_text": "FA"}
    results = pipe(["face", "bad"], return_dict_in_generate=True, output_scores=True, num_beams=2, batch_size=2)
    assert [pipe.tokenizer.decode(row["translation_token_ids"], True) for row in results] == ["FACE", "BAD"]
    assert all(-1 < row["score"] < 0 for row in results)
    pipe.tokenizer.model_max_length = 4
    with pytest.raises(ValueError, match="5 tokens, and the limit is 4"):
        pipe("face")
    assert pipe("face", truncation=True) == {"translation_text": "FAC"}


def test_the_pipeline_runs_with_the_package_and_without(trained):
    expected = [{"translation_text": "FACE"}, {"translation_text": ""}, {"translation_text": "BAD"}]
    pipe = pipeline("postnorm-translation", str(trained), trust_remote_code=True)
    assert pipe(["face", " ", "bad"], batch_size=2) == expected
    code = f"""
from transformers import pipeline
print(pipeline("postnorm-translation", {str(trained)!r}, trust_remote_code=True)(["face", " ", "bad"]))"""
    assert run_without_postnorm(code).splitlines()[-1] == str(expected)
