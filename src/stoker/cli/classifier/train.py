"""`stoker train`."""

import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Exit, Option

from stoker.cli import options as flags
from stoker.errors import StokerError, UsageError

Augment = Literal["none", "flip", "crop", "resized-crop"]
Optimizer = Literal["sgd", "adam", "adamw"]
ScheduleName = Literal["constant", "step", "cosine"]
Precision = Literal["fp32", "bf16", "fp16"]
Sync = Literal["plain", "half", "partial", "topk", "threshold"]
OnError = Literal["raise", "skip"]


def without_hyperparameters(arguments: list[str]) -> list[str]:
    """Drop the flags that SageMaker's toolkit appends in its own spelling. The job's files give them instead."""
    passed = json.loads(os.environ.get("SM_USER_ARGS") or "[]") if arguments[:1] == ["train"] else []
    return arguments[: -len(passed)] if passed and arguments[-len(passed) :] == passed else arguments


def with_pretrained_name(arguments: list[str]) -> list[str]:
    """Move a name after `--pretrained` to a hidden option. Typer cannot declare an option whose value is optional."""
    words = [
        part for word in arguments for part in (word.split("=", 1) if word.startswith("--pretrained=") else [word])
    ]
    if "--pretrained" in words[:-1]:
        at = words.index("--pretrained") + 1
        data_came_first = not words[1].startswith("-") and not os.path.exists(words[at])
        if words[at].startswith("timm/") or (data_came_first and not words[at].startswith("-")):
            words.insert(at, "--pretrained-name")
    return words


