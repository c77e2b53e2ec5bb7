"""A forward that `onepass.compile` replays from a CUDA graph gives what it gave before."""

import copy
import gc
import pickle

import hub_models
import pytest
import torch
from torch import nn

import onepass
from onepass.models import graphs, masks, replaying

REPLAYED = "replayed from a CUDA graph"


@pytest.fixture(autouse=True)
def whatever_the_times(monkeypatch):
    timed = replaying._timed
    monkeypatch.setattr(replaying, "_timed", lambda *given: timed(*given)._replace(host=0.01, wall=0.01))
    monkeypatch.setattr(replaying, "_LEAST_GAIN", 0)
    with torch.no_grad():
        yield


class Small(nn.Module):
    def __init__(self, extra=lambda module, x: x):
        super().__init__()
        self.layer, self.factor, self.extra, self.calls = nn.Linear(8, 8, device=hub_models.DEVICE), 2.0, extra, 0

    def forward(self, x, power=1):
        return {"y": self.layer(self.extra(self, x)) ** power * self.factor, "power": power}


def rows(count=3):
    return torch.randn(count, 8, device=hub_models.DEVICE)


def agrees(model, *args, **kwargs):
    """Over enough calls to capture and to replay."""
    return all(
        torch.allclose(model(*args, **kwargs)["y"], Small.forward(model, *args, **kwargs)["y"]) for _ in range(5)
    )


CHANGES = {
    "a setting": lambda model: setattr(model, "factor", 3.0),
    "new data": lambda model: setattr(model.layer.weight, "data", torch.randn_like(model.layer.weight)),
    "a new parameter": lambda model: setattr(model.layer, "bias", nn.Parameter(torch.randn_like(model.layer.bias))),
    "a new layer": lambda model: setattr(model, "layer", nn.Linear(8, 8, device=hub_models.DEVICE)),
    "a hook": lambda model: model.layer.register_forward_hook(lambda module, args, result: result + 1),
    "a write": lambda model: model.layer.weight.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_snapshot_sees_each_change(change):
    model = Small().eval()
    snapshot = graphs.Snapshot(model, model.eval)
    model.factor = float("2")  # another object, of the same value
    assert snapshot.matches(model)
    snapshot = graphs.Snapshot(model, model.eval)  # so that only the change can send it to the whole fingerprint
    CHANGES[change](model)
    assert not snapshot.matches(model)


@pytest.mark.gpu
@pytest.mark.parametrize("change", CHANGES)
def test_replays_follow_the_model(change):
    report = onepass.compile(model := Small().eval())
    assert agrees(model, rows()) and REPLAYED in str(report) and agrees(model, rows(), power=2)
    CHANGES[change](model)
    assert agrees(model, rows())


@pytest.mark.gpu
def test_results_outlive_the_next_call_and_captures_are_bounded(monkeypatch):
    monkeypatch.setattr(replaying, "_MOST_TRIALS", 4)
    onepass.compile(model := Small().eval())
    inputs = [rows(count) for count in range(1, 8) for _ in range(5)]
    results = [model(x) for x in inputs]
    assert all(torch.allclose(got["y"], Small.forward(model, x)["y"]) for got, x in zip(results, inputs, strict=True))
    assert model._replays.outcomes == {REPLAYED: 4}


def counting(module, x):
    module.calls += 1
    return x


@pytest.mark.gpu
@pytest.mark.parametrize(
    "extra, reason",
    [
        (lambda module, x: x * x.sum().item(), "waits for the GPU"),
        (lambda module, x: x + torch.ones(8).cuda(), "waits for the GPU or copies"),
        (lambda module, x: x[x[:, 0] < 99], "waits for the GPU"),
        (lambda module, x: x.clamp_(min=0), "changes its arguments"),
        (counting, "changes the model"),
    ],
)
def test_what_cannot_be_replayed_runs_as_before(extra, reason):
    report = onepass.compile(model := Small(extra).eval())
    for x in (rows() for _ in range(5)):
        assert torch.allclose(model(x.clone())["y"], Small.forward(model, x.clone())["y"])
    assert reason in str(report) and model.calls in (0, 10)


@pytest.mark.gpu
def test_a_move_drops_the_graphs_and_a_copy_has_its_own():
    onepass.compile(model := Small(same).eval())
    assert agrees(model, rows())
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        twin.layer.weight.data.mul_(3)
        assert agrees(twin, rows()) and twin._replays._graphs
    model.cpu()
    gc.collect()
    assert not model._replays._graphs


def same(module, x):
    return x


@pytest.mark.gpu
def test_bert_with_padding_is_replayed():
    plain = hub_models.language_model("Bert", "ForSequenceClassification").bfloat16()
    onepass.quantize_model(plain, torch.int8, **hub_models.SMALL)
    report = onepass.compile(model := copy.deepcopy(plain))
    for length in 3, 4, 5, 7, 2, 6:
        mask = (torch.arange(7, device="cuda") < length).expand(2, 7).long()
        got, true = (each(hub_models.IDS, attention_mask=mask).logits for each in (model, plain))
        assert hub_models.error(got, true) < 0.05
    assert REPLAYED in str(report)


class Repeated(nn.Module):
    """Which, like transformers with its masks, gives its blocks other arguments during a capture."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Small() for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x, 1.0 if torch.cuda.is_current_stream_capturing() else 1)["y"]
        return x


@pytest.mark.gpu
def test_nothing_is_compiled_during_a_capture():
    plain = Repeated()
    for block in plain.blocks:
        block.layer = onepass.nn.QuantLinear(nn.Linear(16, 16, device="cuda"), torch.int8)
    report, x = onepass.compile(model := copy.deepcopy(plain.eval())), torch.randn(3, 16, device="cuda")
    assert all(hub_models.error(model(x), plain(x)) < 0.02 for _ in range(5)) and REPLAYED in str(report)


def test_a_capture_makes_no_mask_where_there_is_no_padding(monkeypatch):
    model, seen = hub_models.language_model("Bert", "Model"), []
    model.encoder.layer[0].register_forward_pre_hook(lambda block, args: seen.append(args[1]))
    padding = (hub_models.IDS > 1).long()
    with masks.as_outside_a_capture():
        model(hub_models.IDS)
        monkeypatch.setattr("transformers.masking_utils.is_tracing", lambda *tensors: True)
        model(hub_models.IDS)
        model(hub_models.IDS, attention_mask=padding)
    assert [mask is None for mask in seen] == [True, True, False]
