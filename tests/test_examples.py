"""The commands of the worked examples run, in order, on small files."""

import re
import shlex
from pathlib import Path

import polib
import pytest
from helpers import QUICK, ROOT, format_flags, make_words, write_pairs
from huggingface_hub import ModelCard
from test_convert import SOURCES, write_model, write_sentencepiece

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")


@pytest.fixture
def run_page(command, tmp_path, monkeypatch):
    """Run a page's commands in `tmp_path`, adding `settings` to `train`. Returns the stdout of each."""
    monkeypatch.chdir(tmp_path)

    def run_commands(name, settings):
        blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / name).read_text(encoding="utf-8"), re.DOTALL)
        outputs = []
        for program, *arguments in map(shlex.split, "".join(blocks).splitlines()):
            if program == "python":
                exec(arguments[1], {})
                continue
            code, out, err = command(*arguments, *(format_flags(settings) if arguments[0] == "train" else []))
            assert code == 0, err
            outputs.append(out)
        return outputs

    return run_commands


def write_catalog(name, pairs):
    catalog = polib.POFile()
    catalog.metadata = {"Language": "de", "Content-Type": "text/plain; charset=UTF-8"}
    catalog.extend(polib.POEntry(msgid=source, msgstr=target) for source, target in pairs)
    catalog.save(name)


def test_the_lexicon_example(run_page):
    entries = [(word, " ".join(word.upper())) for word in make_words(120)]
    write_pairs(Path("lexicon.tsv"), entries[:100])
    write_pairs(Path("test.tsv"), entries[100:])
    Path("words.txt").write_text(f"{entries[0][0]}\nabcdefg\n")
    summary = run_page("example-lexicon.md", QUICK)[2]
    for expected in ("exact_match", "token_error_rate", "n_best_accuracy", "sources_in_training 0", "common errors"):
        assert expected in summary
    assert Path("pronunciations.txt").read_text().splitlines()[0] == entries[0][1]
    assert [line[0] for line in Path("candidates.tsv").read_text().splitlines()] == list("111222")


def test_the_catalogue_example(run_page):
    pairs = [
        (f"Could not open the {word} file %s.", f"Die Datei %s von {word} ist nicht da.") for word in make_words(110)
    ]
    write_catalog("translated.po", pairs[:100])
    write_catalog("held-out.po", pairs[100:])
    write_catalog("de.po", [("Quit", "Beenden"), (pairs[0][0], ""), ("Could not open the table %s.", "")])
    write_pairs(Path("glossary.tsv"), [("table", "Tabelle"), ("server", "Server")])
    run_page("example-catalogue.md", QUICK)
    existing, remembered, new = polib.pofile("de.po")
    assert (existing.msgstr, existing.fuzzy, remembered.msgstr) == ("Beenden", False, pairs[0][1])
    assert (new.fuzzy, new.msgstr.count("%s"), "Tabelle" in new.msgstr, "postnorm:" in new.tcomment) == (
        True,
        1,
        True,
        True,
    )


def test_the_fine_tuning_example(run_page, hub, tmp_path_factory):
    directory = tmp_path_factory.mktemp("marian")
    write_model(directory, write_sentencepiece(directory))
    (directory / "vocab.json").write_text((directory / "vocab.json").read_text().replace(">>fra<<", "q"))  # no tags
    (directory / "README.md").write_text("---\nlicense: cc-by-4.0\n---\n")
    hub.repos["model", "Helsinki-NLP/opus-mt-en-de"] = {path.name: path.read_bytes() for path in directory.iterdir()}
    pairs = [("en", "de"), *((source, source.replace("e", "x")) for source in SOURCES)]
    write_pairs(Path("domain.tsv"), pairs[:100])
    write_pairs(Path("test.tsv"), [pairs[0], *pairs[100:110]])
    Path("input.txt").write_text(f"{SOURCES[0]}\n")
    *_, summary, translation = run_page("example-fine-tuning.md", {"max_steps": 4, "use_cpu": True, "bf16": False})
    assert re.match("No (reliable )?difference|The model is", summary.splitlines()[-1])
    assert len(translation.splitlines()) == 1
    card = ModelCard(hub.get_files("you/tuned")["README.md"].decode()).data
    assert (card.base_model, card.license, hub.private["you/tuned"]) == (
        "Helsinki-NLP/opus-mt-en-de",
        "cc-by-4.0",
        True,
    )