def train(
    context: Context,
    data: Annotated[
        list[str] | None,
        Argument(
            metavar="[DATA]...",
            help="A path, pattern or URL, pipe:CHANNEL, or digits, cifar10, fashion-mnist or bloodmnist. "
            "Leave it out in a SageMaker job, or to resume.",
        ),
    ] = None,
    val: Annotated[
        list[str] | None,
        Option(metavar="DATA", help="Default: the val split, else the test split, else a tenth held out."),
    ] = None,
    format: flags.Format = None,
    image: flags.Image = None,
    label: flags.Label = None,
    label_pattern: flags.LabelPattern = None,
    image_root: Annotated[str | None, Option(metavar="DIR", help="Where a table's paths start.")] = None,
    encoding: flags.Encoding = None,
    bits: flags.Bits = None,
    model: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="cnn, linear, a torchvision classifier, timm/NAME or module:callable. "
            "Default: cnn up to 64 px, else resnet18.",
        ),
    ] = None,
    pretrained: Annotated[
        bool,
        Option(
            "--pretrained",
            help="Fine-tune the model's published weights. A name may follow, such as timm/resnet18.a1_in1k.",
        ),
    ] = False,
    pretrained_name: Annotated[str | None, Option(hidden=True)] = None,
    weights: Annotated[
        Path | None, Option(metavar="FILE", help="Fine-tune from a state dict, safetensors or a model.pt.")
    ] = None,
    image_size: Annotated[int | None, Option(min=1, help="The side of the model's input, in pixels.")] = None,
    channels: Annotated[int | None, Option(min=1, help="1 reads image files as grey; 3 triples grey.")] = None,
    augment: Annotated[
        Augment | None,
        Option(help="Default: none for grey images, crop for small ones, resized-crop for photos."),
    ] = None,
    epochs: Annotated[int, Option(min=1, help="Passes over the training data.")] = 10,
    batch_size: Annotated[
        int | None, Option(min=1, help="Default: 256 up to 64 px, else 32; less for little data.")
    ] = None,
    optimizer: Annotated[Optimizer, Option(help="The update rule.")] = "adam",
    lr: Annotated[
        float | None, Option(min=0, max=1e30, help="Default: 0.001, or 0.05 for sgd; a fifth of that to fine-tune.")
    ] = None,
    momentum: Annotated[float | None, Option(min=0, max=1, help="For sgd. Default: 0.9.")] = None,
    weight_decay: Annotated[
        float | None, Option(min=0, help="Default: 0 for adam, 0.01 for adamw, 0.0005 for sgd.")
    ] = None,
    schedule: Annotated[
        ScheduleName, Option(help="step cuts the learning rate to a tenth after 80% of the steps.")
    ] = "cosine",
    seed: Annotated[int, Option(help="Decides the first weights, the order and the augmentation.")] = 0,
    device: flags.Device = None,
    workers: Annotated[int | None, Option(min=0, help="Loader threads. Default: tuned.")] = None,
    on_error: Annotated[OnError, Option(help="skip lists unreadable samples and goes on, up to 1%.")] = "skip",
    out: Annotated[Path | None, Option(metavar="RUN", help="The run folder. Default: a new one under runs/.")] = None,
    dtype: flags.Dtypes = None,
    classes: Annotated[int | None, Option(min=2, help="How many there are, where a stream cannot tell.")] = None,
    root: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Of a SageMaker job or pipe (default: SAGEMAKER_BASE_DIR, else /opt/ml), or as --image-root.",
        ),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint in --out, if it has one.")] = False,
    checkpoint_every: Annotated[float, Option(metavar="SECONDS", help="Besides at the ends of epochs.")] = 600,
    patience: Annotated[
        int | None, Option(min=1, help="Stop after this many epochs without a lower validation loss.")
    ] = None,
    keep_best: Annotated[bool, Option(help="End with the weights of the lowest validation loss.")] = False,
    precision: Annotated[Precision, Option(help="bf16 and fp16 are mixed precision.")] = "fp32",
    accumulate: Annotated[int, Option(min=1, help="The batches in one update.")] = 1,
    clip: Annotated[float | None, Option(metavar="NORM", help="The largest norm of the gradients.")] = None,
    compile: Annotated[bool, Option(help="Run the model through torch.compile.")] = False,
    devices: Annotated[
        int | None,
        Option(min=1, help="Ranks to start on this machine, or in each task of a launcher: one for each GPU."),
    ] = None,
    sync: Annotated[Sync, Option(help="How ranks synchronise their gradients.")] = "plain",
    sparsity: Annotated[
        float | None, Option(help="For topk, the share that is sent; for threshold, the least size. Default: 0.01.")
    ] = None,
    summaries: Annotated[bool, Option(help="Record the default summaries for TensorBoard.")] = True,
    config: Annotated[Path | None, Option(metavar="FILE", help="These settings as JSON or TOML. Flags win.")] = None,
) -> None:
    """Train a classifier, and say where the time went."""
    began = time.time()
    from stoker.cli.classifier.train_config import as_options, read_config
    from stoker.host.sagemaker import TrainingJob
    from stoker.tools import training

    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = {name: context.params[name] for name, how in sources.items() if how and how.name == "COMMANDLINE"}
    given = {name: value for name, value in given.items() if value not in ((), [], None) and name != "config"}
    given = (as_options(read_config(config), str(config), context) if config else {}) | given
    is_whole = "data" in given or (given.get("resume") and "out" in given)
    job = None if is_whole else TrainingJob.find(given.get("root"))
    if "root" in given and any(Path(each).is_file() for each in given.get("data", ())):  # a table has no job
        given.setdefault("image_root", str(given["root"]))
    if is_whole and "SM_MODEL_DIR" in os.environ:
        print(
            "Note: since DATA or --out is given, the job's channels, settings and folders are not used.",
            file=sys.stderr,
        )
    if job is None and given.get("resume") and "out" not in given:
        raise UsageError("--resume needs the run folder to go on in. Give it as --out.")
    if job is None and not is_whole:
        raise UsageError("Give the DATA to train on, such as: stoker train digits. No SageMaker job was found either.")
    try:
        from_job = as_options(job.hyperparameters(), "The job's hyperparameters", context, in_job=True) if job else {}
        code = training.train(_settings(from_job | given), job, began)
    except Exception as error:
        if job:
            job.fail(str(error) if isinstance(error, StokerError) else f"{type(error).__name__}: {error}")
        raise
    if job and code not in (0, 130, 143):
        job.fail(f"A rank ended with code {code}. See the log.")
    raise Exit(code)


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    """Convert the command's options to the names and plain values of `Settings`."""
    settings = dict(options)
    for option, value in settings.items():
        if isinstance(value, float) and (math.isnan(value) or (math.isinf(value) and option != "checkpoint_every")):
            raise UsageError(f"--{option.replace('_', '-')} is {value}. Give a finite number.")
    model, name = settings.get("model"), settings.pop("pretrained_name", None)
    if name and model and model.split("/")[-1].split(".")[0] != name.split("/")[-1].split(".")[0]:
        raise UsageError(f"--pretrained {name} names another model than --model {model}. Drop one.")
    settings |= {"model": name} if name else {}
    settings = flags.with_dtypes(settings)
    settings |= {key: list(settings[key]) for key in ("data", "val", "label") if key in settings}
    return settings | {key: Path(settings[key]).expanduser() for key in ("weights", "out", "root") if key in settings}
