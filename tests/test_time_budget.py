"""--max_minutes, on a simulated clock that only training steps advance."""

import json
import signal
from itertools import pairwise
from types import SimpleNamespace

import pytest
import yaml
from helpers import QUICK, assert_same_weights, make_capital_pairs

from postnorm import PostNormTrainer, train
from postnorm.training import run
from postnorm.training.trainer import time_budget

PAIRS = make_capital_pairs(200)
SETTINGS = {name: value for name, value in QUICK.items() if name != "max_steps"} | {"patience": 0, "num_beams": 1}


@pytest.fixture
def clock(monkeypatch):
    """`clock.get_step_seconds(trainer)` is the duration of the next step."""

    def training_step(trainer, *args):
        clock.now += clock.get_step_seconds(trainer)
        return original_step(trainer, *args)

    clock, original_step = SimpleNamespace(now=0.0, monotonic=lambda: clock.now), PostNormTrainer.training_step
    monkeypatch.setattr(PostNormTrainer, "training_step", training_step)
    for module in (run, time_budget):
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.mark.parametrize(("first_seconds", "later_seconds"), [(5, 1), (0.8, 4)], ids=["busy first", "busy later"])
def test_the_run_follows_the_clock_and_its_recipe_repeats_it(first_seconds, later_seconds, clock, tmp_path):
    clock.get_step_seconds = lambda _: first_seconds if clock.now < 60 else later_seconds
    result = train(PAIRS, tmp_path / "timed", max_minutes=3, save_total_limit=1, **SETTINGS)
    assert 160 < clock.now <= 180
    recipe = yaml.safe_load((tmp_path / "timed/recipe.yaml").read_text())
    assert "max_minutes" not in recipe
    assert recipe["max_steps"] == recipe["schedule_revisions"][-1][1] == result.steps
    state = json.loads((tmp_path / f"timed/checkpoint-{result.steps}/trainer_state.json").read_text())
    rates = [entry["learning_rate"] for entry in state["log_history"] if "learning_rate" in entry]
    validation_steps = sorted({entry["step"] for entry in state["log_history"] if "eval_loss" in entry})
    shortest_interval = min(revision[3] for revision in recipe["schedule_revisions"])
    assert all(later - earlier >= shortest_interval for earlier, later in pairwise([0, *validation_steps[:-1]]))
    assert rates[-1] < 0.1 * max(rates)

    clock.get_step_seconds = lambda _: 100
    train(PAIRS, tmp_path / "repeated", recipe=tmp_path / "timed/recipe.yaml", use_cpu=True)
    assert_same_weights(tmp_path / "timed", tmp_path / "repeated")
    shortened = train(PAIRS, tmp_path / "short", recipe=tmp_path / "timed/recipe.yaml", max_steps=3, use_cpu=True)
    assert shortened.steps == 3


def test_a_resumed_run_uses_the_rest_of_its_time_and_equals_an_uninterrupted_one(clock, tmp_path):
    def get_step_seconds(trainer):
        if trainer.state.global_step == 29:
            signal.raise_signal(signal.SIGINT)
        return 3 if trainer.state.global_step < 15 else 1

    clock.get_step_seconds = get_step_seconds
    with pytest.raises(KeyboardInterrupt):
        train(PAIRS, tmp_path / "m", max_minutes=2, **SETTINGS)
    clock.now += 1000
    train(PAIRS, tmp_path / "m", max_minutes=2, **SETTINGS)
    assert 105 < clock.now - 1000 <= 120

    clock.get_step_seconds = lambda _: 1
    train(PAIRS, tmp_path / "repeated", recipe=tmp_path / "m/recipe.yaml", use_cpu=True)
    assert_same_weights(tmp_path / "m", tmp_path / "repeated")


def test_a_step_limit_still_applies(clock, tmp_path):
    clock.get_step_seconds = lambda _: 1
    assert train(PAIRS, tmp_path / "m", max_minutes=1, max_steps=14, **SETTINGS).steps == 14
