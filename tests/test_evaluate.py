"""`postnorm evaluate`: intervals, the paired test, the training overlap and the reports."""

import csv
import json
import os
import random
import shutil
import sys

import pytest
from helpers import make_capital_pairs, make_words, run_program, write_pairs

from postnorm import PostNormError, Translator
from postnorm.evaluation.confusions import count_confusions
from postnorm.evaluation.evaluator import evaluate
from postnorm.evaluation.overlap import record_training_sources
from postnorm.evaluation.scores import build_ratio_statistics, collect_statistics
from postnorm.evaluation.significance import compute_bootstrap_interval, compute_p_value, compute_wilson_interval

MARKUP = "</script><img src=x onerror=window.injected=1><b>"
TEST_PAIRS = [("face", "FACE"), ("bad", "BAT"), ("cab", "CAB"), ("cab", "KAB"), ("head", "=HEAD()")]


@pytest.fixture
def test_file(tmp_path):
    return write_pairs(tmp_path / "test.tsv", [("source", "target"), *TEST_PAIRS])


def generate_outputs(references, error_rate, seed):
    generator = random.Random(seed)
    return [" ".join(word if generator.random() > error_rate else "x" for word in text.split()) for text in references]


@pytest.mark.parametrize("line_count", [45, 700], ids=["one batch", "several batches"])
def test_intervals_and_p_values_equal_those_of_sacrebleus_command(line_count, tmp_path):
    generator, lexicon = random.Random(0), make_words(200)
    references = [" ".join(generator.choices(lexicon, k=generator.randint(4, 12))) for _ in range(line_count)]
    systems = {"baseline": generate_outputs(references, 0.3, 1), "system": generate_outputs(references, 0.29, 2)}
    for name, lines in (systems | {"references": references}).items():
        (tmp_path / name).write_text("\n".join(lines) + "\n")
    baseline, system = (collect_statistics(references, lines, references) for lines in systems.values())

    def run_sacrebleu(*options):
        arguments = ["references", "-m", "bleu", "chrf", "-w", "6", "-f", "json", "-i", *options]
        return json.loads(run_program(sys.executable, "-m", "sacrebleu", *arguments, cwd=tmp_path))

    paired = run_sacrebleu("baseline", "system", "--paired-ar")[1]
    for name, label, expected in zip(
        ["bleu", "chrf"], ["BLEU", "chrF2"], run_sacrebleu("system", "--confidence"), strict=True
    ):
        low, high = compute_bootstrap_interval(system[name])
        assert (high - low) / 2 == pytest.approx(expected["confidence_var"], abs=1e-4)
        assert compute_p_value(system[name], baseline[name]) == pytest.approx(paired[label]["p_value"], abs=5e-4)


@pytest.mark.parametrize(("gain_count", "expected"), [(0, 1), (1, 1), (3, 0.25), (6, 2 / 2**6)])
def test_the_p_value_of_exact_match_is_that_of_the_sign_test(gain_count, expected):
    system, baseline = (
        build_ratio_statistics([(index < count, 1) for index in range(100)]) for count in (50 + gain_count, 50)
    )
    assert compute_p_value(system, baseline) == pytest.approx(expected, rel=0.15)


def test_a_perfect_score_on_few_items_has_a_wide_interval():
    assert compute_wilson_interval(build_ratio_statistics([(1, 1)] * 10)) == pytest.approx((72.25, 100), abs=0.01)


def test_confusions_are_counted_against_the_closest_reference():
    references = [["K AE T"], ["B AE T S"], ["R IY D", "R EH D"], ["OW"]]
    confusions = count_confusions(["K AA T", "B AA T", "R EH D", "OW W"], references)
    assert confusions == [("AE", "AA", 2), ("S", "", 1), ("", "W", 1)]


def test_the_command_reports_intervals_confusions_and_n_best_accuracy(command, trained, test_file):
    scores = json.loads(command("evaluate", trained, "--test", test_file, "--json")[1])
    assert (scores["pairs"], scores["sources"], scores["exact_match"], scores["n_best"]) == (5, 4, 50, 4)
    for name in ("chrf", "exact_match", "token_error_rate", "character_accuracy", "n_best_accuracy"):
        low, high = scores[f"{name}_interval"]
        assert low < scores[name] < high
    assert {"expected": "T", "actual": "D", "occurrences": 1} in scores["confusions"]
    code, out, _ = command("evaluate", trained, "--test", test_file)
    assert code == 0
    assert "exact_match         50.00 (15.00 to 85.00)" in out


def test_n_best_accuracy_counts_a_lower_ranked_output(trained):
    translator = Translator.from_pretrained(trained)
    pairs = [("face", translator.translate("face", n_best=3)[2].text)]
    scores = [evaluate(translator, pairs, n_best=count).to_dict() for count in (2, 3)]
    assert [(score["exact_match"], score["n_best_accuracy"]) for score in scores] == [(0, 0), (0, 100)]


def test_a_model_does_not_differ_from_itself(command, trained, test_file):
    out = command("evaluate", trained, "--test", test_file, "--baseline_model", trained, "--json")[1]
    assert set(json.loads(out)["p_values"].values()) == {1}
    assert json.loads(out)["verdict"].startswith("No difference")


