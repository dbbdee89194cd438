"""Marian checkpoints, built here in OPUS-MT's layout, against transformers' own Marian."""

import io
import json
import random
import shutil
import sys

import pytest
import sentencepiece
import torch
from full_disk import limit_file_size
from helpers import format_flags, make_words, write_pairs
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, MarianConfig, MarianMTModel, MarianTokenizer, TokenizersBackend

import postnorm
from postnorm import PostNormError, Translator
from postnorm.inference.alignment import group_words
from postnorm.inspection.shapes import get_token_labels
from postnorm.loading import load_model
from postnorm.tokenization import extend_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")


def generate_sentences(letters, count=300):
    rng, lexicon = random.Random(0), make_words(80, letters=letters, lengths=(1, 6))
    return [" ".join(rng.choices(lexicon, k=rng.randint(1, 6))) + "." for _ in range(count)]


SOURCES, TARGETS = generate_sentences("abcdefgh"), generate_sentences("abcdxyzß")


def write_sentencepiece(directory, separate=False, **options):
    """The end token is 0, <unk> is 1 and <pad> is last. The other ids are in no order of SentencePiece's."""
    sides = []
    for name, texts in (("source.spm", SOURCES), ("target.spm", TARGETS)):
        file = io.BytesIO()
        options = {"vocab_size": 60, "minloglevel": 2, "num_threads": 1} | options
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=file, **options)
        (directory / name).write_bytes(file.getvalue())
        processor = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
        sides.append({processor.id_to_piece(index) for index in range(3, len(processor))})
    files = {"vocab.json": sides[0], "target_vocab.json": sides[1]} if separate else {"vocab.json": set.union(*sides)}
    for name, pieces in files.items():
        tokens = ["</s>", "<unk>", *sorted({*pieces, ">>fra<<"}), "<pad>"]
        (directory / name).write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    settings = {"source_lang": "en", "target_lang": "de", "separate_vocabs": separate}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    return len(tokens)


