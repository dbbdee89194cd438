"""The log-probabilities of given translations."""

import numpy as np
import torch

from ..data.batching import BatchSampler, pad_rows
from ..modeling import PostNormForConditionalGeneration
from ..modeling.loss import IGNORE_INDEX

BATCH_TOKENS = 1024


@torch.inference_mode()
def compute_log_probs(
    model: PostNormForConditionalGeneration, sources: list[list[int]], targets: list[list[int]]
) -> list[float]:
    totals = torch.empty(len(sources))
    lengths = np.array([[len(source), len(target)] for source, target in zip(sources, targets, strict=True)])
    for batch in BatchSampler(lengths, BATCH_TOKENS, 0, seed=0):
        ids = pad_rows([sources[index] for index in batch], model.config.pad_token_id).to(model.device)
        labels = pad_rows([targets[index] for index in batch], IGNORE_INDEX).to(model.device)
        logits = model(ids, decoder_input_ids=model.prepare_decoder_input_ids_from_labels(labels), use_cache=False)[0]
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
        totals[batch] = -losses.view_as(labels).sum(1).cpu()
    return totals.tolist()
