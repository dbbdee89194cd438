"""Pushing and pulling through the real clients, against the loopback mock."""

import json
import os
import re
import shutil

import datasets
import pytest
from helpers import (
    QUICK,
    ROOT,
    format_flags,
    make_capital_pairs,
    make_examples,
    make_model,
    run_without_postnorm,
    write_pairs,
)
from huggingface_hub import ModelCard
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

from postnorm import PostNormError, PostNormTrainer, PostNormTrainingArguments, SoundmarkBuilder, Translator, train
from postnorm.hub import push_directory

SENTENCES = [(f"The secret number {n} is kept here.", f"Die geheime Zahl {n} liegt hier.") for n in range(60)]
CODE_FILES = {path.name for path in (ROOT / "modeling").glob("[!_]*.py")} | {"tokenization_postnorm.py"}
MODEL_FILES = CODE_FILES | {
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
}


def assert_nothing_private(files, tmp_path):
    for secret in (
        os.environ["HF_TOKEN"],
        "hf_given",
        os.environ["HF_HOME"],
        str(tmp_path),
        str(ROOT),
        "secret number",
    ):
        assert not [name for name, content in files.items() if secret.encode() in content]


def test_train_pushes_the_model_and_its_card_and_nothing_private(command, hub, tmp_path):
    pairs = write_pairs(tmp_path / "pairs.tsv", [("en", "de"), *SENTENCES])
    push = ["--push_to_hub", "--hub_model_id", "user/secrets", "--hub_token", "hf_given", "--hub_private_repo"]
    push += ["--license", "CC-BY-4.0"]
    code, _, err = command(
        "train", "--train", pairs, "--output_dir", tmp_path / "m", *format_flags(QUICK), "--save_steps", 5, *push
    )
    assert code == 0, err
    files = hub.get_files("user/secrets")
    assert set(files) == MODEL_FILES | {"README.md", "recipe.yaml"}
    assert hub.private["user/secrets"]
    assert_nothing_private(files, tmp_path)

    card = ModelCard(files["README.md"].decode())
    card.validate()
    assert (card.data.language, card.data.pipeline_tag) == (["en", "de"], "translation")
    assert files["recipe.yaml"].decode() in card.text
    assert "54 training pairs" in card.text
    assert f"| chrF | {re.findall(r'chrf ([0-9.]+)', err)[-1]} |" in card.text
    assert card.text.count("<!--") == 1
    assert "# `user/secrets`" in card.text
    assert 'from_pretrained("user/secrets").translate(["The library is closed today."])' in card.text
    assert (card.data.license, card.data.model_name) == ("cc-by-4.0", "user/secrets")
    assert {result.metric_type for result in card.data.eval_results} >= {"bleu", "chrf"}


def test_a_pushed_model_loads_with_and_without_the_package(hub, trained, tmp_path):
    Translator.from_pretrained(trained).push_to_hub("user/capitals")
    assert set(hub.get_files("user/capitals")) == MODEL_FILES | {"README.md", "recipe.yaml", "target_tokenizer.json"}
    assert_nothing_private(hub.get_files("user/capitals"), trained)
    assert Translator.from_pretrained("user/capitals", revision="main").translate(["face"]) == ["FACE"]
    assert AutoModelForSeq2SeqLM.from_pretrained("user/capitals").__module__.startswith("postnorm.")
    assert AutoTokenizer.from_pretrained("user/capitals").__module__.startswith("postnorm.")

    usage = re.findall(r"```python\n(.*?)```", hub.get_files("user/capitals")["README.md"].decode(), re.DOTALL)[1]
    assert run_without_postnorm(usage, cwd=tmp_path).strip() == "['ABCD']"


def test_the_model_and_the_tokenizer_push_on_their_own(hub, trained):
    AutoModelForSeq2SeqLM.from_pretrained(trained).push_to_hub("user/parts")
    AutoTokenizer.from_pretrained(trained).push_to_hub("user/parts")
    assert set(hub.get_files("user/parts")) == MODEL_FILES | {"README.md", "target_tokenizer.json"}
    assert_nothing_private(hub.get_files("user/parts"), trained)
    assert Translator.from_pretrained("user/parts").translate("bad") == "BAD"


