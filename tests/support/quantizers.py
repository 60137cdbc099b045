"""Quantizes a weight with each format's own code, and gives what that code decodes it to.

Each quantizer takes a matrix, and returns the stored tensors by suffix and the decoded matrix in f32.
"""

import importlib
import importlib.util
import sys
from functools import cache

import torch

from support.folders import change_json, change_weights, copied, weights_of


def quantized_copies(original, parent, quantize, settings):
    """A quantized copy of a checkpoint, and a float copy that holds the decoded weights."""
    stored, decoded = copied(original, parent / "stored"), copied(original, parent / "decoded")
    parts, matrices = {}, {}
    for name, weight in weights_of(original).items():
        if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            tensors, matrices[name] = quantize(weight)
            parts[name] = None
            parts |= {name.removesuffix("weight") + suffix: tensor for suffix, tensor in tensors.items()}
    change_weights(stored, parts)
    change_json(stored / "config.json", quantization_config=settings)
    change_weights(decoded, matrices)
    return stored, decoded


def fp8(block, suffix="weight_scale", dtype=torch.float8_e4m3fn, shape_scale=lambda scale: scale, **more):
    """torch does the rounding and the decoding. A side of None is the whole side."""

    def quantize(weight):
        rows, columns = (side or whole for side, whole in zip(block, weight.shape, strict=True))
        largest = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
        scale = largest / torch.finfo(dtype).max
        spread = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        spread = spread[: weight.shape[0], : weight.shape[1]]
        codes = (weight / spread).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
        return {"weight": codes, suffix: shape_scale(scale), **more}, codes.float() * spread

    return quantize


@cache
def _auto_round(module):
    """One of AutoRound's layers, without the start-up of its packages, which patches transformers."""
    for name in ("", ".utils", ".export", ".export.export_to_awq"):
        if f"auto_round{name}" not in sys.modules:
            spec = importlib.util.find_spec(f"auto_round{name}")
            sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules["auto_round.utils"].get_packing_device = lambda device=None: "cpu"
    return importlib.import_module(module)


def _grid(weight, bits, group, symmetric):
    """A layer with this weight, and a scale and a zero for each group: [rows, groups]."""
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    groups = weight.view(len(weight), -1, group)
    high = groups.abs().amax(-1) if symmetric else groups.amax(-1)
    low = -high if symmetric else groups.amin(-1)
    scales = ((high - low) / (2**bits - 1)).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    return layer, scales, zeros.clamp(1, 2**bits - 1).int()


def gptq(bits=4, group=32, *, symmetric=False, reordered=False, v2=False, **more):
    def quantize(weight):
        rows, columns = weight.shape
        module = _auto_round("auto_round_extension.torch.qlinear_torch" + ("" if v2 else "_zp"))
        packed = module.QuantLinear(bits, group, columns, rows, bias=False, g_idx=True)
        packed.device = "cpu"
        packed.pack(*_grid(weight, bits, packed.group_size, symmetric))
        # The library decodes with a g_idx only where a layer is no taller than it is wide.
        if reordered and rows <= columns:
            packed.g_idx = packed.g_idx[torch.randperm(columns, generator=torch.Generator().manual_seed(0))]
        tensors = {key: value.clone() for key, value in packed.state_dict().items()}
        if rows > columns:
            del packed.g_idx
        packed.scales = packed.scales.float()
        extra = {key: make(weight) for key, make in more.items()}
        return tensors | extra, packed(torch.eye(columns)).T

    return quantize


def awq(group=32):
    def quantize(weight):
        module = _auto_round("auto_round.export.export_to_awq.utils")
        layer, scales, zeros = _grid(weight, 4, group, symmetric=False)
        packed = module.WQLinear_GEMM.from_linear(layer, 4, group, scales=scales.T, zeros=zeros.T)
        decoded = module.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group)
        return packed.state_dict(), decoded.T

    return quantize


def bitsandbytes_4bit(kind, **options):
    def quantize(weight):
        from bitsandbytes import functional

        codes, state = functional.quantize_4bit(weight, quant_type=kind, **options)
        tensors = {f"weight.{key}": value for key, value in state.as_dict(packed=True).items()}
        # Decoded as one row: the library's AVX-512 kernel misplaces the scales of blocks that span two.
        state.shape = torch.Size((1, weight.numel()))
        return {"weight": codes, **tensors}, functional.dequantize_4bit(codes, state).reshape(weight.shape)

    return quantize


def bitsandbytes_int8(weight):
    from bitsandbytes import functional, nn

    layer = nn.Linear8bitLt(*weight.shape[::-1], bias=False, has_fp16_weights=False)
    layer.weight = nn.Int8Params(weight.half(), requires_grad=False, has_fp16_weights=False)
    tensors = layer.to("cpu").state_dict()
    return tensors, functional.int8_vectorwise_dequant(tensors["weight"], tensors["SCB"])


def compressed(form, **arguments):
    """A quantizer, and the config that goes with it."""
    settings = {"quant_method": "compressed-tensors", "format": form}
    settings["config_groups"] = {"group_0": {"targets": ["Linear"], "weights": arguments}}

    def quantize(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        rows, columns = weight.shape
        block = arguments.get("block_structure") or (1, arguments.get("group_size", columns))
        block = (rows, columns) if arguments["strategy"] == "tensor" else tuple(block)
        high, low = (
            sign * torch.nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0]
            for sign in (1, -1)
        )
        state = {"weight": weight}
        if arguments["strategy"] == "tensor_group":
            state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        scale, zero = calculate_qparams(low, high, scheme.weights, state.get("weight_global_scale"))
        compressor = BaseCompressor.get_value_from_registry(form)
        tensors = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
        return dict(tensors), compressor.decompress(tensors, scheme)["weight"].float()

    return quantize, settings
