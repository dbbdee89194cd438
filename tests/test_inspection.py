"""The trace, the page and the figure show the model's own numbers."""

import html
import os
import re
import shutil
import subprocess

import pytest
import torch
from helpers import ROOT, make_model
from torch.testing import assert_close

from postnorm import PostNormError, Translator, inspect, trace, train_tokenizer
from postnorm.inference.alignment import group_words
from postnorm.inspection.shapes import get_token_labels
from postnorm.modeling.layers import compute_sinusoids

MARKUP = "</script><script>window.hacked=1</script> <img src=x> <eos> $\\frac$ 你好 tʰ"
FIELDS = {"encoder": "encoder_attentions", "decoder": "decoder_attentions", "cross": "cross_attentions"}


@pytest.fixture
def translator():
    tokenizer = train_tokenizer([MARKUP, "a b c"], kind="words")
    return Translator(make_model(vocab_size=len(tokenizer), decoder_layers=3, d_v=5), tokenizer)


def run_model(translator, text, target):
    return translator.model(
        **translator.tokenizer([text], text_target=[target], return_tensors="pt"), output_attentions=True
    )


def test_each_traced_value_follows_from_those_before_it(translator):
    result = trace(translator, "a b c", "c b")
    for kind in FIELDS:
        names = ("Q", "K", "V", "scores", "mask", "masked scores", "softmax", "context")
        q, k, v, scores, mask, masked, weights, context = (result.layers(name, kind)[1] for name in names)
        assert_close(scores, q @ k.mT / 8**0.5)
        assert torch.equal(masked, scores.where(mask, torch.finfo().min))
        assert_close(weights, masked.softmax(-1))
        assert_close(context, (weights @ v).transpose(1, 2))
    values = {(step.stack, step.name): step.value for step in result.steps}
    assert_close(values["encoder", "positions"], compute_sinusoids(torch.arange(4), 32).float())
    assert_close(values["output", "probabilities"], run_model(translator, "a b c", "c b").logits.softmax(-1))
    sizes = {"batch": 1, "source": 4, "target": 3, "d_model": 32, "d_ff": 48, "heads": 4, "d_k": 8, "d_v": 5}
    sizes |= {"heads*d_v": 20, "vocabulary": len(translator.tokenizer)}
    for step in result.steps:
        assert step.name == "mask" or list(step.value.shape) == [sizes[axis] for axis in step.axes]


def test_the_trace_sees_a_change_to_the_model_and_leaves_no_hook(translator):
    layer = translator.model.train().model.encoder.layers[0]
    layer.self_attention.q_proj.register_forward_hook(lambda module, inputs, output: 0 * output)
    assert not trace(translator, "a b", "c").layers("scores", "encoder")[0].any()
    assert translator.model.training
    assert not layer.feed_forward._forward_hooks


def test_the_architecture_page_matches_the_trace(command):
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    code, out, _ = command("trace")
    assert code == 0
    assert "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL)) == out


def test_all_layers_and_one_heads_matrices_on_request(command, translator, trained):
    assert "decoder layer 2" not in str(trace(translator))
    assert "decoder layer 2" in trace(translator).format_shapes(all_layers=True)
    out = command("trace", trained, "--text", "bad", "--head", 2)[1]
    before, masked, weights = ([line.split() for line in table.splitlines()[1:]] for table in out.split("\n\n")[1:])
    assert before[0] == [row[0] for row in before[1:]] == ["<bos>", "B", "A", "D"]
    assert masked[1] == [*before[1][:2], *["-3e+38"] * 3]
    assert weights[1] == ["<bos>", "1.00", "0.00", "0.00", "0.00"]
    assert "head must be from 0 to 3" in command("trace", trained, "--head", 4)[2]


def test_the_reports_numbers_are_the_models(translator):
    report, outputs = inspect(translator, MARKUP, "a b c"), run_model(translator, MARKUP, "a b c")
    for kind, field in FIELDS.items():
        weights = report.weights(kind)
        assert_close(weights, torch.cat(outputs[field]))
        assert_close(weights.sum(-1), torch.ones(weights.shape[:-1]))
        assert (report.figure(kind, 1, 2).axes[0].images[0].get_array() == weights[1, 2].numpy()).all()
    assert not report.weights("decoder").triu(1).any()
    assert [choice.token for choice in report.choices] == ["a", "b", "c", "<eos>"]
    assert_close(-torch.tensor([choice.probability for choice in report.choices]).log().mean(), outputs.loss)
    assert all(len({choice.token, *dict(choice.alternatives)}) == 4 for choice in report.choices)


