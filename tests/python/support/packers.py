"""Writers of quantisation schemes, without evenmoe.

Each takes a dict of matrices, and gives their saved tensors, their values, and the config. Those of
compressed-tensors run that library. The others' libraries need an older PyTorch and transformers,
so these draw codes at random and pack them as those do. tests/hosts/quantizers runs the real ones.
"""

import json
import tempfile
from pathlib import Path

import torch
from torch import nn

from support import skip_without
from support.quantized_models import E2M1, random_fp8

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def _linears(matrices):
    """The library compresses nn.Linear, and transformers' experts are one tensor."""
    root = nn.Module()
    for name, weight in matrices.items():
        *path, last, _ = name.split(".")
        parent = root
        for step in path:
            parent = parent._modules.setdefault(step, nn.Module())
        parent.add_module(last, nn.Linear(*weight.shape[::-1], bias=False, device="meta"))
    root.load_state_dict(matrices, assign=True)
    return root.requires_grad_(False)


def _calibrate(linear):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    rounding, scale, weight = linear.quantization_scheme.weights, linear.weight_scale, linear.weight
    size = rounding.block_structure or [
        whole // count for whole, count in zip(weight.shape, [*scale.shape, 1], strict=False)
    ]
    least, most = (
        s * nn.functional.max_pool2d(s * weight[None], size, ceil_mode=True) for s in (-1, 1)
    )
    if (factor := getattr(linear, "weight_global_scale", None)) is not None:
        factor.copy_(generate_gparam(least.min(), most.max()))
    found = calculate_qparams(least[0], most[0], rounding, factor)
    for tensor, value in zip((scale, linear.weight_zero_point), found, strict=True):
        tensor.copy_(value.view_as(tensor))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(linear, name):
            getattr(linear, name).uniform_(0.1, 0.2)


def _decompressed(linear):
    """In float32: given 16-bit scales or NVFP4, the library would round its products."""
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    if hasattr(linear, "weight_global_scale"):
        shape, rounding = (linear.out_features, linear.in_features), linear.quantization_scheme
        values = unpack_fp4_from_uint8(linear.weight_packed, *shape, dtype=torch.float32)
        options = {"args": rounding.weights, "global_scale": linear.weight_global_scale}
        return dequantize(values, linear.weight_scale.float(), dtype=torch.float32, **options)
    if hasattr(linear, "weight_scale"):
        if linear.weight_scale.is_floating_point():
            linear.weight_scale.data = linear.weight_scale.float()
        decompress_module(linear)
    return linear.weight.detach().float()


def compressed(*groups, ignore=()):
    """A group is one of the library's presets or the weights' arguments, or that and a target."""

    def write(matrices):
        skip_without("compressed_tensors")
        from compressed_tensors import ModelCompressor
        from compressed_tensors import quantization as library

        schemes = {}
        for index, group in enumerate(groups):
            preset, target = group if isinstance(group, tuple) else (group, "Linear")
            schemes[f"group_{index}"] = (
                library.preset_name_to_scheme(preset, [target])
                if isinstance(preset, str)
                else library.QuantizationScheme(targets=[target], weights=preset)
            )
        root = _linears(matrices)
        config = library.QuantizationConfig(config_groups=schemes, ignore=list(ignore))
        library.apply_quantization_config(root, config)
        for module in root.modules():
            if hasattr(module, "weight_scale"):
                _calibrate(module)
        compressor = ModelCompressor.from_pretrained_model(root)
        compressor.compress_model(root)
        saved = {name: tensor.clone() for name, tensor in root.state_dict().items()}
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "config.json")).write_text("{}")
            compressor.update_config(folder)
            fields = json.loads(file.read_text())
        modules = {name: root.get_submodule(name.removesuffix(".weight")) for name in matrices}
        return saved, {name: _decompressed(each) for name, each in modules.items()}, fields

    return write


def by_matrix(pack, scheme, **config):
    """``pack`` takes a name without its "weight" and a shape, and gives tensors and values."""

    def write(matrices):
        saved, values = {}, {}
        for name, weight in matrices.items():
            stem = name.removesuffix("weight")
            tensors, values[name] = pack(stem, weight.shape)
            saved |= {stem + suffix: tensor for suffix, tensor in tensors.items()}
        return saved, values, config | ({"quantization_config": scheme} if scheme else {})

    return write


def _words(nibbles, order=range(8)):
    eights = nibbles.unflatten(1, (-1, 8))[..., list(order)]
    return (eights << torch.arange(0, 32, 4)).sum(2).int()


def random_int4(shape, group, symmetric=False):
    """Codes [N, K], zero points and scales [N, groups], and the values."""
    rows, columns = shape
    grid = rows, columns // group
    codes, zeros = torch.randint(16, shape), torch.randint(16, grid)
    zeros = torch.full(grid, 8) if symmetric else zeros
    scales = (2 ** (2 * torch.rand(grid) - 4) / columns**0.5).half()
    values = (codes.view(*grid, group) - zeros[..., None]) * scales[..., None].float()
    return codes, zeros, scales, values.flatten(1)


def pack_awq(codes, zeros, scales):
    words = {"qweight": _words(codes.T, AWQ_ORDER), "qzeros": _words(zeros.T, AWQ_ORDER)}
    return words | {"scales": scales.T}