def test_the_verdict_depends_on_the_direction_and_the_test_size(trained):
    good, impaired = Translator.from_pretrained(trained), Translator.from_pretrained(trained)
    impaired.model.generation_config.suppress_tokens += impaired.tokenizer.target.convert_tokens_to_ids(["A"])
    pairs = make_capital_pairs(60, seed=3)
    assert "model is better" in str(evaluate(good, pairs, baseline_model=impaired))
    assert "model is worse" in str(evaluate(impaired, pairs, baseline_model=good))
    assert "No reliable difference" in str(evaluate(good, TEST_PAIRS, baseline_model=impaired))


def test_test_sources_in_the_training_data_are_counted(trained, test_file, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "cache"))
    model = shutil.copytree(trained, tmp_path / "model")
    assert "sources_in_training" not in evaluate(model, test_file).to_dict()
    assert evaluate(model, test_file, train=[("Face", "x"), ("other", "y")]).to_dict()["sources_in_training"] == 1
    record_training_sources(trained, [">>de<< cab", "bad", "other"])
    assert evaluate(model, test_file).is_in_training_data == [False, True, True, True, False]


def test_training_records_its_sources_outside_the_model_directory(trained):
    pairs = [*make_capital_pairs(100), ("abcdefgh", "ABCDEFGH")]
    assert 80 <= evaluate(trained, pairs, num_beams=1).to_dict()["sources_in_training"] <= 100
    assert not list(trained.rglob("*.npy"))


def test_tsv_and_json_lines_hold_each_pair(trained, test_file, tmp_path):
    for name in ("rows.tsv", "rows.jsonl"):
        evaluate(trained, test_file, output=tmp_path / name)
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert [(row["source"], row["reference"]) for row in rows] == TEST_PAIRS
    assert [(row["line"], row["correct"]) for row in rows] == [(2, True), (3, False), (4, True), (5, True), (6, False)]
    assert (rows[0]["output"], rows[0]["chrf"], rows[0]["flags"]) == ("FACE", 100, [])
    with (tmp_path / "rows.tsv").open(newline="") as file:
        table = list(csv.DictReader(file, dialect="excel-tab"))
    assert [float(row["score"]) for row in table] == [row["score"] for row in rows]
    assert table[-1]["reference"] == "'=HEAD()"


def test_an_output_with_an_unknown_symbol_is_flagged(trained):
    assert next(evaluate(trained, [("fa§e", "FACE")]).iterate_rows())["flags"]


@pytest.mark.parametrize(
    ("name", "message"), [("test.tsv", "input files"), ("a.pdf", r"\.html"), ("a/b.tsv", "exists")]
)
def test_an_invalid_output_path_is_refused(name, message, trained, test_file, tmp_path):
    content = test_file.read_text()
    with pytest.raises(PostNormError, match=message):
        evaluate(trained, test_file, output=tmp_path / name)
    assert test_file.read_text() == content


def test_an_error_names_the_line_of_the_test_file(command, trained, tmp_path):
    path = write_pairs(tmp_path / "test.tsv", [("source", "target"), ("bad", ""), ("a", "A"), ("a" * 30, "A")])
    code, _, err = command("evaluate", trained, "--test", path, "--max_length", 20)
    assert code == 1
    assert "test.tsv, line 4 has 31 tokens" in err


def test_swapped_sides_are_refused(trained, tmp_path):
    path = write_pairs(tmp_path / "test.tsv", [pair[::-1] for pair in make_capital_pairs(20)])
    with pytest.raises(PostNormError, match="swapped"):
        evaluate(trained, path)


@pytest.mark.slow
def test_the_command_imports_no_large_library(trained, tmp_path):
    arguments = ["evaluate", str(trained), "--test", str(write_pairs(tmp_path / "test.tsv", TEST_PAIRS))]
    code = (
        f"import sys; from postnorm.scripts import main; main({[*arguments, '--device', 'cpu']}); print(*sys.modules)"
    )
    modules = run_program(sys.executable, "-c", code).splitlines()[-1].split()
    assert "sacrebleu" in modules
    assert not {"torch", "transformers", "datasets", "evaluate"} & set(modules)


@pytest.mark.slow
def test_the_page_sorts_filters_and_marks_10000_rows_in_a_browser(trained, tmp_path):
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium") and "CI" not in os.environ:
        pytest.skip("needs chromium on the PATH")
    pairs = [("bad", "BAT"), (MARKUP, MARKUP), *(make_capital_pairs(2) * 4999)]
    evaluate(trained, pairs, output=tmp_path / "page.html", baseline_model=trained, num_beams=1)
    with sync_playwright() as playwright:
        offline = [
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        page, problems = (
            playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline).new_page(),
            [],
        )
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.endswith("page.html") or problems.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        assert page.inner_text("#status") == "Rows 1 to 100 of 10000"
        assert page.locator("td.source").nth(1).inner_text() == MARKUP
        assert page.locator("#rows tr").first.locator("mark").all_inner_texts() == ["T", "D", "D"]
        page.click("th button:text-is('chrf')")
        assert page.locator("td.source").first.inner_text() == MARKUP
        page.select_option("#filter", "incorrect outputs")
        assert page.inner_text("#status") == "Rows 1 to 2 of 2"
        page.fill("#search", "<img")
        assert page.inner_text("#status") == "Rows 1 to 1 of 1"
        assert page.evaluate("window.injected") is None
    assert problems == []