def test_the_trainer_pushes_no_pickle_and_no_stray_file(hub, trained, tmp_path):
    (tmp_path / "corpus.tsv").write_text("secret number")
    options = {
        "push_to_hub": True,
        "hub_model_id": "user/own",
        "hub_token": "hf_given",
        "max_steps": 2,
        "save_steps": 1,
    }
    args, tokenizer = PostNormTrainingArguments(str(tmp_path), **options), AutoTokenizer.from_pretrained(trained)
    trainer = PostNormTrainer(make_model(), args, train_dataset=make_examples([(3, 3)]), processing_class=tokenizer)
    trainer.train()
    trainer.push_to_hub()
    assert set(hub.get_files("user/own")) == MODEL_FILES | {"README.md", "target_tokenizer.json"}
    assert_nothing_private(hub.get_files("user/own"), tmp_path)


def test_the_data_set_is_pushed_pulled_and_trained_on_by_name(command, tmp_path):
    data = SoundmarkBuilder(num_examples=100).load()
    data.push_to_hub("user/soundmarks")
    pulled = datasets.load_dataset("user/soundmarks")
    assert {name: split.to_list() for name, split in pulled.items()} == {
        name: split.to_list() for name, split in data.items()
    }
    train("user/soundmarks", tmp_path / "m", "user/soundmarks", **QUICK)
    assert json.loads(command("evaluate", tmp_path / "m", "--test", "user/soundmarks", "--json")[1])["pairs"] == 20


def test_an_unknown_name_gets_a_message(tmp_path):
    with pytest.raises(PostNormError, match="neither a model directory nor"):
        Translator.from_pretrained("user/absent")
    with pytest.raises(PostNormError, match="user/absent"):
        train("user/absent", tmp_path / "m")


def test_users_text_stays_text_in_the_card(tmp_path):
    column = "x\n```\n<script>"
    data = datasets.Dataset.from_list([{column: source, "b": target} for source, target in make_capital_pairs(40)])
    directory = train(data, tmp_path / '<img src=x> "`', source_column=column, **QUICK).output_dir
    card = (directory / "README.md").read_text(encoding="utf-8")
    assert "<img" not in card
    assert "<script>" in re.search(r"^````yaml\n(.*?)^````$", card, re.DOTALL | re.MULTILINE)[1]


def build_trainer(trained, directory, **options):
    args = PostNormTrainingArguments(str(directory), use_cpu=True, **options)
    return PostNormTrainer(make_model(), args, processing_class=AutoTokenizer.from_pretrained(trained))


def push_with_trainer(trained, directory, repo_id):
    build_trainer(trained, directory, hub_model_id=repo_id).push_to_hub(private=True)


def push_with_trainer_arguments(trained, directory, repo_id):
    build_trainer(trained, directory, hub_model_id=repo_id, push_to_hub=True, hub_private_repo=True).push_to_hub()


def push_with_train(trained, directory, repo_id):
    train(make_capital_pairs(40), directory, push_to_hub=True, hub_model_id=repo_id, hub_private_repo=True, **QUICK)


def push_with_method(load):
    return lambda trained, directory, repo_id: load(trained).push_to_hub(repo_id, private=True)


def push_while_saving(load):
    def push(trained, directory, repo_id):
        load(trained).save_pretrained(str(directory), push_to_hub=True, repo_id=repo_id, private=True)

    return push


PARTS = {"model": AutoModelForSeq2SeqLM, "tokenizer": AutoTokenizer, "config": AutoConfig}
PRIVATE_PUSHES = {
    "train": push_with_train,
    "trainer": push_with_trainer,
    "trainer-arguments": push_with_trainer_arguments,
    "translator": push_with_method(Translator.from_pretrained),
    "pipeline": push_with_method(lambda path: pipeline("postnorm-translation", str(path), trust_remote_code=True)),
    "dataset": push_with_method(lambda path: SoundmarkBuilder(num_examples=10).load()),
    **{name: push_with_method(part.from_pretrained) for name, part in PARTS.items()},
    **{f"{name}-saving": push_while_saving(part.from_pretrained) for name, part in PARTS.items()},
}


