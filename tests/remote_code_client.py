"""Run saved models as a Hub user without the package would, and print the results as JSON.

Usage: python remote_code_client.py TEXTS_AS_JSON MODEL_DIRECTORY...
"""

import json
import sys
from importlib.metadata import requires

sys.modules["postnorm"] = None
# An older transformers imports `kernels` if it is installed, and fails on the release that the current one requires.
if not any(line.startswith("kernels") and "extra" not in line for line in requires("transformers")):
    sys.modules["kernels"] = None


def run_model(directory, texts):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=True)
    model = AutoModelForSeq2SeqLM.from_pretrained(directory, trust_remote_code=True)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    results = {}
    for num_beams in (1, 4):
        ids = model.generate(**batch, num_beams=num_beams)
        results[f"{num_beams} beams"] = tokenizer.decode(ids, skip_special_tokens=True)
    labels = tokenizer(text_target=results["1 beams"], padding=True, return_tensors="pt")["input_ids"]
    outputs = model(**batch, labels=labels, output_hidden_states=True, output_attentions=True)
    results["loss"] = outputs.loss.item()
    results["layer counts"] = [len(outputs.decoder_hidden_states), len(outputs.cross_attentions)]
    model.train()(**batch, labels=labels).loss.backward()
    translate = pipeline("postnorm-translation", directory, trust_remote_code=True, device="cpu")
    results["pipeline"] = translate(texts[:2], num_beams=1)
    return results


if __name__ == "__main__":
    import transformers

    results = [run_model(directory, json.loads(sys.argv[1])) for directory in sys.argv[2:]]
    print(json.dumps({"version": transformers.__version__, "results": results}))