def pack_gptq(codes, zeros, scales, version=1):
    order = torch.arange(codes.shape[1]) // (codes.shape[1] // zeros.shape[1])
    words = {"qweight": _words(codes).T, "qzeros": _words(zeros.T) - 0x11111111 * (version == 1)}
    return words | {"scales": scales.T, "g_idx": order.int()}


def awq(group):
    def pack(_, shape):
        *parts, values = random_int4(shape, group)
        return pack_awq(*parts), values

    scheme = {"quant_method": "awq", "zero_point": True, "group_size": group, "bits": 4}
    return by_matrix(pack, scheme | {"version": "gemm", "modules_to_not_convert": ["mlp.gate"]})


def gptq(group, symmetric, version=1, biases=False, finer="no module"):
    """Modules with ``finer`` in their names have groups of 32."""

    def pack(stem, shape):
        size = 32 if finer in stem else shape[1] if group == -1 else group
        *parts, values = random_int4(shape, size, symmetric)
        extra = {"bias": torch.zeros(shape[0], dtype=torch.float16)} if biases else {}
        return pack_gptq(*parts, version) | extra, values

    scheme = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": symmetric}
    scheme |= {"desc_act": False, "damp_percent": 0.01, "true_sequential": True}
    scheme |= {"dynamic": {f"+:.*{finer}.*": {"group_size": 32}, "-:.*mlp.gate$": {}}}
    return by_matrix(pack, scheme | {"checkpoint_format": "gptq_v2" if version == 2 else "gptq"})


def _random_fp4(shape, scales):
    codes = torch.randint(16, shape)
    values = torch.cat([E2M1, -E2M1])[codes].view(*scales.shape, -1) * scales[..., None]
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), values.flatten(1)


def _random_e4m3(shape):
    return (torch.randn(shape) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)


def pack_modelopt(algorithm, shape):
    factor, inputs = (1 + torch.rand(())) / 256 / shape[1] ** 0.5, 0.1 + torch.rand(()) / 10
    if algorithm == "NVFP4":
        scales = (32 + 64 * torch.rand(shape[0], shape[1] // 16)).to(torch.float8_e4m3fn)
        data, values = _random_fp4(shape, scales.float() * factor)
        tensors = {"weight": data, "weight_scale": scales, "weight_scale_2": factor}
        return tensors | {"input_scale": inputs}, values
    data = _random_e4m3(shape)
    if algorithm == "FP8":
        return {
            "weight": data,
            "weight_scale": factor,
            "input_scale": inputs,
        }, data.float() * factor
    scales = factor * (1 + torch.rand(shape[0]))
    return {"weight": data, "weight_scale": scales}, data.float() * scales[:, None]


def modelopt(algorithm, of_attention=None, beside=False):
    """With ``beside``, the scheme goes under the name of its own file."""

    def write(matrices):
        def pick(name):
            return of_attention if of_attention and "self_attn" in name else algorithm

        scheme = {"quant_algo": algorithm, "group_size": 16, "kv_cache_quant_algo": "FP8"}
        if of_attention:
            layers = {name.removesuffix(".weight"): {"quant_algo": pick(name)} for name in matrices}
            scheme |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        producer = {"producer": {"name": "modelopt", "version": "0.49.0"}}
        own = producer | {"quantization": scheme | {"exclude_modules": ["lm_head", "*.gate"]}}
        scheme |= producer | {"quant_method": "modelopt", "ignore": ["lm_head"]}
        config = {"hf_quant_config": own} if beside else {"quantization_config": scheme}
        pack = by_matrix(lambda stem, shape: pack_modelopt(pick(stem), shape), None, **config)
        saved, values, config = pack(matrices)
        return saved | {"model.layers.0.self_attn.k_scale": torch.rand(())}, values, config

    return write


def _random_exponents(shape, least):
    exponents = torch.randint(least, least + 3, (shape[0], shape[1] // 32))
    return exponents.byte(), 2.0 ** (exponents - 127)


def deepseek_v4():
    def pack(stem, shape):
        if ".experts." not in stem:
            tensors, values = random_fp8("weight", shape, torch.float8_e8m0fnu)
            return {"weight": tensors["weight"], "scale": tensors["weight_scale_inv"]}, values
        exponents, scales = _random_exponents(shape, 120)
        data, values = _random_fp4(shape, scales)
        return {
            "weight": data.view(torch.int8),
            "scale": exponents.view(torch.float8_e8m0fnu),
        }, values

    scheme = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0"}
    scheme |= {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return by_matrix(pack, scheme, expert_dtype="fp4")


def minimax_mxfp8():
    def pack(_, shape):
        data, (exponents, scales) = _random_e4m3(shape), _random_exponents(shape, 115)
        values = data.float() * scales.repeat_interleave(32, 1)
        return {"weight": data, "weight_scale_inv": exponents}, values

    scheme = {"quant_method": "mxfp8", "weight_block_size": [1, 32], "activation_scheme": "dynamic"}
    return by_matrix(pack, scheme)


def minimax_fp8(side):
    def pack(_, shape):
        data, grid = _random_e4m3(shape), [-(-size // side) for size in shape]
        scales = (2 ** (3 * torch.rand(grid) - 12)).bfloat16()
        spread = scales.float().kron(torch.ones(side, side))[: shape[0], : shape[1]]
        return {"weight": data, "weight_scale_inv": scales}, data.float() * spread

    scheme = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [side, side]}
    return by_matrix(pack, scheme | {"modules_to_not_convert": ["gate", "lm_head"]})
