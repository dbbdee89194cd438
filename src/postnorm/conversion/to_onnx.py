"""Export to ONNX: an encoder that starts the decoder's cache, and a decoder that takes one step with it."""

import copy
import math
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import DynamicCache, EncoderDecoderCache

from ..modeling import PostNormConfig, PostNormForConditionalGeneration
from ..modeling.layers import PositionalEncoding
from ..tokenization import PostNormTokenizer
from .export_support import save_tokenizers, suppress_warnings
from .verification import build_probe_batch, compare_scores, compute_logits

ENCODER, DECODER = "encoder.onnx", "decoder.onnx"
COARSE_STEP_COUNT = 2**10  # keeps position * coarse frequency exact in float32 up to position 100,000


def list_cache_names(config: PostNormConfig, kind: str) -> list[str]:
    return [f"{kind}_{part}_{layer}" for layer in range(config.decoder_layers) for part in ("keys", "values")]


class Float32PositionalEncoding(PositionalEncoding):
    """The model's sinusoids without float64, which older and mobile runtimes lack.

    A float32 product of position and frequency loses precision as the position grows. So each frequency, in cycles,
    is split into a coarse part, whose product is exact and can be reduced modulo 1, and a small remainder.
    """

    def __init__(self, config: PostNormConfig) -> None:
        super().__init__(config)
        indices = torch.arange(config.d_model, dtype=torch.float64)
        cycles = 10000 ** -((indices - indices % 2) / config.d_model) / math.tau
        coarse_cycles = (cycles * COARSE_STEP_COUNT).round() / COARSE_STEP_COUNT
        self.coarse_cycles = nn.Buffer(coarse_cycles.float(), persistent=False)
        self.fine_cycles = nn.Buffer((cycles - coarse_cycles).float(), persistent=False)
        self.phases = nn.Buffer((indices % 2 / 4).float(), persistent=False)  # cosine is sine a quarter cycle later

    def forward(self, embeddings: Tensor, positions: Tensor) -> Tensor:
        positions = positions[..., None].float()
        coarse_cycles = positions * self.coarse_cycles
        cycles = coarse_cycles - coarse_cycles.floor() + positions * self.fine_cycles + self.phases
        return embeddings * self.scale + (math.tau * cycles).sin()


class Encoder(nn.Module):
    """Source ids -> each decoder layer's empty cache of the target, then its keys and values of the source."""

    def __init__(self, model: PostNormForConditionalGeneration) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> list[Tensor]:
        memory = self.model.get_encoder()(input_ids, attention_mask).last_hidden_state
        attentions = [layer.cross_attention for layer in self.model.get_decoder().layers]
        source = [
            projection(memory).unflatten(-1, (self.model.config.num_heads, -1)).transpose(1, 2)
            for attention in attentions
            for projection in (attention.k_proj, attention.v_proj)
        ]
        return [*(tensor[:, :, :0] for tensor in source), *source]


class Decoder(nn.Module):
    """The latest token of each row -> logits for the next, and the target's cache with one more position."""

    def __init__(self, model: PostNormForConditionalGeneration) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, tokens: Tensor, attention_mask: Tensor, target: list[Tensor], source: list[Tensor]
    ) -> list[Tensor]:
        self_cache, cross_cache = (DynamicCache(zip(flat[::2], flat[1::2], strict=True)) for flat in (target, source))
        memory_placeholder = source[0].new_zeros(
            *attention_mask.shape, self.model.config.d_model
        )  # only its shape is read
        outputs = self.model(
            attention_mask=attention_mask,
            decoder_input_ids=tokens[:, None],
            encoder_outputs=(memory_placeholder,),
            cache=EncoderDecoderCache(self_cache, cross_cache),
        )
        return [outputs.logits[:, 0], *(tensor for layer in self_cache.layers for tensor in (layer.keys, layer.values))]


@torch.no_grad()
def write_model(model: PostNormForConditionalGeneration, tokenizer: PostNormTokenizer, directory: Path) -> None:
    model = copy.deepcopy(model)  # the verification compares with the unmodified model
    model.set_attn_implementation("eager")  # plain products and a softmax, which every runtime has
    for stack in (model.get_encoder(), model.get_decoder()):
        stack.positional_encoding = Float32PositionalEncoding(model.config)
    target, source = list_cache_names(model.config, "target"), list_cache_names(model.config, "source")
    batch, source_length, target_length = Dim("batch"), Dim("source_length"), Dim("target_length")
    per_source_token = {0: batch, 1: source_length}

    # The examples' sizes are all different and above 1, or the exporter would fix them or tie them together.
    ids = torch.zeros(2, 5, dtype=torch.long)
    mask = torch.ones_like(ids)
    encoder = Encoder(model)
    shapes = (per_source_token, per_source_token)
    export_graph(encoder, (ids, mask), shapes, ["input_ids", "attention_mask"], [*target, *source], directory / ENCODER)

    source_cache = [tensor.contiguous() for tensor in encoder(ids, mask)[len(target) :]]
    target_cache = [tensor[:, :, :3].clone() for tensor in source_cache]
    export_graph(
        Decoder(model),
        (ids[:, 0].clone(), mask, target_cache, source_cache),
        ({0: batch}, per_source_token, *([{0: batch, 2: n}] * len(target) for n in (target_length, source_length))),
        ["tokens", "attention_mask", *target, *source],
        ["logits", *(f"next_{name}" for name in target)],
        directory / DECODER,
    )
    model.generation_config.save_pretrained(directory)
    save_tokenizers(tokenizer, directory)


def export_graph(
    module: nn.Module, example: tuple, shapes: tuple, inputs: list[str], outputs: list[str], path: Path
) -> None:
    # The exporter warns about torchvision and its own internals, which a user cannot act on.
    with suppress_warnings():
        program = torch.onnx.export(
            module.eval(), example, dynamic_shapes=shapes, input_names=inputs, output_names=outputs, verbose=False
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the machine that exported
    program.save(path)


def verify_export(model: PostNormForConditionalGeneration, tokenizer: PostNormTokenizer, directory: Path) -> float:
    """Step through targets from an empty cache, at other sizes than the exporter saw: a batch, then one row."""
    encoder, decoder = (
        onnxruntime.InferenceSession(directory / name, providers=["CPUExecutionProvider"])
        for name in (ENCODER, DECODER)
    )
    names = [output.name for output in encoder.get_outputs()]

    def decode_stepwise(batch: dict[str, Tensor]) -> Tensor:
        state = {"attention_mask": batch["attention_mask"].numpy()}
        state |= zip(names, encoder.run(None, state | {"input_ids": batch["input_ids"].numpy()}), strict=True)
        steps = []
        for tokens in batch["decoder_input_ids"].T:
            scores, *cache = decoder.run(None, state | {"tokens": tokens.numpy()})
            state |= zip(names, cache, strict=False)
            steps.append(torch.from_numpy(scores))
        return torch.stack(steps, dim=1)

    padded_batch = build_probe_batch(model.config)
    single_token = {name: tensor[:1, :1] for name, tensor in padded_batch.items()}
    return max(
        compare_scores(decode_stepwise(batch), compute_logits(model, batch)) for batch in (padded_batch, single_token)
    )
