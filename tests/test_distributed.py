"""Two CPU processes on loopback."""

import json
import os
import shutil
import socket
import sys

import pytest
from helpers import QUICK, ROOT, assert_same_weights, format_flags, make_capital_pairs, run_program, write_pairs

from postnorm import train

pytestmark = pytest.mark.slow

PAIRS = make_capital_pairs(200)
CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def run_torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc_per_node", 2, "--master_addr", "127.0.0.1", "--master_port", port]
    return run_program(sys.executable, "-m", "torch.distributed.run", *launch, *arguments, env=os.environ | CPU_ONLY)


def train_on_two_processes(tmp_path, name, settings, program=("-m", "postnorm", "train")):
    settings = {name: value for name, value in settings.items() if name != "use_cpu"}  # the launch is corrected
    pairs = write_pairs(tmp_path / "pairs.tsv", PAIRS)
    run_torchrun(*program, "--train", pairs, "--output_dir", tmp_path / name, *format_flags(settings))


def test_two_processes_give_the_gradients_of_one(tmp_path):
    settings = {name: value for name, value in QUICK.items() if name != "batch_tokens"}
    settings |= {"per_device_train_batch_size": 30, "max_steps": 5, "dropout": 0, "optim": "sgd", "learning_rate": 0.5}
    settings |= {"eval_strategy": "no", "activation_dropout": 0, "attention_dropout": 0}
    train_on_two_processes(tmp_path, "two", settings, [ROOT / "scripts/train.py"])
    train(PAIRS, tmp_path / "one", gradient_accumulation_steps=2, **settings)
    assert_same_weights(tmp_path / "one", tmp_path / "two", atol=1e-5, rtol=0)


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "soap"])
def test_two_processes_resume_exactly_from_the_middle_of_epoch_2(optim, tmp_path):
    settings = QUICK | {"max_steps": 12, "eval_steps": 4, "dropout": 0.2, "save_steps": 7, "optim": optim}
    train_on_two_processes(tmp_path, "uninterrupted", settings)
    assert 1 < json.loads((tmp_path / "uninterrupted/checkpoint-7/trainer_state.json").read_text())["epoch"] < 2
    shutil.move(tmp_path / "uninterrupted/checkpoint-7", tmp_path / "checkpoint-7")
    train_on_two_processes(tmp_path, "resumed", settings | {"resume_from_checkpoint": tmp_path / "checkpoint-7"})
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_two_processes_agree_on_the_steps_that_fit_the_time(tmp_path):
    settings = {name: value for name, value in QUICK.items() if name != "max_steps"}
    train_on_two_processes(tmp_path, "m", settings | {"max_minutes": 0.1})
    assert (tmp_path / "m/config.json").exists()


def test_the_script_runs_under_accelerate_launch(tmp_path):
    pairs = write_pairs(tmp_path / "pairs.tsv", PAIRS)
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--cpu", ROOT / "scripts/train.py"]
    run_program(*launch, "--train", pairs, "--output_dir", tmp_path / "m", *format_flags(QUICK))
    assert (tmp_path / "m/config.json").exists()


def test_five_examples_on_two_processes_give_five_results_in_order(trained, tmp_path):
    (tmp_path / "predict.py").write_text(f"""
from transformers import Seq2SeqTrainingArguments
from postnorm import PostNormTrainer
from postnorm import Translator

loaded = Translator.from_pretrained({str(trained)!r})
examples = [dict(loaded.tokenizer(word, text_target=word.upper())) for word in ["face", "ab", "bad", "hedge", "cab"]]
args = Seq2SeqTrainingArguments({str(tmp_path)!r}, predict_with_generate=True, per_device_eval_batch_size=2)
trainer = PostNormTrainer(loaded.model, args, processing_class=loaded.tokenizer)
predictions = trainer.predict(examples).predictions
if trainer.is_world_process_zero():
    print(*loaded.tokenizer.decode(predictions, skip_special_tokens=True))
""")
    assert run_torchrun(tmp_path / "predict.py").split() == ["FACE", "AB", "BAD", "HEDGE", "CAB"]
