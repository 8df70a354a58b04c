"""What the configs of AWQ and GPTQ mean, as AutoAWQ, AutoGPTQ, GPTQModel and transformers write."""

from collections.abc import Iterator

from evenmoe._checkpoint import encodings
from evenmoe._checkpoint.encodings import INT4_GROUPS, WHOLE, Encoding
from evenmoe._checkpoint.section import Section

# Besides those that are read below, they tell how it was calibrated and which kernels to run.
_ROUNDING_KEYS = {"bits", "group_size", "sym", "desc_act", "mse", "damp_percent"}
_KEYS = _ROUNDING_KEYS | {
    *("quant_method", "method", "format", "checkpoint_format", "version", "zero_point", "dynamic"),
    *("static_groups", "pack_dtype", "lm_head", "meta", "modules_to_not_convert", "backend"),
    *("modules_in_block_to_quantize", "block_name_to_quantize", "cache_block_outputs", "dataset"),
    *("module_name_preceding_first_block", "tokenizer", "batch_size", "pad_token_id"),
    *("true_sequential", "act_group_aware", "damp_auto_increment", "model_seqlen"),
    *("model_name_or_path", "model_file_base_name", "max_input_length", "use_cuda_fp16"),
    *("use_exllama", "disable_exllama", "exllama_config"),
    *("do_fuse", "fuse_max_seq_len", "modules_to_fuse"),
}
_GPTQ_VERSIONS = {"gptq": 1, "gptq_v2": 2}


def of_awq(scheme: Section) -> Iterator[Encoding]:
    for key in ("version", "format", "checkpoint_format"):
        scheme.choice(key, ("gemm", "GEMM", None))
    scheme.choice("backend", ("autoawq", "auto", None))  # llm-awq has another order.
    return (encodings.awq(group) for group, _ in _roundings(scheme))


def of_gptq(scheme: Section) -> Iterator[Encoding]:
    format = scheme.choice("format", tuple(_GPTQ_VERSIONS), "gptq")
    version = _GPTQ_VERSIONS[scheme.choice("checkpoint_format", tuple(_GPTQ_VERSIONS), format)]
    roundings = list(_roundings(scheme))
    # Symmetric tensors look like the others, so their zero points go only if all are.
    symmetric = all(each for _, each in roundings)
    return (encodings.gptq(group, symmetric, version) for group, _ in roundings)


def _roundings(scheme: Section) -> Iterator[tuple[int, bool]]:
    """The group and the symmetry of the whole model, and of each exception to it."""
    scheme.only(_KEYS).choice("pack_dtype", ("int32", None))
    exceptions = scheme.parts("dynamic") if scheme.values.get("dynamic") else ()
    group, symmetric = None, False
    for index, each in enumerate([scheme, *(part.only(_ROUNDING_KEYS) for part in exceptions)]):
        each.choice("bits", (4,), 4)
        if not scheme.values.get("static_groups"):
            each.choice("desc_act", (False, None), why=" (g_idx would reorder the columns)")
        size = each.choice("group_size", (*INT4_GROUPS, -1), group)
        is_symmetric = each.choice("sym", (True, False), symmetric)
        if index == 0:
            group, symmetric = size, is_symmetric
        yield WHOLE if size == -1 else size, is_symmetric
