"""What `stoker run --tuned` does to a script, and how a trial's figures are judged."""

import json
import math
import os

import numpy as np
import pytest
from support import ROOT, python, read_json

from stoker.tuning.losses import compare_losses
from stoker.tuning.pairs import Pair
from stoker.tuning.speedup import speedup_of, spread_between_runs

STORED = ROOT / "tests/stored/v1/tuned"
SCRIPT = """
import copy, gc, json, os, torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

torch.set_num_threads(2)
torch.manual_seed(0)

class Images(torch.utils.data.Dataset):
    data = torch.randn(24, 3, 8, 8)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.data[index], torch.get_num_threads()

net = nn.Sequential(nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), nn.Conv2d(4, 2, 3), nn.Tanh())
model, loader = copy.deepcopy(net), DataLoader(Images(), 4, False, None, None, 1)
optimizer, losses = torch.optim.Adam(model.parameters(), 0.01, foreach=False), []
if os.path.exists("resume.pt"):
    optimizer.load_state_dict(torch.load("resume.pt"))
for images, threads in loader:
    optimizer.zero_grad()
    (loss := model(images).view(4, -1)[:, ::3].square().mean()).backward()
    optimizer.step()
    losses.append(loss.item())
save_file(model.state_dict(), "model.safetensors")
if not os.path.exists("resume.pt"):
    torch.save(optimizer.state_dict(), "resume.pt")
is_converted = not model[1].weight.is_contiguous()
model[1].weight.grad = torch.arange(72.0).reshape(2, 4, 3, 3) - 30
optimizer.step()
model[1].weight.data.view(-1)[::2] = 0
losses += torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
print(json.dumps({
    "losses": losses,
    "keys": list(model.state_dict()),
    "threads": [torch.get_num_threads(), threads[0].item()],
    "loader": [type(loader).__module__.partition(".")[0], loader.num_workers],
    "fused": optimizer.param_groups[0]["fused"],
    "channels_last": is_converted,
    "compiled": [each._compiled_call_impl is not None for each in (model, model[0])],
    "frozen": gc.get_freeze_count() > 10_000,
    "allocator": os.environ.get("MALLOC_MMAP_MAX_"),
}))
"""


@pytest.mark.slow
def test_the_stored_levers_are_applied_and_the_losses_stay(tmp_path):
    """Both runs resume from a plain optimizer's state, set a gradient by hand, and write through a weight's view."""
    (tmp_path / "train.py").write_text(SCRIPT)
    for _ in range(2):
        plain = python("train.py", cwd=tmp_path)
    environment = os.environ | {"TORCH_COMPILE_DISABLE": "1"}
    done = python("-m", "stoker", "run", "--tuned", STORED, "train.py", cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stderr
    plain, tuned = json.loads(plain.stdout), json.loads(done.stdout)
    assert tuned == {
        "losses": pytest.approx(plain["losses"], rel=1e-4, abs=1e-5),
        "keys": plain["keys"],
        "threads": [3, 1],
        "loader": ["stoker", 2],
        "fused": True,
        "channels_last": True,
        "compiled": [True, False],
        "frozen": True,
        "allocator": "0",
    }
    assert all(plain[name] != tuned[name] for name in tuned.keys() - {"losses", "keys"})


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (None, "--tuned takes the folder that `stoker tune` wrote"),
        ({"version": 2}, "needs a newer Stoker"),
        ({"levers": {"../../os": 1}}, "names the lever '../../os', which this Stoker lacks"),
        ({"levers": {"loader": 3}}, "cannot be read"),
    ],
)
def test_a_result_that_cannot_be_used_is_refused(command, tmp_path, change, said):
    (tmp_path / "train.py").touch()
    if change:
        (tmp_path / "tune.json").write_text(json.dumps(read_json(STORED / "tune.json") | change))
    assert said in command("run", "--tuned", tmp_path, "train.py", status=1)


def test_levers_for_another_script_or_machine_are_warned_of(tmp_path):
    (tmp_path / "other.py").write_text("raise SystemExit(7)")
    (tmp_path / "tune.json").write_text(json.dumps(read_json(STORED / "tune.json") | {"cores": 999}))
    done = python("-m", "stoker", "run", "--tuned", ".", "other.py", cwd=tmp_path)
    assert done.returncode == 7
    assert "measured on train.py, not on other.py" in done.stderr
    assert "measured on 999 cores" in done.stderr


FALLING = [2.3, 2.25, 2.28, 2.1, 2.15, 2.0, 2.04, 1.9]


@pytest.mark.parametrize(
    ("losses", "lever", "expected"),
    [
        (FALLING[:5], "threads", "exact"),
        ([each * (1 + 1e-6) for each in FALLING], "threads", "close"),
        ([each * 1.01 for each in FALLING], "threads", "changed"),
        ([each * 1.01 for each in FALLING], "loader", "close"),
        ([each * 1.3 for each in FALLING], "loader", "changed"),
        ([2.3, *(each + 0.5 for each in FALLING[1:])], "fused_optimizer", "changed"),
        ([*FALLING[:6], math.nan], "bfloat16", "not finite"),
        ([each * (1 + 1e-6) for each in FALLING], "bfloat16", "changed"),
    ],
)
def test_losses_are_told_apart(losses, lever, expected):
    assert compare_losses(losses, FALLING, FALLING, {lever: True}) == expected


@pytest.mark.parametrize("count", [1, 3])
def test_the_interval_holds_the_true_speedup_in_about_19_of_20(count):
    rng = np.random.default_rng(0)

    def pair():
        """Steps differ in cost and the machine drifts, for both alike. Each block and each run has its own noise."""
        shared = rng.lognormal(0, 0.3, 10)
        old, new = (shared * rng.lognormal(0, 0.1, 10) * rng.lognormal(0, 0.018) for _ in range(2))
        return Pair(list(1.3 * old), list(new), 0.0, [], [])

    found = [speedup_of([pair() for _ in range(count)], spread_between_runs(True, [])) for _ in range(400)]
    assert 0.94 < np.mean([each.low < 1.3 < each.high for each in found]) < 0.998
