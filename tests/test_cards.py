"""Merging a newly generated card with the published one."""

import pytest
from helpers import ROOT, make_model
from huggingface_hub import ModelCard, ModelCardData

from postnorm import PostNormError, train_tokenizer
from postnorm.cards.document import TRANSFORMERS_DESCRIPTION, Card
from postnorm.cards.rendering import build_card
from postnorm.cards.usage import build_example_input
from postnorm.tokenization.language_tags import add_language_tags


def generate_card(bleu, **options):
    return build_card(make_model(), None, scores={"bleu": bleu}, **options).rename_model("user/model")


@pytest.fixture
def merge_into(tmp_path):
    def merge_text(published_text, card=None):
        (tmp_path / "README.md").write_text(published_text, encoding="utf-8")
        return (card or generate_card(22.22)).merge_edits(Card.load(tmp_path / "README.md")).format_markdown()

    return merge_text


def test_an_unedited_card_is_replaced_and_a_repeated_push_changes_nothing(merge_into):
    merged = merge_into(generate_card(11.11).format_markdown())
    assert merged == generate_card(22.22).format_markdown() == merge_into(merged)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# `user/model`", "# Our own title"),
        ("## Limits", "---\n\nFirst note.\n\n---\n\n```sh\na\n\nb\n```\n\n## Limits"),
        ("- It can be fluent", "- It dislikes poetry.\n- It can be fluent"),
        ("## Data\n\nThe data was not recorded.", "## Data\n\nOur own corpus."),
        ("## Architecture\n\n", ""),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_an_edit_survives_two_updates_while_the_scores_change(old, new, line_end, merge_into):
    published = generate_card(11.11).format_markdown()
    assert old in published
    merged = merge_into(merge_into(published.replace(old, new).replace("\n", line_end)), generate_card(33.33))
    assert merged == generate_card(33.33).format_markdown().replace(old, new)


def test_a_licence_that_the_owner_set_overrides_a_generated_one(merge_into, caplog):
    published = generate_card(1, license="mit").format_markdown()
    assert "license: mit" in merge_into(published)
    assert "license: apache-2.0" in merge_into(published, generate_card(2, license="Apache 2.0"))
    assert "license: gpl" in merge_into(published.replace(": mit", ": gpl"), generate_card(2, license="apache-2.0"))
    assert "keeps license: gpl" in caplog.text
    with pytest.raises(PostNormError, match="license must be"):
        generate_card(1, license="mit\nbase_model: x")


def test_a_handwritten_card_is_kept_whole(merge_into):
    merged = merge_into("---\nlicense: mit\ndatasets: lab/corpus\n---\n# Mine\n\nMy text.\n")
    assert "# Mine\n\nMy text.\n\n# `user/model`" in merged
    assert (ModelCard(merged).data.license, ModelCard(merged).data.datasets) == ("mit", ["lab/corpus"])


def test_transformers_placeholder_card_is_replaced(merge_into):
    template = ModelCard.from_template(ModelCardData(), model_description=TRANSFORMERS_DESCRIPTION)
    merged = merge_into(f"{template.content}\n\nMy text.\n")
    assert "My text." in merged
    assert "More Information Needed" not in merged


def test_a_card_from_release_0_3_is_updated(merge_into):
    merged = merge_into((ROOT / "tests/card_0_3_0.md").read_text(encoding="utf-8") + "\nMy text.\n")
    assert ModelCard(merged).text == ModelCard(generate_card(22.22).format_markdown()).text.replace(
        "<!--", "My text.\n\n<!--"
    )


def test_an_edited_metadata_value_survives(merge_into):
    published = generate_card(1).format_markdown().replace("pipeline_tag: translation", "pipeline_tag: other")
    assert ModelCard(merge_into(merge_into(published))).data.pipeline_tag == "other"


@pytest.mark.parametrize(
    ("kind", "language", "expected"),
    [("characters", None, "cers"), ("words", None, "secret set"), ("subwords", "deu", "Die Bibliothek ist heute")],
)
def test_the_example_suits_the_model(kind, language, expected):
    tokenizer, config = train_tokenizer(["set secret"], kind=kind), make_model(source_lang=language).config
    assert build_example_input(config, tokenizer).startswith(expected)
    add_language_tags(tokenizer, ["fr"])
    assert build_example_input(config, tokenizer).startswith(f">>fr<< {expected}")


def test_the_example_has_each_source_field():
    fields = ["text", "tags"]
    tokenizer = train_tokenizer(["ab\tN;PL"], kind="characters", source_fields=fields)
    assert build_example_input(make_model(source_fields=fields).config, tokenizer) == "ab\tN"
