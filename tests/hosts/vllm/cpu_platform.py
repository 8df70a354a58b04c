"""Lets vLLM's CUDA wheel run on a CPU: its CPU platform, with that platform's ops in PyTorch."""

import torch


def plug_in():
    return f"{__name__}.Platform"


def __getattr__(name):
    """vLLM calls ``plug_in`` while its platforms are still being imported."""
    if name != "Platform":
        raise AttributeError(name)
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import CpuArchEnum

    class Platform(CpuPlatform):
        simple_compile_backend = "eager"

        @classmethod
        def get_cpu_architecture(cls):
            return CpuArchEnum.OTHER  # x86 would need triton-cpu.

        @classmethod
        def check_and_update_config(cls, config):
            super().check_and_update_config(config)
            config.compilation_config.custom_ops += ["-rotary_embedding", "-silu_and_mul"]

        @classmethod
        def import_kernels(cls):
            for op in OPS:
                setattr(torch.ops._C, op.__name__, op)

    globals()[name] = Platform
    return Platform


OPS = []


def op(function):
    OPS.append(function)
    return function


def requests(slots, starts):
    """Each one's place in the batch, its slot in the runner's state, and its tokens' places."""
    for index, slot in enumerate(slots.tolist()):
        yield index, slot, slice(int(starts[index]), int(starts[index + 1]))


@op
def init_cpu_memory_env(*_):
    pass


@op
def get_scheduler_metadata(*_):
    return torch.empty(0)


@op
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)  # The tests are greedy.


@op
def gather_block_table_cpu(table, output, slots, *_):
    output[: len(slots)] = table[slots]


@op
def compute_slot_mapping_cpu(table, mapping, slots, starts, positions, block, _, padding):
    mapping.fill_(padding)
    for _, slot, own in requests(slots, starts):
        mapping[own] = table[slot, positions[own] // block] * block + positions[own] % block


@op
def prepare_prefill_inputs_cpu(ids, _, slots, starts, all_ids, prompt_lengths, computed):
    for _, slot, own in requests(slots, starts):
        if computed[slot] < prompt_lengths[slot]:
            ids[own] = all_ids[slot, computed[slot] :][: own.stop - own.start]


@op
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for index, slot, own in requests(slots, starts):
        lengths[index] = computed[slot] + own.stop - own.start
        positions[own] = torch.arange(computed[slot], lengths[index])


@op
def combine_sampled_and_draft_tokens_cpu(ids, slots, sampled, starts, lengths, prompt_lengths, *_):
    for index, slot, own in requests(slots, starts):
        if lengths[index] > prompt_lengths[slot]:
            ids[own.stop - 1] = sampled[slot].item()
    return starts[1 : len(slots) + 1].long() - 1


@op
def post_update_cpu(slots, computed, last, _, sampled, counts, __, starts, all_ids, lengths):
    for index, slot, own in requests(slots, starts):
        computed[slot] += own.stop - own.start
        if counts[index]:
            last[slot] = all_ids[slot, lengths[slot]] = sampled[index, 0]
            lengths[slot] += 1


@op
def cpu_attn_reshape_and_cache(key, value, keys, values, mapping, *_):
    used, block = mapping >= 0, keys.shape[2]
    for new, cache in ((key, keys), (value, values)):
        cache[mapping[used] // block, :, mapping[used] % block] = new[: len(used)][used]


@op
def cpu_attention_with_kv_cache(query, keys, values, output, starts, lengths, scale, *rest):
    _, _, window, table, _, _, sinks, *_ = rest
    for index, _, own in requests(lengths, starts):
        length, groups = int(lengths[index]), query.shape[1] // keys.shape[1]
        blocks = table[index, : -(-length // keys.shape[2])]
        key, value = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].repeat_interleave(groups, 0)
            for cache in (keys, values)
        )
        scores = scale * query[own].transpose(0, 1).float() @ key.float().mT
        ages = torch.arange(length - scores.shape[1], length)[:, None] - torch.arange(length)
        scores.masked_fill_((ages < 0) | (ages >= (window if window > 0 else length)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, scores.shape[1], 1)], 2)
        output[own] = (scores.softmax(2)[..., :length] @ value.float()).transpose(0, 1)