def test_the_page_is_self_contained_and_keeps_text_as_text(translator):
    report = inspect(translator, MARKUP, MARKUP)
    page = report.render_html()
    assert page.count("<script") == page.count("</script") == 1
    assert "<img" not in page
    assert "http://" not in page and "https://" not in page
    assert html.unescape(re.search(r'srcdoc="([^"]*)"', report._repr_html_())[1]) == page


@pytest.mark.parametrize(("name", "start"), [("a.html", b"<!doctype"), ("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF")])
def test_the_command_writes_a_page_or_a_figure(command, trained, name, start, tmp_path):
    assert command("inspect", trained, "face", "--output", tmp_path / name)[:2] == (0, "FACE\n")
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (" ", {}, "empty"),
        ("a " * 300, {}, "301 tokens.*200"),
        ("a", {"layer": 3}, "layer"),
        ("a", {"attention": "x"}, "cross"),
    ],
    ids=["empty", "long", "layer", "attention"],
)
def test_a_mistake_gets_a_message_and_no_file(translator, text, options, message, tmp_path):
    with pytest.raises(PostNormError, match=message):
        inspect(translator, text, "a").save(tmp_path / "a.png", **options)
    assert not list(tmp_path.iterdir())


def test_subwords_are_joined_into_words_for_alignment():
    tokenizer = train_tokenizer(["the cat sat, 我 你"] * 2)
    ids = tokenizer("that café, 我你")["input_ids"]
    assert [word for word, _ in group_words(tokenizer, ids)] == ["that", "café", ",", "我", "你"]
    assert get_token_labels(tokenizer, tokenizer("cats, 我你")["input_ids"]) == ["cat", "·s", ",", "我", "你", "<eos>"]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Glyph")
def test_the_figure_has_a_glyph_for_chinese_and_ipa(translator, tmp_path, caplog):
    if not (shutil.which("fc-list") and subprocess.check_output(["fc-list", ":lang=zh"])) and "CI" not in os.environ:
        pytest.skip("needs a Chinese font")
    inspect(translator, MARKUP, MARKUP).save(tmp_path / "figure.png")
    assert "No installed font" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("in_notebook", [False, True])
def test_the_page_works_in_a_browser(translator, in_notebook, tmp_path):
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium") and "CI" not in os.environ:
        pytest.skip("needs chromium on the PATH")
    report, problems = inspect(translator, MARKUP, "a <eos> 你好"), []
    (tmp_path / "page.html").write_text(
        f"<meta charset=utf-8>{report._repr_html_()}" if in_notebook else report.render_html(), "utf-8"
    )
    with sync_playwright() as playwright:
        offline = [
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline).new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.endswith("page.html") or problems.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        frame = page.frames[-1]

        def get_displayed_weights():
            script = "rows => rows.map(row => [...row.querySelectorAll('td')].map(cell => +cell.dataset.weight))"
            return torch.tensor(frame.locator("#map tbody tr").evaluate_all(script), dtype=torch.float32)

        assert frame.inner_text("#text") == MARKUP
        assert frame.locator("#map tbody th").all_inner_texts()[-2:] == ["你好", "<eos>"]
        assert_close(get_displayed_weights(), report.weights("cross")[2].mean(0))
        for kind in FIELDS:
            frame.select_option("#kind", kind)
            frame.select_option("#layer", "1")
            frame.select_option("#head", "3")
            assert torch.equal(get_displayed_weights(), report.weights(kind)[1, 3])
        frame.click("#heads button:has-text('head 0')")
        assert torch.equal(get_displayed_weights(), report.weights("cross")[1, 0])
        frame.hover("#map td")
        assert f"{report.weights('cross')[1, 0, 0, 0]:.3f}" in frame.inner_text("#readout")
        assert frame.evaluate("window.hacked") is None
    assert problems == []
