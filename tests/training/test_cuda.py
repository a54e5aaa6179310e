"""The CUDA paths, on a real GPU. Without one, all of these are skipped."""

import copy
import json
import os
import signal

import numpy as np
import pytest
import torch
from support import TORCHRUN, epoch, images, noise, profile, python, read_json, run_script
from test_ranks import MODES, SCRIPT, assert_same
from test_trainer import cut, network, points, trainer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import stoker
from stoker import vision
from stoker.torch import DataLoader, Normalize
from stoker.train import Callback, Trainer, load_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def keep_busy(milliseconds):
    """Queue this much work, roughly, on the current stream."""
    torch.cuda._sleep(int(milliseconds * 1.5e6))


def crops(count=640, size=16):
    return images(noise(count, 64, 64, 3)).shuffle().map(vision.RandomCrop(56), vision.Normalize(0.5, 0.25)).batch(size)


def assert_same_batches(on_gpu, expected):
    assert all(value.is_cuda for batch in on_gpu for value in batch.values())
    torch.testing.assert_close(on_gpu, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("how", [{"workers": 0}, {"workers": 4}, {"workers": 2, "processes": True}])
@pytest.mark.parametrize("late", ["step", "copy"])
def test_no_batch_is_overwritten_while_the_gpu_is_behind(how, late):
    """Each batch is dropped long before the GPU reads it, so its memory on both sides is up for reuse."""
    seen = []
    with stoker.Loader(crops(), device="cuda", **how) as loader, torch.cuda.stream(torch.cuda.Stream()):
        for batch in loader:
            with torch.cuda.stream(loader._tensors._stream if late == "copy" else None):
                keep_busy(10)
            seen.append({name: value.clone() for name, value in batch.items()})
        torch.cuda.synchronize()
    assert_same_batches(seen, epoch(crops(), output="torch"))


@pytest.mark.parametrize("size", [1, 16])
def test_the_loop_never_waits_for_the_gpu(size):
    with stoker.Loader(crops(8 * size, size), device="cuda", workers=2) as loader:
        list(loader), list(loader)
        keep_busy(3000)
        done = torch.cuda.current_stream().record_event()
        assert len(list(loader)) == 8
        assert not done.query()


def test_resuming_allows_for_the_batch_on_its_way():
    with stoker.Loader(crops(), device="cuda") as loader:
        first = [batch for _, batch in zip(range(7), loader, strict=False)]
        loader.load_state_dict(loader.state_dict())
        assert_same_batches([*first, *loader], epoch(crops(), output="torch"))


def test_mixed_fields_arrive():
    def mixed(n):
        return {"name": f"n{n}", "large": np.full(20_000, n, np.float32)[::-1], "own": torch.tensor(n).cuda()}

    [batch] = epoch(stoker.source(range(4)).map(mixed).batch(4, collate=list), device="cuda", workers=2)
    assert [(each["name"], int(each["large"].sum()), int(each["own"])) for each in batch] == [
        (f"n{n}", 20_000 * n, n) for n in range(4)
    ]
    assert batch[0]["large"].is_cuda


@pytest.mark.parametrize("workers", [0, 2])
def test_the_drop_in_pins_its_batches(workers):
    data, seen = TensorDataset(torch.randn(320, 5000), torch.arange(320)), []
    for batch in DataLoader(data, 8, pin_memory=True, num_workers=workers):
        assert all(each.is_pinned() for each in batch)
        keep_busy(5)
        seen.append(batch[0].to("cuda", non_blocking=True))
    assert torch.equal(torch.cat(seen).cpu(), data.tensors[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_normalising_on_the_gpu(dtype):
    pixels, mean, std = noise(4, 20, 30, 3), (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
    [expected] = epoch(images(pixels).map(vision.Normalize(mean, std)).batch(4), output="torch")
    result = Normalize(mean, std, channels_last=True).to("cuda", dtype)(torch.from_numpy(pixels).cuda())
    assert result.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(result.cpu(), expected["image"].to(dtype))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_training_equals_a_plain_loop(precision, tmp_path):
    batches, plain = cut(*points(50), 8), network().cuda()
    model, optimizer = copy.deepcopy(plain).cpu(), torch.optim.Adam(plain.parameters(), 0.01)
    scaler = torch.GradScaler("cuda", enabled=precision == "fp16")
    for x, y in batches * 2:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.half if precision == "fp16" else torch.bfloat16, precision != "fp32"):
            loss = cross_entropy(plain(x.cuda()), y.cuda())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    trainer(model, 0.01, torch.optim.Adam, precision=precision, out=tmp_path).fit(batches, batches, epochs=2)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_compiled_model_learns_the_same():
    eager, compiled, batches = network(), network(), cut(*points(48), 8)
    trainer(eager).fit(batches, batches)
    trainer(compiled, compile=True).fit(batches, batches)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_step_waits_for_the_gpu(precision, tmp_path):
    class Strict(Callback):
        def on_step_end(self, run):
            torch.cuda.set_sync_debug_mode("error" if 2 <= run.step < 119 else "default")

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 54 * 54, 480))
    optimizer = torch.optim.AdamW(model.parameters())
    ours = Trainer(model, cross_entropy, optimizer, callbacks=[Strict()], out=tmp_path, clip=1, precision=precision)
    try:
        assert ours.fit(crops(480, 4)).step == 120
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_stopped_run_resumes_exactly_and_also_on_the_cpu(tmp_path):
    class Stop(Callback):
        def on_step_end(self, run):
            if run.step == 3:
                os.kill(os.getpid(), signal.SIGTERM)

    def fit(out, *callbacks, **options):
        model = network(nn.Dropout(), nn.ReLU())
        ours = trainer(model, 0.01, torch.optim.Adam, callbacks=callbacks, out=tmp_path / out, **options)
        assert ours.fit(cut(*points(64), 8), epochs=2, resume=True).step == 16
        return model.state_dict()

    for out, device in (("broken", "cuda"), ("to the cpu", "cuda"), ("from the cpu", "cpu")):
        with pytest.raises(SystemExit):
            fit(out, Stop(), device=device)
    torch.testing.assert_close(fit("broken"), fit("whole"), rtol=0, atol=0)
    assert not fit("to the cpu", device="cpu")["0.weight"].is_cuda
    assert fit("from the cpu")["0.weight"].is_cuda


def test_nan_is_traced_to_its_sample_though_the_gpu_is_behind():
    class Slow(Callback):
        def on_step_begin(self, run):
            keep_busy(20)

    x, y = points(200)
    x[37] = torch.nan
    data = stoker.source({"x": x.numpy(), "y": y.numpy()}).batch(4)
    with pytest.raises(stoker.StokerError, match=r"in step 10 .*infinity: sample 37\."):
        trainer(network(), callbacks=[Slow()]).fit(data)


def test_the_commands_and_a_model_for_a_machine_without_a_gpu(train, command, pets, tmp_path):
    assert "on cuda" in train(pets, "--model", "cnn", "--epochs", 15, "--precision", "bf16")
    assert read_json(tmp_path / "run/metrics.json")["epochs"][-1]["val_accuracy"] == 1
    assert "dog" in command("predict", "run", pets / "dog/0.png")
    assert "1.0" in command("evaluate", "run", pets)
    assert not next(load_model("run").model.parameters()).is_cuda
    done = python("-m", "stoker", "predict", "run", pets / "dog/0.png", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert "dog" in done.stdout, done.stderr


def test_too_little_memory_names_the_remedy(train, pets):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.002)
    try:
        assert "Lower --batch-size" in train(pets, "--model", "resnet50", "--image-size", 448, status=1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_ranks_exchange_gpu_tensors(tmp_path):
    """NCCL wants a GPU for each rank. With only one, they share it through Gloo."""
    code = f"""{SCRIPT}
    if torch.cuda.device_count() == 1:
        torch.distributed.init_process_group("gloo")
    for sync in {MODES}:
        fit(sync, sync=sync)
    fit("everything", sync="topk", sparsity=1.0)
    """
    run_script(tmp_path, code, *TORCHRUN)
    run_script(tmp_path, SCRIPT + "\n    fit('alone')")
    assert torch.load(tmp_path / "plain.1.pt")[0]["0.weight"].is_cuda
    for name in MODES:
        assert_same(tmp_path, f"{name}.0", f"{name}.1", rtol=0, atol=0, check_device=False)
    for name in ("plain", "everything", "half", "partial"):
        assert_same(tmp_path, f"{name}.0", "alone.0", rtol=0, atol=2e-3)


def test_nccl_takes_every_exchange(tmp_path):
    """In a group of one, which shows that NCCL accepts each call, and that a mean of one changes nothing."""
    code = f"""
    import torch
    from stoker.train.distributed.gradient_sync import make_gradient_sync

    torch.distributed.init_process_group("nccl", "file://{tmp_path}/meeting", rank=0, world_size=1)
    for mode, sparsity in [("plain", None), ("half", None), ("partial", None), ("topk", 1), ("threshold", 1e-9)]:
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Conv2d(8, 2, 3))
        model, x = model.to("cuda", memory_format=torch.channels_last), torch.randn(4, 3, 9, 9, device="cuda")
        expected = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
        sync = make_gradient_sync(model, torch.optim.SGD(model.parameters()), mode, sparsity, ranks=2)
        sync.module(x).square().mean().backward()
        sync.after_backward(None)
        sync.after_update(1)
        sync.synchronize_model()
        torch.testing.assert_close([each.grad for each in model.parameters()], expected, rtol=2e-3, atol=1e-4)
    torch.distributed.destroy_process_group()
    """
    run_script(tmp_path, code)


def test_the_profiler_changes_no_result_and_adds_no_wait(tmp_path):
    code = """
    import torch
    torch.manual_seed(0)
    model, x = torch.nn.Linear(64, 64).cuda(), torch.randn(32, 64, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        step(), step(), step()
        torch.cuda._sleep(int(4e9))
        done = torch.cuda.current_stream().record_event()
        for _ in range(20):
            step()
        print("waited:", done.query())
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    for _ in range(10):
        graph.replay()
    print(model.weight.sum().item())
    """
    bare, profiled = run_script(tmp_path, code), profile(tmp_path, code)
    assert profiled.stdout == bare.stdout
    assert "waited: False" in bare.stdout
    assert "device_idle_s" in profiled.report
    assert "Warning" not in profiled.stderr


def test_traced_steps_give_the_devices_time_by_module_and_change_no_result(tmp_path):
    code = """
    import torch
    from torch import nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 8)).cuda()
    x, optimizer = torch.randn(8192, 512, device="cuda"), torch.optim.Adam(model.parameters())
    for _ in range(60):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    print(model[0].weight.sum().item())
    """
    bare, profiled = run_script(tmp_path, code), profile(tmp_path, code)
    report, weights = profiled.report, 512 * 4096 + 4096 * 4096 + 4096 * 8
    assert profiled.stdout == bare.stdout
    assert report["flops_per_step"] == 2 * 8192 * (3 * weights - 512 * 4096)  # the input needs no gradient
    assert report["modules"][0]["name"] == "2"
    assert 0 < report["share_of_peak"] <= 1
    assert report["memory"]["optimizer_bytes"] == pytest.approx(8 * weights, rel=0.01)
    assert report["memory"]["device_peak_bytes"] > report["memory"]["activations_bytes"] >= 2 * 4 * 8192 * 4096


def test_the_levers_for_a_gpu_are_applied_and_a_reused_buffer_is_still_waited_for(tmp_path):
    code = """
    import torch
    batches = torch.utils.data.DataLoader(torch.arange(64.0).repeat(2000, 1).T, 8)
    buffer, copies = torch.zeros(1 << 20).pin_memory(), []
    torch.ones(1).cuda().add(1).sum().item()
    pinned = [each for each in batches]
    warm = [each.cuda() for each in pinned]
    del warm
    torch.cuda._sleep(int(2e9))
    done = torch.cuda.current_stream().record_event()
    on_gpu = [each.to("cuda") for each in pinned]
    print(pinned[0].is_pinned(), done.query(), torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision())
    for number in range(3):
        copies.append(buffer.fill_(number).to("cuda"))
    print([each.mean().item() for each in copies], torch.cat(on_gpu)[:, 0].sum().item())
    """
    levers = dict.fromkeys(["copies", "tf32", "cudnn_autotuner"], True)
    (tmp_path / "tune.json").write_text(json.dumps({"version": 1, "levers": levers, "command": ["a.py"], "cores": 1}))
    done = run_script(tmp_path, code, "-m", "stoker", "run", "--tuned", ".")
    assert done.stdout == "True False True high\n[0.0, 1.0, 2.0] 2016.0\n"


def test_a_gpu_that_the_job_cannot_see_is_not_its_own(tmp_path, monkeypatch):
    code = """
    import time, torch
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8)))
    optimizer, end = torch.optim.SGD(model.parameters(), 0.01), time.monotonic() + 4
    while time.monotonic() < end:
        model(torch.randn(512, 1024)).square().mean().backward()
        optimizer.step()
    """
    for name, visible in (("seen", "0"), ("hidden", "")):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        (tmp_path / name).mkdir()
        found = [each["name"] for each in profile(tmp_path / name, code).report["findings"]]
        assert ("unused-gpu" in found) == (name == "seen")
