"""A PEFT model or adapter directory gives the outputs of the unmerged model."""

import json
import shutil

import pytest
import torch
from helpers import make_batch, make_model
from peft import LoraConfig, PromptTuningConfig, get_peft_model

import postnorm
from postnorm import PostNormError, Translator
from postnorm.adapters import merge_adapters
from postnorm.loading import load_model

WORDS = ["face", "bad", "cab", "head"]
LORA_OPTIONS = {
    "attention": {"target_modules": ["q_proj", "v_proj"]},
    "dora": {"target_modules": ["fc1", "fc2"], "use_dora": True},
    "tied output layer": {"target_modules": ["lm_head"]},
    "tied embeddings": {"target_modules": ["embed_tokens"]},
    "saved module": {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def randomize_adapter(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.4 * torch.randn_like(parameter))
    return model.eval()


def add_lora(model, **options):
    return randomize_adapter(get_peft_model(model, LoraConfig(task_type="SEQ_2_SEQ_LM", r=4, **options)))


@pytest.fixture(scope="module")
def adapter(trained, tmp_path_factory):
    """An adapter directory, the PEFT model that it was saved from, its tokenizer, and its greedy outputs."""
    base, tokenizer = load_model(trained, "cpu")
    model, directory = add_lora(base, target_modules=["v_proj", "fc2"]), tmp_path_factory.mktemp("adapter")
    model.save_pretrained(directory)
    ids = model.generate(**tokenizer(WORDS, padding=True, return_tensors="pt"), num_beams=1, max_new_tokens=3)
    outputs = tokenizer.decode(ids, skip_special_tokens=True)
    assert outputs != [word.upper()[:3] for word in WORDS]
    return directory, model, tokenizer, outputs


@pytest.mark.parametrize("options", LORA_OPTIONS.values(), ids=LORA_OPTIONS)
def test_merging_keeps_the_logits_and_the_original(options, tmp_path):
    model = add_lora(make_model(), **options)
    expected = model(**make_batch()).logits
    assert not torch.allclose(expected, make_model()(**make_batch()).logits, atol=0.01)
    merge_adapters(model).save_pretrained(tmp_path)
    reloaded = postnorm.PostNormForConditionalGeneration.from_pretrained(tmp_path)
    for actual in (reloaded, model):
        torch.testing.assert_close(actual(**make_batch()).logits, expected, rtol=0, atol=1e-3)


def test_an_adapter_added_through_transformers_is_merged_unless_disabled():
    model = make_model()
    model.add_adapter(LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    expected = randomize_adapter(model)(**make_batch()).logits
    torch.testing.assert_close(merge_adapters(model)(**make_batch()).logits, expected, rtol=0, atol=1e-3)
    model.disable_adapters()
    torch.testing.assert_close(merge_adapters(model).state_dict(), make_model().state_dict())


def test_prompt_tuning_is_refused():
    config = PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2)
    with pytest.raises(PostNormError, match="PROMPT_TUNING"):
        merge_adapters(get_peft_model(make_model(), config))


def test_translator_takes_a_peft_model_a_directory_or_a_hub_id(adapter, hub):
    directory, model, tokenizer, expected = adapter
    hub.repos["model", "user/adapter"] = {path.name: path.read_bytes() for path in directory.iterdir()}
    for translator in (Translator(model, tokenizer), *map(Translator.from_pretrained, (directory, "user/adapter"))):
        assert [output[:3] for output in translator.translate(WORDS, num_beams=1)] == expected


def test_export_takes_a_peft_model_or_a_directory(adapter, tmp_path):
    directory, model, tokenizer, _ = adapter
    batch = tokenizer(WORDS, text_target=WORDS, padding=True, return_tensors="pt")
    for index, source in enumerate((directory, model)):
        postnorm.export(source, tmp_path / f"export-{index}", to="ctranslate2")
    assert (tmp_path / "export-0/model.bin").read_bytes() == (tmp_path / "export-1/model.bin").read_bytes()
    torch.testing.assert_close(load_model(directory)[0](**batch).logits, model(**batch).logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"), [({"base_model_name_or_path": None}, "names no base model"), ({"r": 5}, "does not match")]
)
def test_an_invalid_adapter_gets_a_message(adapter, changes, message, tmp_path):
    path = shutil.copytree(adapter[0], tmp_path / "adapter") / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(PostNormError, match=message):
        Translator.from_pretrained(path.parent)
