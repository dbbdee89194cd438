"""Whatever stops a run, the same command ends with the weights of an uninterrupted one."""

import contextlib
import io
import itertools
import math
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from helpers import QUICK, assert_same_weights, format_flags, make_capital_pairs, write_pairs

from postnorm import PostNormError, PostNormTrainer, Translator, train
from postnorm.training.trainer import callbacks

PAIRS = make_capital_pairs(200)  # 9 batches an epoch
SETTINGS = QUICK | {"max_steps": 30, "eval_steps": 4, "dropout": 0.2, "average_window": 0.5}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return train(PAIRS, tmp_path_factory.mktemp("uninterrupted") / "m", **SETTINGS).output_dir


@contextlib.contextmanager
def run_before_step(step, action):
    def training_step(self, *args):
        if self.state.global_step + 1 == step:
            action()
        return original(self, *args)

    original = PostNormTrainer.training_step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PostNormTrainer, "training_step", training_step)
        yield


def interrupt_training(directory, step, **settings):
    with run_before_step(step, lambda: signal.raise_signal(signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        train(PAIRS, directory, **(SETTINGS | settings))


def test_soap_resumes_exactly_before_at_and_after_a_basis_update(uninterrupted, tmp_path):
    reference = train(PAIRS, tmp_path / "reference", optim="soap", **SETTINGS)
    for step in (3, 19, 20, 21):
        interrupt_training(tmp_path / "m", step, optim="soap")
    train(PAIRS, tmp_path / "m", optim="soap", **SETTINGS)
    assert_same_weights(reference.output_dir, tmp_path / "m")
    with pytest.raises(AssertionError):
        assert_same_weights(reference.output_dir, uninterrupted)


def test_ctrl_c_saves_that_very_step_and_the_run_resumes_exactly(uninterrupted, tmp_path):
    for step in (1, 8, 9, 10, 13, 29, 30):
        interrupt_training(tmp_path / "m", step)
        assert (tmp_path / f"m/checkpoint-{step}").is_dir()
    train(PAIRS, tmp_path / "m", **SETTINGS)
    assert_same_weights(uninterrupted, tmp_path / "m")


@pytest.mark.parametrize(
    "settings", [{"gradient_accumulation_steps": 2}, {"patience": 1, "learning_rate": 0.3}], ids=str
)
def test_accumulation_and_early_stopping_resume_exactly(settings, tmp_path):
    reference = train(PAIRS, tmp_path / "reference", **(SETTINGS | settings))
    assert (reference.steps < 30) == ("patience" in settings)
    interrupt_training(tmp_path / "m", 7, **settings)
    assert train(PAIRS, tmp_path / "m", **(SETTINGS | settings)).steps == reference.steps
    assert_same_weights(tmp_path / "reference", tmp_path / "m")


def test_the_command_resumes_and_a_named_checkpoint_resumes_elsewhere(command, uninterrupted, tmp_path):
    arguments = [
        "train",
        "--train",
        write_pairs(tmp_path / "pairs.tsv", PAIRS),
        *format_flags(SETTINGS),
        "--output_dir",
    ]
    with run_before_step(13, lambda: signal.raise_signal(signal.SIGTERM)):
        code, _, err = command(*arguments, tmp_path / "m")
    assert code == 130
    assert "same command" in err
    assert command(*arguments, tmp_path / "other", "--resume_from_checkpoint", tmp_path / "m/checkpoint-13")[0] == 0
    assert "Resuming" in command(*arguments, tmp_path / "m", "--logging_steps", 3)[2]
    assert_same_weights(uninterrupted, tmp_path / "other")
    assert_same_weights(uninterrupted, tmp_path / "m")


@pytest.mark.parametrize("settings", [{}, {"patience": 1, "learning_rate": 0.3}], ids=str)
def test_a_signal_aborts_any_validation_and_the_resumed_run_repeats_it(settings, tmp_path, monkeypatch):
    def search_and_signal(*args, **options):
        if next(call_numbers) % 2:
            signal.raise_signal(signal.SIGTERM)
            pytest.fail("the search continued after the signal")
        return search_ids(*args, **options)

    settings = SETTINGS | {"max_steps": 14} | settings
    reference = train(PAIRS, tmp_path / "reference", **settings)
    search_ids, call_numbers, checkpoints = Translator.search_ids, itertools.count(1), set()
    with monkeypatch.context() as patch:
        patch.setattr(Translator, "search_ids", search_and_signal)
        for _ in range(math.ceil(reference.steps / 4) + 1):  # each run completes one validation; the last is final
            with pytest.raises(KeyboardInterrupt):
                train(PAIRS, tmp_path / "m", **settings)
            checkpoints |= {path.name for path in (tmp_path / "m").iterdir() if path.is_dir()}
    assert checkpoints == {f"checkpoint-{step}" for step in (*range(4, reference.steps, 4), reference.steps)}
    resumed = train(PAIRS, tmp_path / "m", **settings)
    assert (resumed.steps, resumed.scores) == (reference.steps, reference.scores)
    assert_same_weights(tmp_path / "reference", tmp_path / "m")


def test_a_closed_stderr_stops_the_run_with_a_checkpoint(tmp_path, monkeypatch):
    class ClosedPipe(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    with run_before_step(2, lambda: monkeypatch.setattr(sys, "stderr", ClosedPipe())), pytest.raises(BrokenPipeError):
        train(PAIRS, tmp_path / "m", **SETTINGS)
    assert len(list((tmp_path / "m").glob("checkpoint-*/run.json"))) == 1


def test_files_added_to_a_stopped_run_survive_and_are_not_pushed(uninterrupted, tmp_path, monkeypatch):
    def read_card(directory, *args, **options):
        pushed_cards.append((directory / "README.md").read_text(encoding="utf-8"))
        return SimpleNamespace(commit_url="")

    pushed_cards = []
    monkeypatch.setattr("postnorm.training.artifacts.final_model.push_directory", read_card)
    interrupt_training(tmp_path / "m", 3)
    shutil.copytree(tmp_path / "m/checkpoint-3", tmp_path / "m/checkpoint-3-backup")
    (tmp_path / "m/checkpoint-backup").mkdir()
    for name in ("checkpoint-backup/notes", "checkpoint-notes.txt", "README.md", "tokenizer.json"):
        (tmp_path / "m" / name).write_text("my notes")
    train(PAIRS, tmp_path / "m", push_to_hub=True, hub_model_id="user/notes", **SETTINGS)
    for name in ("checkpoint-backup/notes", "checkpoint-notes.txt", "README.md", "tokenizer.json.backup"):
        assert (tmp_path / "m" / name).read_text() == "my notes"
    assert (tmp_path / "m/checkpoint-3-backup/run.json").exists()
    assert not (tmp_path / "m/checkpoint-3").exists()
    assert pushed_cards == [(tmp_path / "m/model_card.md").read_text(encoding="utf-8")]
    assert_same_weights(uninterrupted, tmp_path / "m")


def test_a_full_disk_keeps_the_earlier_checkpoints(uninterrupted, tmp_path, monkeypatch):
    def fail_to_write(state, path, **_):
        with open(path, "wb") as file:  # noqa: PTH123
            file.write(b"half")
        raise RuntimeError("file write failed: No space left on device")

    with run_before_step(12, lambda: monkeypatch.setattr(torch, "save", fail_to_write)):
        with pytest.raises(PostNormError, match="free some space"):
            train(PAIRS, tmp_path / "m", save_steps=5, **SETTINGS)
        monkeypatch.undo()
    assert sorted(path.name for path in (tmp_path / "m").iterdir() if path.is_dir()) == [
        "checkpoint-10",
        "checkpoint-5",
    ]
    train(PAIRS, tmp_path / "m", **SETTINGS)
    assert_same_weights(uninterrupted, tmp_path / "m")


def test_checkpoints_come_on_a_timer(tmp_path, monkeypatch):
    monkeypatch.setattr(callbacks, "SAVE_INTERVAL_SECONDS", 0)
    with run_before_step(3, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        train(PAIRS, tmp_path / "m", **SETTINGS)
    assert (tmp_path / "m/checkpoint-1").is_dir()


def test_changed_data_or_settings_are_refused_by_name(tmp_path):
    interrupt_training(tmp_path / "m", 3)
    with pytest.raises(PostNormError, match="training data changed"):
        train(PAIRS[:-1], tmp_path / "m", **SETTINGS)
    with pytest.raises(PostNormError, match="dropout was 0.2 and is now 0.3"):
        train(PAIRS, tmp_path / "m", **(SETTINGS | {"dropout": 0.3}))
    assert train(PAIRS, tmp_path / "m", recipe=tmp_path / "m/recipe.yaml", use_cpu=True).steps == 30


def test_two_runs_cannot_share_a_directory(tmp_path):
    def start_second_run():
        with pytest.raises(PostNormError, match="another run"):
            train(PAIRS, tmp_path / "m", **SETTINGS)

    with run_before_step(2, start_second_run):
        assert train(PAIRS, tmp_path / "m", **SETTINGS).steps == 30


@pytest.mark.slow
def test_twenty_kills_at_random_moments(tmp_path):
    context = multiprocessing.get_context("forkserver")  # the libraries are imported once, not twenty times
    context.set_forkserver_preload(["postnorm.training.run"])
    settings = SETTINGS | {"max_steps": 900, "eval_steps": 50, "save_steps": 5, "patience": 0}

    def start_run(directory):
        process = context.Process(target=train, args=(PAIRS, directory), kwargs=settings)
        process.start()
        return process

    def wait_until(process, condition):
        while not condition():
            assert process.is_alive()
            time.sleep(0.001)

    def get_latest_step():
        return max((int(path.name.partition("-")[2]) for path in directory.glob("checkpoint-*")), default=0)

    directory, rng, interrupted_save_count = tmp_path / "m", random.Random(0), 0
    for kill in range(20):
        process, before = start_run(directory), get_latest_step()
        if kill % 4:  # every fourth kill may come during the start-up instead
            wait_until(process, lambda before=before: get_latest_step() > before)
        time.sleep(rng.uniform(0, 0.25))
        if kill % 2:
            wait_until(process, lambda: any(directory.glob("_unfinished/*/model.safetensors")))
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        interrupted_save_count += (directory / "_unfinished").exists()
    assert interrupted_save_count >= 5

    for path in (directory, tmp_path / "uninterrupted"):
        process = start_run(path)
        process.join()
        assert process.exitcode == 0
    assert_same_weights(directory, tmp_path / "uninterrupted")
