import json
import sys

import evaluate
import pytest
from helpers import run_program

from postnorm.evaluation.scores import compute_scores
from postnorm.metrics import Bleu, CharacterAccuracy, Chrf, ExactMatch, TokenErrorRate

REFERENCES = ["The cat sat on the mat.", "A dog ran in the park today.", "We like green tea very much."]
OUTPUTS = [REFERENCES[0], "a dog walked in the park.", "They drink coffee."]


def test_the_modules_combine_without_a_network():
    combined = evaluate.combine([ExactMatch(), CharacterAccuracy(), TokenErrorRate(), Bleu(), Chrf()])
    scores = combined.compute(predictions=OUTPUTS, references=REFERENCES)
    assert scores == compute_scores("abc", OUTPUTS, REFERENCES)
    assert scores["exact_match"] == pytest.approx(100 / 3)
    assert 0 < scores["bleu"] < 100


def test_bleu_and_chrf_equal_sacrebleus_own_command(tmp_path):
    (tmp_path / "references").write_text("\n".join(REFERENCES) + "\n")
    options = ["-m", "bleu", "chrf", "-w", "6", "-f", "json"]
    bleu, chrf = json.loads(
        run_program(sys.executable, "-m", "sacrebleu", tmp_path / "references", *options, input="\n".join(OUTPUTS))
    )
    scores = compute_scores("abc", OUTPUTS, REFERENCES)
    assert (scores["bleu"], scores["chrf"]) == pytest.approx((bleu["score"], chrf["score"]))
    assert scores["bleu_signature"] == bleu["signature"]


@pytest.mark.parametrize(
    ("output", "expected"), [("a b c d", 100), ("a b", 50), ("b c d", 0), ("a x c d e f", 75), ("", 0)]
)
def test_character_accuracy_compares_by_index(output, expected):
    assert CharacterAccuracy().compute(predictions=[output], references=["a b c d"]) == {"character_accuracy": expected}


@pytest.mark.parametrize(
    ("output", "reference", "expected"), [("AA K", "AA K T S", 50), ("kitten", "sitting", 300 / 7)]
)
def test_token_error_rate_counts_tokens_or_else_characters(output, reference, expected):
    assert TokenErrorRate().compute(predictions=[output], references=[reference])["token_error_rate"] == expected


@pytest.mark.parametrize(
    ("text", "tokenizer"),
    [("我用 GPU 训练模型。", "zh"), ("私は猫が好きです。", "char"), ("I said 你 to them.", "13a")],
)
def test_bleu_chooses_its_tokenizer_by_script_and_reports_it(text, tokenizer):
    scores = Bleu().compute(predictions=[text], references=[text])
    assert f"tok:{tokenizer}|" in scores["bleu_signature"]
    assert scores["bleu"] == pytest.approx(100)


def test_a_word_with_two_pronunciations_counts_once_and_either_is_correct():
    scores = compute_scores(["read", "cat", "read"], ["R EH D", "K AA T", "R EH D"], ["R IY D", "K AE T", "R EH D"])
    assert scores["exact_match"] == 50
    assert scores["token_error_rate"] == pytest.approx(100 / 6)
    assert ExactMatch().compute(predictions=["b"], references=[["a", "b"]]) == {"exact_match": 100}
