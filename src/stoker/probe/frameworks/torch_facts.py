"""Reads facts off PyTorch for the rules. Nothing here waits for a device or changes any state."""

import sys
from collections.abc import Mapping
from itertools import islice
from typing import Any

_MOST_TENSORS, _MOST_VALUES = 16, 4096


def of_process(torch: Any) -> dict[str, Any]:
    """Return PyTorch's version, its number of threads, and the global settings that affect speed."""
    facts = {
        "torch": str(torch.__version__),
        "torch_threads": torch.get_num_threads(),
        "anomaly_mode": torch.is_anomaly_enabled(),
        "deterministic": torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic,
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
    }
    if torch.cuda.is_initialized():
        precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
        facts["tf32"] = precision == "tf32" if precision else torch.backends.cuda.matmul.allow_tf32
        facts["cuda_capability"] = torch.cuda.get_device_capability()[0]
        facts["gpu_uuid"] = str(getattr(torch.cuda.get_device_properties(torch.cuda.current_device()), "uuid", ""))
    return facts


def of_worker() -> dict[str, Any]:
    """Return the sizes of the thread pools in this worker, which compete with those of the other workers."""
    opencv = sys.modules.get("cv2")
    return {"opencv_threads": opencv.getNumThreads()} if hasattr(opencv, "getNumThreads") and opencv else {}


def of_model(torch: Any, module: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """Return a module's size, device, type and input shape, or None if it has no parameters, as a loss has none."""
    layers = list(torch.nn.Module.modules(module))
    parameters = [p for layer in layers for p in layer._parameters.values() if type(p) is torch.nn.Parameter]
    if not parameters:
        return None
    tables = [layer for layer in layers if isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag)]
    device = parameters[0].device.type
    autocast = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    facts = {
        "name": type(module).__name__,
        "device": device,
        "device_index": parameters[0].device.index,
        "parameters": sum(parameter.numel() for parameter in parameters),
        "dense_embedding": sum(table.num_embeddings * table.embedding_dim for table in tables if not table.sparse),
        "convolutions": any(isinstance(layer, torch.nn.modules.conv._ConvNd) for layer in layers),
        "channels_last": any(each.dim() == 4 and not each.is_contiguous() for each in parameters),
        "dtype": str(torch.get_autocast_dtype(device) if autocast else parameters[0].dtype).removeprefix("torch."),
        "shape": shape_of([*args, *kwargs.values()]),
    }
    mask = kwargs.get("attention_mask")
    if mask is not None and (padding := padding_of({"attention_mask": mask})):
        facts["padding"] = padding
    return facts


def shape_of(batch: Any, depth: int = 3) -> list[int] | None:
    """Return the shape of the first array in a batch, or None."""
    shape = None if getattr(batch, "is_nested", False) else getattr(batch, "shape", None)
    if isinstance(shape, tuple):
        return list(shape) if all(type(size) is int for size in shape) else None
    if depth and isinstance(batch, Mapping | list | tuple):
        values = batch.values() if isinstance(batch, Mapping) else batch
        return next(filter(None, (shape_of(value, depth - 1) for value in islice(values, 8))), None)
    return None


def checksum(torch: Any, inputs: list[Any]) -> int | None:
    """Return a hash of some values of the first input, if it is a plain tensor on the CPU."""
    tensor: Any = inputs[0] if inputs else None
    if type(tensor) is not torch.Tensor or torch._C._are_functorch_transforms_active():
        return None
    if not (tensor.is_cpu and tensor.layout == torch.strided) or tensor.is_nested or tensor.is_quantized:
        return None
    return hash(tuple(tensor.detach().flatten()[:: 1 + tensor.numel() // 64].tolist()))


def padding_of(batch: Any) -> dict[str, int] | None:
    """Return the width of a batch of token sequences and the length of its longest, or None for other batches."""
    torch = sys.modules.get("torch")
    batch = [batch] if torch and type(batch) is torch.Tensor else batch
    values = (
        batch.items() if isinstance(batch, Mapping) else enumerate(batch) if isinstance(batch, list | tuple) else ()
    )
    for name, value in sorted(islice(values, 8), key=lambda item: "mask" not in str(item[0])):
        if torch and type(value) is torch.Tensor and value.is_cpu and value.ndim == 2 and value.layout == torch.strided:
            if value.is_nested or value.is_floating_point() or value.shape[1] < 16 or not 0 < value.numel() < 1 << 22:
                continue
            tokens = value.clone().numpy()  # `numpy` makes a tensor unresizable for good
            # Padding is whatever fills the last column: zeros in a mask, the pad token otherwise.
            real = (tokens != (0 if "mask" in str(name) else tokens[0, -1])).any(axis=0).nonzero()[0]
            return {"width": value.shape[1], "longest": int(real[-1]) + 1 if len(real) else value.shape[1]}
    return None


def of_optimizer(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer's name, and its `foreach` and `fused` settings."""
    group = optimizer.param_groups[0] if optimizer.param_groups else {}
    flags = {name: group[name] for name in ("foreach", "fused") if name in group}
    return {"name": type(optimizer).__name__, **flags}


def subnormal_share(torch: Any, optimizer: Any) -> float:
    """Return the largest share of subnormal values in some of the weights and optimizer state on the CPU."""
    weights = [parameter for group in optimizer.param_groups for parameter in group["params"]][:_MOST_TENSORS]
    state = [value for weight in weights for value in optimizer.state.get(weight, {}).values()]
    share = 0.0
    for tensor in (*weights, *state):
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
        if plain and tensor.dtype == torch.float32 and tensor.numel() >= _MOST_VALUES and tensor.is_contiguous():
            bits = tensor.detach().view(-1)[:: tensor.numel() // _MOST_VALUES].view(torch.int32) & 0x7FFFFFFF
            share = max(share, int(((bits > 0) & (bits < 0x00800000)).sum()) / len(bits))
    return round(share, 3)
