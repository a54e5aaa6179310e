"""Compare the report's time for each module with what torch.profiler gives for the same model.

python benchmarks/exam/modules.py [--gpu]

The two take turns, since a shared machine's speed drifts. torch.profiler is also compared with itself, which shows
how much of the error is noise. Modules under 3% of the passes are left out, or on a GPU under 1%.
"""

import contextlib
import ctypes
import io
import json
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import torchvision
from transformers import GPT2Config, GPT2LMHeadModel

import stoker

ON_GPU = "--gpu" in sys.argv
DEVICE, LEAST_SHARE = ("cuda", 0.01) if ON_GPU else ("cpu", 0.03)
ROUNDS, STEPS, TRACED_STEPS = 5, 16, 6


def resnet():
    model = torchvision.models.resnet18().to(DEVICE)
    images = torch.randn((256, 3, 224, 224) if ON_GPU else (8, 3, 64, 64), device=DEVICE)
    return model, lambda: model(images).square().mean()


def gpt():
    width, shape = (768, (32, 512)) if ON_GPU else (128, (4, 128))
    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=width, n_head=width // 64, vocab_size=4096)).to(DEVICE)
    ids = torch.randint(4096, shape, device=DEVICE)
    return model, lambda: model(ids).logits.square().mean()


def train(model, loss, steps):
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    if ON_GPU:
        torch.cuda.synchronize()


def by_stoker(model, loss):
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        with stoker.profile(Path(scratch, "run")) as run:
            train(model, loss, STEPS)
        modules = json.loads((run / "report.json").read_text())["modules"]
    return Counter({each["name"]: (each["forward_s"] + each["backward_s"]) / STEPS for each in modules})


def by_torch(model, loss):
    """A range around each module gives its forward time, and autograd's sequence numbers its backward time."""
    ranges, hooks = [], []
    for name, module in model.named_modules(prefix="module"):
        enter = lambda *_, name=name: ranges.append(torch.profiler.record_function(name).__enter__())  # noqa: E731
        hooks.append(module.register_forward_pre_hook(enter))
        hooks.append(module.register_forward_hook(lambda *_: ranges.pop().__exit__(None, None, None)))
    with torch.profiler.profile() as profiler:
        train(model, loss, TRACED_STEPS)
    for hook in hooks:
        hook.remove()
    spent, makers = Counter(), {}
    for event in profiler.events():
        if event.device_type != torch.autograd.DeviceType.CPU:
            continue
        owner, took = event.cpu_parent, event.device_time_total if ON_GPU else event.cpu_time_total
        while owner is not None and not owner.name.startswith("module"):
            owner = owner.cpu_parent
        if event.name.startswith("module"):
            spent[event.name] += took
            spent[owner and owner.name] -= took
        elif event.name.startswith("autograd::engine"):
            spent[makers.get(event.sequence_nr)] += took
        elif event.name.startswith("aten::") and event.sequence_nr >= 0:
            makers[event.sequence_nr] = owner and owner.name
    return Counter({name.removeprefix("module."): us / 1e6 / TRACED_STEPS for name, us in spent.items() if name})


def errors(measured, reference):
    """The median and the largest error, where each module's is the median over the rounds."""
    large = [name for name, spent in reference[0].items() if spent > LEAST_SHARE * reference[0].total()]
    ratios = [[ours[name] / theirs[name] for ours, theirs in zip(measured, reference, strict=True)] for name in large]
    found = [abs(statistics.median(each) - 1) for each in ratios]
    return f"median error {statistics.median(found):.0%}, most {max(found):.0%} ({len(found)} modules)"


# glibc keeps what is freed. Otherwise page faults come and go with each profiler's own allocations.
for option, value in ((-1, 2**31 - 1), (-4, 0)):  # M_TRIM_THRESHOLD, M_MMAP_MAX
    ctypes.CDLL(None).mallopt(option, value)
for build in (resnet, gpt):
    model, loss = build()
    train(model, loss, 3)
    rounds = [(by_torch(model, loss), by_stoker(model, loss), by_torch(model, loss)) for _ in range(ROUNDS)]
    before, ours, after = zip(*rounds, strict=True)
    print(f"{build.__name__}: Stoker {errors(ours, before)}; torch.profiler again {errors(after, before)}")
