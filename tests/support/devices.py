"""A pretended CUDA device, which refuses what a real one does.

Every tensor really lies on the CPU, and its storage is marked with where it is said to be. This shows where
tensors are put, and nothing of CUDA's kernels, precision or memory.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ggufsmith.runner import torch_threads

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
# torch's own C++ makes its temporaries where their operands really are, so those suit both devices.
_EITHER = "either"
_aten = torch.ops.aten
# These take indices from the CPU.
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_real = torch._C.TensorBase


class WrongDevice(BaseException):
    """No `except Exception` may hide it."""


def _place(tensor):
    return getattr(tensor.untyped_storage(), "place", CPU)


def _tensors(*nested):
    return [each for each in tree_leaves(nested) if isinstance(each, torch.Tensor) and not each.is_meta]


def _put(result, place):
    for tensor in _tensors(result):
        tensor.untyped_storage().place = place
    return result


def _moved(tensor, device):
    place = CUDA if device.type == "cuda" else CPU
    return tensor if _place(tensor) == place else _put(tensor.clone(), place)


class _Operators(TorchDispatchMode):
    """Results lie where their operands do, and those must agree. A scalar on the CPU goes with anything."""

    def __init__(self, used):
        super().__init__()
        self._used = used

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket in (_aten.copy_, _aten.set_):
            return result
        operands = _tensors(args, kwargs)
        if operator.overloadpacket in _INDEXING and _place(args[0]) != CPU:
            operands = _tensors(args[0], args[2:])
        places = {_place(each) for each in operands}
        if CUDA not in places:
            return _put(result, CPU if CPU in places else _EITHER)
        if any(_place(each) == CPU and each.ndim for each in operands):
            raise WrongDevice(f"{operator} has tensors on the CPU and on {CUDA}")
        self._used.add(operator.overloadpacket.__name__)
        return _put(result, CUDA)


class _Placing(TorchFunctionMode):
    """Follows the calls that name a device, which torch would refuse before any operator is dispatched."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "cpu":
            return _moved(args[0], CPU)
        if name == "type_as":
            return _moved(function(*args), args[1].device)
        if name == "to":
            copy = kwargs.pop("copy", False)
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            device = args[1].device if args[1:] and torch.is_tensor(args[1]) else device
            if device is None or device.type == "meta":
                return function(*args, **kwargs, copy=copy)
            return _moved(args[0].to(dtype or args[0].dtype, copy=copy), device)
        named = kwargs.get("device")
        if named is not None and torch.device(named).type != "meta":
            return _moved(function(*args, **kwargs | {"device": CPU}), torch.device(named))
        result = function(*args, **kwargs)
        if name == "new_tensor":
            return _moved(result, args[0].device)
        return result if _tensors(args, kwargs) else _put(result, CPU)


def _device(tensor):
    real = _real.device.__get__(tensor)
    return CUDA if real == CPU and _place(tensor) == CUDA else real


def _numpy(tensor, **options):
    if tensor.device == CUDA and not options.get("force"):
        raise WrongDevice(f"a tensor on {CUDA} cannot become an array")
    return _real.numpy(tensor, **options)


@contextmanager
def pretended_cuda():
    """Yields the names of the operators that have run on the device."""
    used = set()

    class Pool(ThreadPoolExecutor):
        def submit(self, work, *args):
            return super().submit(placed, work, *args)

    def placed(work, *args):
        # A mode holds in one thread only.
        with _Placing(), _Operators(used):
            return work(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "device", property(_device))
        # np.asarray and its like come here too.
        patch.setattr(torch.Tensor, "numpy", _numpy)
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (80 << 30, 80 << 30))
        for name in ("memory_reserved", "memory_allocated"):
            patch.setattr(torch.cuda, name, lambda _: 0)
        patch.setattr(torch_threads, "ThreadPoolExecutor", Pool)
        with _Placing(), _Operators(used):
            yield used