def write_model(directory, size, **overrides):
    """Random everywhere, so that a misplaced weight changes the logits."""
    settings = {"vocab_size": size, "d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.3}
    settings |= {f"{stack}_attention_heads": 2 for stack in ("encoder", "decoder")}
    settings |= {f"{stack}_ffn_dim": 24 for stack in ("encoder", "decoder")}
    settings |= {"activation_function": "swish", "scale_embedding": True, "max_position_embeddings": 64}
    settings |= {"pad_token_id": size - 1, "decoder_start_token_id": size - 1, "bos_token_id": 0}
    torch.manual_seed(0)
    model = MarianMTModel(MarianConfig(**(settings | overrides))).eval()
    with torch.no_grad():
        for weight in [model.final_logits_bias, *(weight for weight in model.parameters() if weight.dim() == 1)]:
            weight.add_(0.2 * torch.randn_like(weight))
        model.final_logits_bias[0, model.config.pad_token_id] = 9  # only its ban keeps <pad> out
    banned = [[model.config.pad_token_id], [5, 5]]
    model.generation_config.update(bad_words_ids=banned, num_beams=3, max_length=14, renormalize_logits=True)
    model.save_pretrained(directory)
    return model


@pytest.fixture(scope="module")
def opus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("opus")
    write_model(directory, write_sentencepiece(directory))
    return directory


@pytest.fixture(scope="module")
def converted(opus, tmp_path_factory):
    return postnorm.convert(opus, tmp_path_factory.mktemp("converted")).output_dir


@pytest.fixture(scope="module")
def tokenizers(opus, converted):
    return AutoTokenizer.from_pretrained(converted), MarianTokenizer.from_pretrained(opus)


@pytest.fixture
def checkpoint(opus, tmp_path):
    return shutil.copytree(opus, tmp_path / "marian")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_model(marian_directory, directory):
    (actual, tokenizer), marian = load_model(directory, "cpu"), MarianMTModel.from_pretrained(marian_directory)
    texts = {"text": SOURCES[:6], "text_target": TARGETS[:6], "padding": True, "return_tensors": "pt"}
    batch = tokenizer(**texts)
    torch.testing.assert_close(dict(batch), dict(AutoTokenizer.from_pretrained(marian_directory)(**texts)))
    torch.testing.assert_close(actual(**batch).logits, marian(**batch).logits, rtol=0, atol=1e-4)
    del batch["labels"]
    for search in ({"num_beams": 1}, {}):
        assert actual.generate(**batch, **search).tolist() == marian.generate(**batch, **search).tolist()
    return actual, tokenizer


def test_an_opus_model_keeps_its_logits_tokens_and_languages(opus, converted):
    model, tokenizer = assert_same_model(opus, converted)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert len(tokenizer) == len(tokenizer.target) == model.config.vocab_size
    assert (model.config.source_lang, model.config.target_lang, tokenizer.model_max_length) == ("en", "de", 64)


@pytest.mark.parametrize(
    ("vocabulary", "overrides"),
    [
        ({"separate": True}, {"share_encoder_decoder_embeddings": False}),
        ({}, {"share_encoder_decoder_embeddings": False, "tie_word_embeddings": False}),
        ({"model_type": "bpe"}, {"d_model": 15, "encoder_attention_heads": 3, "decoder_attention_heads": 3}),
        ({}, {"scale_embedding": False, "activation_function": "gelu"}),
    ],
)
def test_other_layouts_convert(vocabulary, overrides, tmp_path):
    write_model(tmp_path, write_sentencepiece(tmp_path, **vocabulary), **overrides)
    _, tokenizer = assert_same_model(tmp_path, postnorm.convert(tmp_path, tmp_path / "out").output_dir)
    assert tokenizer.decode(tokenizer(text_target=TARGETS)["input_ids"], skip_special_tokens=True) == TARGETS


def test_a_plain_tokenizer_converts_and_can_be_extended(tmp_path):
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    names = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos", "unk")}
    trainer = trainers.BpeTrainer(vocab_size=70, special_tokens=list(names.values()), show_progress=False)
    backend.train_from_iterator(SOURCES + TARGETS, trainer)
    backend.post_processor = processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 2)])
    backend.enable_truncation(3)
    TokenizersBackend(tokenizer_object=backend, **names).save_pretrained(tmp_path)
    ids = {"pad_token_id": 0, "bos_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 2}
    marian = write_model(tmp_path, 70, **ids, forced_eos_token_id=None)
    marian.generation_config.update(bad_words_ids=[[0], [1]])
    marian.save_pretrained(tmp_path)

    _, tokenizer = assert_same_model(tmp_path, postnorm.convert(tmp_path, tmp_path / "out").output_dir)
    assert json.loads((tmp_path / "out/tokenizer.json").read_text())["truncation"] is None
    assert extend_tokenizer(tokenizer, ["a ж"], ["b"]).get_vocab() == tokenizer.get_vocab() | {"ж": 70}


def test_an_old_checkpoint_converts_from_the_hub(checkpoint, hub, command, tmp_path):
    """A pickle that holds its positions in half precision, and settings for generate() in config.json."""
    weights = MarianMTModel.from_pretrained(checkpoint).state_dict()
    torch.save(
        {name: w.half() if "positions" in name else w for name, w in weights.items()}, checkpoint / "pytorch_model.bin"
    )
    edit_json(checkpoint / "config.json", **json.loads((checkpoint / "generation_config.json").read_text()))
    files = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    hub.repos["model", "user/opus"] = {name: files[name] for name in files if not name.startswith(("model", "gener"))}

    code, out, _ = command("convert", "user/opus", "--output_dir", tmp_path / "new/out", "--revision", "main")
    assert code == 0
    assert "new/out" in out
    assert_same_model(checkpoint, tmp_path / "new/out")


@pytest.mark.parametrize(("side", "letters"), [("text", "abcdefgh"), ("text_target", "abcdxyzß")])
@given(prefix=st.sampled_from(["", ">>fra<<", ">>fra<< "]), data=st.data())
def test_any_text_in_a_sides_alphabet_gets_marians_ids(tokenizers, side, letters, prefix, data):
    text = prefix + data.draw(st.text(letters + ".  \t\u00a0ａ😀", max_size=30))
    actual, expected = (tokenizer(**{side: text})["input_ids"] for tokenizer in tokenizers)
    assert sorted(actual) == sorted(expected)  # rounding decides the order of two splits with equal scores


def test_characters_of_the_other_side_are_encoded_where_marian_gives_unk(tokenizers):
    actual, expected = (tokenizer("a zzyyxxzz")["input_ids"] for tokenizer in tokenizers)
    assert tokenizers[1].unk_token_id in expected
    assert tokenizers[0].decode(actual, skip_special_tokens=True) == "a zzyyxxzz"


def test_a_corpus_gets_marians_ids_and_text(tokenizers):
    actual, expected = tokenizers
    texts = [*SOURCES, ">>fra<< abc", "a ß", "😀😀 a"]  # only the target's pieces have ß, and neither side has 😀
    batch = actual(texts, text_target=[*TARGETS, "", "h", "😀"])
    assert batch == expected(texts, text_target=[*TARGETS, "", "h", "😀"])
    assert actual.decode(batch["labels"], skip_special_tokens=True) == [*TARGETS, "", "h", ""]


def test_a_typed_control_token_is_text(tokenizers):
    actual, _ = tokenizers
    ids = actual("a </s> b<pad>")["input_ids"]
    assert [token for token in ids if token in (actual.eos_token_id, actual.pad_token_id)] == ids[-1:]


def test_words_and_labels_do_not_show_sentencepieces_mark(tokenizers):
    source = tokenizers[0].source
    ids = source("hhgg a fefe.")["input_ids"]
    assert [word for word, _ in group_words(source, ids)] == ["hhgg", "a", "fefe", "."]
    labels = get_token_labels(source, ids[:-1])
    text = "".join(label[1:] if label[0] == "·" else f" {label}" for label in labels)
    assert text.replace("␣", "").split() == ["hhgg", "a", "fefe", "."]


def test_extending_keeps_the_two_sides_on_the_same_ids(tokenizers):
    old = tokenizers[0]
    new = extend_tokenizer(old, ["ж a"], ["щ b"])
    assert new.get_vocab() == new.target.get_vocab() == old.get_vocab() | {"ж": len(old), "щ": len(old) + 1}
    assert new(SOURCES, text_target=TARGETS) == old(SOURCES, text_target=TARGETS)
    assert new.decode(new(text_target="щ bж")["input_ids"], skip_special_tokens=True) == "щ bж"


def test_a_converted_model_learns_new_pairs_with_new_letters(converted, command, tmp_path):
    pairs = [(">>fra<< abc", "щ xy"), ("ж ha", "zß."), ("fed", "ab щ")]
    data = write_pairs(tmp_path / "pairs.tsv", pairs * 10)
    settings = {
        "max_steps": 120,
        "eval_steps": 120,
        "learning_rate": 0.02,
        "dropout": 0,
        "filter_pairs": False,  # the validation pairs are the training pairs
        "use_cpu": True,
        "bf16": False,
    }
    paths = {"init_from": converted, "train": data, "valid": data, "output_dir": tmp_path / "tuned"}
    code, _, err = command("train", *format_flags(paths | settings))
    assert code == 0, err
    sources, targets = zip(*pairs, strict=True)
    assert Translator.from_pretrained(tmp_path / "tuned").translate(sources, num_beams=1) == list(targets)


def remove_weight(directory):
    weights = load_file(directory / "model.safetensors")
    del weights["model.decoder.layers.1.fc2.bias"]
    save_file(weights, directory / "model.safetensors")


def add_learned_positions(directory):
    weights = load_file(directory / "model.safetensors") | {"model.encoder.embed_positions.weight": torch.randn(64, 16)}
    save_file(weights, directory / "model.safetensors")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (remove_weight, "lacks 1 weight"),
        (add_learned_positions, "learned positions"),
        (lambda directory: (directory / "model.safetensors").write_text("truncated"), "corrupt weights"),
        (lambda directory: (directory / "target.spm").write_text("truncated"), "corrupt .spm"),
        (lambda directory: (directory / "vocab.json").unlink(), "missing or corrupt .spm file or vocabulary"),
        (lambda directory: (directory / "source.spm").unlink(), "no tokenizer"),
        (lambda directory: edit_json(directory / "config.json", model_type="bart"), "not a Marian model"),
        (lambda directory: edit_json(directory / "config.json", decoder_attention_heads=4), "decoder_attention_heads"),
        (lambda directory: edit_json(directory / "config.json", pad_token_id=7), "pad_token_id"),
        (lambda directory: write_sentencepiece(directory, byte_fallback=True, vocab_size=310), "other tokens"),
        (lambda directory: write_model(directory, 20), "the model has only 20"),
    ],
)
def test_what_cannot_be_converted_is_refused(corrupt, message, checkpoint, command, tmp_path):
    corrupt(checkpoint)
    code, out, err = command("convert", checkpoint, "--output_dir", tmp_path / "out")
    assert (code, out) == (1, "")
    assert message in err
    assert list(tmp_path.iterdir()) == [checkpoint]


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("marian_weights.get_marian_feature_order", torch.arange, "scores differ"),
        ("from_sentencepiece.SPACE_MARKER", "_", "other tokens"),
    ],
)
def test_a_wrong_conversion_is_caught(name, fault, message, opus, monkeypatch, tmp_path):
    monkeypatch.setattr(f"postnorm.conversion.{name}", fault)
    with pytest.raises(PostNormError, match=message):
        postnorm.convert(opus, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_a_missing_package_is_named(opus, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(PostNormError, match="pip install sentencepiece$"):
        postnorm.convert(opus, tmp_path)


def test_other_commands_point_to_convert(opus):
    with pytest.raises(PostNormError, match="postnorm convert"):
        load_model(opus)


def test_a_converted_model_can_be_exported_again(opus, converted, tmp_path):
    postnorm.export(converted, tmp_path / "marian", to="marian")
    assert_same_model(tmp_path / "marian", converted)
    assert_same_model(opus, postnorm.convert(tmp_path / "marian", tmp_path / "again").output_dir)
    assert postnorm.export(converted, tmp_path / "ctranslate2", to="ctranslate2").difference < 1e-4


def test_a_stale_output_layer_is_ignored_where_the_config_ties_it(opus, checkpoint, tmp_path):
    weights = load_file(checkpoint / "model.safetensors")
    stale_weight = torch.randn_like(weights["model.shared.weight"])
    save_file(weights | {"lm_head.weight": stale_weight}, checkpoint / "model.safetensors")
    model, _ = assert_same_model(opus, postnorm.convert(checkpoint, tmp_path / "out").output_dir)
    assert model.config.tie_word_embeddings


def test_a_language_tag_that_the_vocabulary_lacks_is_not_created(checkpoint, tmp_path):
    vocabulary = json.loads((checkpoint / "vocab.json").read_text())
    vocabulary[">>spa<<"] = vocabulary.pop("h")
    (checkpoint / "vocab.json").write_text(json.dumps(vocabulary))
    edit_json(checkpoint / "tokenizer_config.json", target_lang="ROMANCE", extra_special_tokens=[">>ita<<"])
    translator = Translator.from_pretrained(postnorm.convert(checkpoint, tmp_path / "out").output_dir)
    assert (translator.languages, translator.config.target_lang) == (["fra", "spa"], None)


def test_the_card_credits_the_source_and_keeps_its_licence(checkpoint, hub, tmp_path):
    (checkpoint / "README.md").write_text("---\nlicense: cc-by-4.0\n---\n# OPUS-MT\n")
    (checkpoint / "LICENSE").write_text("Attribution 4.0")
    hub.repos["model", "lab/opus-mt"] = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    for name, base_model in ((checkpoint, None), ("lab/opus-mt", "lab/opus-mt")):
        directory = postnorm.convert(name, tmp_path / f"from-{base_model is None}").output_dir
        card = ModelCard.load(directory / "README.md")
        assert (card.data.license, card.data.base_model, card.data.language[0]) == ("cc-by-4.0", base_model, "en")
        assert (directory / "LICENSE").read_text() == "Attribution 4.0"
        assert str(tmp_path) not in card.content
    assert "converted from [lab/opus-mt]" in card.text


def test_a_full_disk_gets_one_message(opus, command, tmp_path):
    with limit_file_size(2000):
        code, out, err = command("convert", opus, "--output_dir", tmp_path / "out")
    assert (code, out, len(err.splitlines())) == (1, "", 1)
    assert f"could not write {tmp_path / 'out'}" in err
    assert not any(tmp_path.iterdir())