@pytest.mark.parametrize("name", PRIVATE_PUSHES)
def test_a_private_push_refuses_a_public_repository_and_creates_a_private_one(name, hub, trained, tmp_path, capsys):
    kind, public_id, new_id = "dataset" if name == "dataset" else "model", f"user/public-{name}", f"user/new-{name}"
    hub.repos[kind, public_id], hub.private[public_id] = {}, False
    capsys.readouterr()
    with pytest.raises(ValueError, match="exists and is public"):
        PRIVATE_PUSHES[name](trained, tmp_path / "refused", public_id)
    assert hub.get_files(public_id, kind) == {}
    assert "Training:" not in capsys.readouterr().err

    PRIVATE_PUSHES[name](trained, tmp_path / "accepted", new_id)
    assert hub.private[new_id]
    assert hub.get_files(new_id, kind)


def edit_card(hub, repo_id):
    card = ModelCard(hub.get_files(repo_id)["README.md"].decode())
    card.data.license, card.data.tags = "mit", [*card.data.tags, "capitals"]
    card.text = card.text.replace("## Usage", "Made for our newsroom.\n\n## Usage") + "\n## Contact\n\nWrite to us.\n"
    hub.get_files(repo_id)["README.md"] = card.content.encode()


@pytest.mark.parametrize("name", ["train", "trainer", "translator", "model", "tokenizer"])
def test_a_second_push_keeps_the_owners_edits(name, hub, trained, tmp_path):
    repo_id = f"user/edited-{name}"
    Translator.from_pretrained(trained).push_to_hub(repo_id, private=True)
    edit_card(hub, repo_id)
    PRIVATE_PUSHES[name](trained, tmp_path / "second", repo_id)
    card = ModelCard(hub.get_files(repo_id)["README.md"].decode())
    assert (card.data.license, card.data.tags[-1]) == ("mit", "capitals")
    assert "Made for our newsroom.\n\n## Usage" in card.text
    assert "## Contact\n\nWrite to us." in card.text
    assert card.text.count("A sequence-to-sequence Transformer") == card.text.count("updates in float32") == 1
    assert ("400 updates" in card.text) == (name not in ("train", "trainer"))


def test_edits_survive_a_pull_a_push_and_a_new_model(hub, trained, tmp_path):
    Translator.from_pretrained(trained).push_to_hub("user/original", private=True)
    edit_card(hub, "user/original")
    Translator.from_pretrained("user/original").push_to_hub("user/copy", private=True)
    push_with_trainer(trained, tmp_path, "user/copy")
    card = hub.get_files("user/copy")["README.md"].decode()
    assert card.count("Made for our newsroom.") == card.count("license: mit") == 1
    assert "user/original" not in card
    assert "recipe.yaml" not in hub.get_files("user/copy")


def test_a_fine_tuned_model_names_its_base_and_inherits_the_licence(hub, trained, tmp_path):
    Translator.from_pretrained(trained).push_to_hub("user/base", license="cc-by-sa-4.0")
    directory = train(
        make_capital_pairs(40), tmp_path / "tuned", init_from="user/base", max_steps=2, use_cpu=True
    ).output_dir
    card = ModelCard.load(directory / "README.md")
    assert (card.data.base_model, card.data.license) == ("user/base", "cc-by-sa-4.0")
    assert "tuned" not in card.content


def test_other_files_in_the_model_directory_are_not_uploaded(hub, trained, tmp_path):
    directory = shutil.copytree(trained, tmp_path / "model")
    for name in ("dropped_pairs.jsonl", "prepare.py", "corpus.json"):
        (directory / name).write_text("secret number")
    push_directory(directory, "user/filtered")
    assert set(hub.get_files("user/filtered")) == MODEL_FILES | {"README.md", "recipe.yaml", "target_tokenizer.json"}


@pytest.mark.parametrize(
    ("status", "error_code", "expected"),
    [(403, "", "403 Forbidden: Storage quota exceeded"), (401, "", "hf auth login"), (403, "GatedRepo", "is gated")],
)
@pytest.mark.parametrize("subcommand", ["translate", "convert"])
def test_a_refused_download_gives_the_hubs_reason(status, error_code, expected, subcommand, hub, command, tmp_path):
    hub.refusals["user/refused"] = status, "Storage quota exceeded", error_code
    options = ["--output_dir", tmp_path / "out"] if subcommand == "convert" else []
    code, _, err = command(subcommand, "user/refused", *options)
    assert (code, len(err.splitlines())) == (1, 1)
    assert expected in err
    assert "connect" not in err
