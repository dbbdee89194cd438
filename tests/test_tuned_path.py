"""The fast way of training computes what the plain way does."""

import numpy as np
import pytest
import torch
from helpers import compute_gradients, make_batch, make_model
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from postnorm.data.batching import BatchSampler
from postnorm.modeling import cpu
from postnorm.modeling import loss as loss_module
from postnorm.modeling.cpu import Dropout
from postnorm.training.trainer.arguments import get_fastest_dtype

lengths = st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1, max_size=40)


class Allocations(TorchDispatchMode):
    """The size of the largest tensor that any operation returns."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.largest = max([self.largest, *sizes])
        return result


@given(lengths=lengths, smoothing=st.sampled_from([0, 0.1, 0.5]), tied=st.booleans(), bias=st.booleans())
def test_loss_and_gradients_match_the_plain_path(lengths, smoothing, tied, bias):
    model, batch = make_model(tie_word_embeddings=tied, output_bias=bias), make_batch(lengths)
    logits = model.eval()(**batch).logits
    plain = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), batch["labels"].flatten(), label_smoothing=smoothing
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loss_module, "CPU_CHUNK_SIZE", 1)
        patch.setattr(loss_module, "MIN_CHUNK_ROWS", 6)
        tuned = model.train()(**batch, smoothing=smoothing, loss_only=True)
    assert tuned.logits is None
    assert_close(tuned.loss, plain)
    assert_close(compute_gradients(model, 3 * tuned.loss), compute_gradients(model, 3 * plain), atol=1e-5, rtol=1e-4)


def test_r_drop_adds_the_two_divergences(monkeypatch):
    monkeypatch.setattr(loss_module, "CPU_CHUNK_SIZE", 1)
    monkeypatch.setattr(loss_module, "MIN_CHUNK_ROWS", 6)
    model = make_model(dropout=0.3, output_bias=True).train()
    batch = {name: torch.cat([x, x]) for name, x in make_batch().items()}
    torch.manual_seed(0)
    tuned = model(**batch, smoothing=0.1, loss_only=True, r_drop=3.0).loss
    torch.manual_seed(0)
    outputs = model(**batch, smoothing=0.1)
    p, q = outputs.logits[batch["labels"] >= 0].log_softmax(-1).chunk(2)
    divergences = sum(torch.nn.functional.kl_div(a, b, reduction="sum", log_target=True) for a, b in [(p, q), (q, p)])
    plain = outputs.loss + 3.0 * divergences / 2 / (2 * len(p))
    assert divergences > 1
    assert_close(tuned, plain)
    assert_close(compute_gradients(model, tuned), compute_gradients(model, plain), atol=1e-5, rtol=1e-4)


def test_bfloat16_products_see_few_different_numbers_of_rows():
    model, rows = make_model().train(), set()
    model.model.encoder.layers[0].feed_forward.register_forward_pre_hook(lambda _, x: rows.add(x[0][..., 0].numel()))
    with torch.autocast("cpu", torch.bfloat16):
        for length in range(33, 49):
            model(**make_batch([(length, 3)]), loss_only=True)
    assert rows == {48}


def test_the_loss_is_exact_where_the_right_token_is_very_unlikely():
    head, hidden, labels = torch.nn.Linear(8, 50), 500 * torch.randn(9, 8), torch.arange(9)
    expected = torch.nn.functional.cross_entropy(head(hidden), labels, reduction="sum")
    assert_close(loss_module.compute_chunked_loss(hidden, head, labels, 0.0), expected)


def test_bfloat16_gradients_point_the_way_of_float32s():
    model, batch = make_model(output_bias=True).train(), make_batch([(9, 12), (4, 5), (7, 7)])
    exact = model(**batch, smoothing=0.1).loss
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(**batch, smoothing=0.1, loss_only=True).loss
    assert_close(rough, exact, atol=0.02, rtol=0)
    flat = [torch.cat([grad.flatten() for grad in compute_gradients(model, loss).values()]) for loss in (rough, exact)]
    assert torch.cosine_similarity(*flat, dim=0) > 0.995


def test_the_tuned_loss_never_holds_all_the_logits():
    model, batch = make_model(vocab_size=20000).train(), make_batch([(20, 20)] * 100)
    with Allocations() as seen:
        model(**batch, loss_only=True).loss.backward()
    assert seen.largest <= 100 * 20 * 20000 / 7


def test_memory_grows_linearly_with_length():
    def measure_memory(length):
        model, batch = make_model(dropout=0.1).train(), make_batch([(length, length), (length // 2, length // 2)])
        kept = []
        with (
            Allocations() as seen,
            torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x),
        ):
            model(**batch, loss_only=True).loss.backward()
        return np.array([seen.largest, sum(tensor.numel() for tensor in kept)])

    assert (measure_memory(2048) <= 4.1 * measure_memory(512)).all()


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.3, 0.9])
def test_dropout_has_the_right_rate_and_scale(rate):
    torch.manual_seed(0)
    x = torch.ones(1001, 999, requires_grad=True)
    y = Dropout(rate)(x)
    dropped = (y == 0).flatten().double()
    noise = 4 * (rate * (1 - rate) / len(dropped)) ** 0.5
    assert dropped.mean() == pytest.approx(rate, abs=noise)
    for lane in range(4):  # the four parts of one 64-bit draw
        assert dropped[lane::4].mean() == pytest.approx(rate, abs=2 * noise)
    assert (dropped[1:] * dropped[:-1]).mean() == pytest.approx(rate**2, abs=2 * noise)
    assert y.max().item() == pytest.approx(1 / (1 - rate), rel=1e-3)
    y.sum().backward()
    assert torch.equal(x.grad, y.detach())


def test_dropout_follows_the_seed_and_is_off_in_evaluation():
    dropout, x = Dropout(0.5), torch.ones(1000)

    def draw_masks(seed):
        torch.manual_seed(seed)
        return dropout(x).tolist(), dropout(x).tolist()

    assert draw_masks(1) == draw_masks(1) != draw_masks(2)
    assert draw_masks(1)[0] != draw_masks(1)[1]
    assert dropout.eval()(x) is x


@given(lengths=lengths, tokens=st.none() | st.integers(10, 200), processes=st.integers(1, 3), epoch=st.integers(0, 3))
def test_an_epoch_has_each_pair_once_within_the_budget(lengths, tokens, processes, epoch):
    lengths = np.array(lengths * processes)
    plans = [BatchSampler(lengths, tokens, 4, 0, processes, rank) for rank in range(processes)]
    for plan in plans:
        plan.epoch = epoch
    batches = [batch for plan in plans for batch in plan]
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert {len(list(plan)) for plan in plans} == {len(plans[0])}
    for batch in batches:
        padded = len(batch) * lengths[batch].max(0).sum()
        assert len(batch) <= 4 if tokens is None else padded <= tokens or len(batch) == 1


def test_token_batches_hold_little_padding_and_change_each_epoch():
    rng = np.random.default_rng(0)
    source = rng.poisson(14, 30000) + 1
    lengths = np.stack([source, np.maximum(source + rng.integers(-3, 4, 30000), 1)], axis=1)
    plan = BatchSampler(lengths, 2048, 8, seed=0)
    first = list(plan)
    assert sum(len(batch) * lengths[batch].max(0).sum() for batch in first) < 1.05 * lengths.sum()
    assert list(plan) == first
    plan.epoch = 1
    assert not {frozenset(batch) for batch in first[:20]} <= {frozenset(batch) for batch in plan}


@pytest.mark.parametrize(
    ("capabilities", "cap", "expected"),
    [
        ({"avx2": True}, None, torch.float32),
        ({"avx512_f": True, "avx512_bf16": False}, None, torch.float32),
        ({"avx512_bf16": True}, None, torch.bfloat16),
        ({"amx_bf16": True}, "AVX512_CORE_AMX", torch.bfloat16),
        ({"avx512_bf16": True}, "AVX2", torch.float32),
        ({"avx512_bf16": True}, "AVX512_CORE", torch.float32),
    ],
)
def test_a_cpu_gets_bfloat16_only_with_the_instructions(capabilities, cap, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap or "DEFAULT")
    assert get_fastest_dtype(use_cpu=True) == expected


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this torch has no oneDNN")
@pytest.mark.parametrize("bias", [True, False])
def test_onednn_and_mkl_give_the_same_product(bias, monkeypatch):
    monkeypatch.setattr(cpu, "PREFERS_ONEDNN", True)
    torch.manual_seed(0)
    layer, x = cpu.Linear(128, 300, bias), torch.randn(7, 19, 128)
    with torch.no_grad():
        assert layer.should_use_onednn(x)
        assert_close(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))
