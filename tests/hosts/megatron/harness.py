"""Tiny Megatron models, and the loop that trains them with Megatron's schedules and optimizers."""

import functools
import os
from dataclasses import dataclass, field

os.environ["TORCH_COMPILE_DISABLE"] = "1"  # Megatron would compile each small function.

import torch
import without_gpu

if not torch.cuda.is_available():
    without_gpu.install()

from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe.experts import GroupedMLPSubmodules, TEGroupedMLP
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.transformer_layer import (
    MoETransformerLayer,
    TransformerLayer,
    TransformerLayerSubmodules,
)
from torch import nn
from torch.nn import functional

import evenmoe.megatron

VOCABULARY, LENGTH, HIDDEN, EXPERTS = 64, 16, 32, 8
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Seeded random picks, or else the rounding of one layer would change those of the next.
BF16 = {"bf16": True, "params_dtype": torch.bfloat16, "moe_router_force_load_balancing": True}
_DEFAULTS = {
    "num_layers": 2,
    "hidden_size": HIDDEN,
    "ffn_hidden_size": 16,
    "num_attention_heads": 2,
    "num_moe_experts": EXPERTS,
    "expert_tensor_parallel_size": 1,
    "gated_linear_unit": True,
    "activation_func": functional.silu,
    "add_bias_linear": False,
    "moe_router_dtype": "fp32",
    "normalization": "RMSNorm",
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "moe_aux_loss_coeff": 0.01,
    "init_method_std": 0.2,
    "transformer_impl": "local",
}


class GroupedLinear(nn.Module):
    """In place of Transformer Engine's, whose parameters it has, so that TEGroupedMLP can run."""

    def __init__(self, count, inputs, outputs, *, config, init_method, skip_bias_add, **_):
        super().__init__()
        self.count, self.config, self.skip_bias_add = count, config, skip_bias_add
        self.reports, self.has_run = [], False
        shapes = {"weight": (outputs, inputs)} | (
            {"bias": outputs} if config.add_bias_linear else {}
        )
        for kind, shape in shapes.items():
            for index in range(count):
                values = torch.empty(shape, dtype=config.params_dtype, device=DEVICE)
                with tensor_parallel.get_cuda_rng_tracker().fork("expert-parallel-rng"):
                    parameter = nn.Parameter(init_method(values))
                parameter.allreduce = config.expert_model_parallel_size == 1
                parameter.skip_backward_post_hook = config.delay_wgrad_compute
                self.register_parameter(f"{kind}{index}", parameter)

    def register_wgrad_accumulation_and_reduce_hooks(self, hook):
        self.reports.append(hook)

    def backward_dw(self):
        assert self.has_run, "Transformer Engine would have no deferred work to do"
        for report in self.reports:
            report()

    def forward(self, x, counts):
        self.has_run = True
        weights = [getattr(self, f"weight{index}") for index in range(self.count)]
        biases = [getattr(self, f"bias{index}", None) for index in range(self.count)]
        skipped = self.skip_bias_add and self.config.add_bias_linear
        added = [None] * self.count if skipped else biases
        y = torch.cat(list(map(functional.linear, x.split(counts), weights, added)))
        return y, biases if skipped else None


def _new_norm(kind, config, hidden_size, eps=1e-5, **_):
    """Megatron's wrapper of PyTorch's norm refuses sequence parallelism, for want of this mark."""
    norm = nn.RMSNorm(hidden_size, eps)
    norm.weight.sequence_parallel = config.sequence_parallel
    return norm


WrappedTorchNorm.__new__ = _new_norm


@functools.lru_cache(maxsize=1)
def _arrange(tensor, pipeline, virtual, expert, expert_tensor):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        *(tensor, pipeline, virtual),
        expert_model_parallel_size=expert,
        expert_tensor_parallel_size=expert_tensor,
        create_gloo_process_groups=False,
    )


def new_config(seed=0, unchecked=(), **options):
    """Also arranges the ranks for it, and seeds them. ``unchecked`` options are set afterwards."""
    dtype = options.get("params_dtype", torch.float32)
    config = TransformerConfig(**_DEFAULTS | options, pipeline_dtype=dtype)
    vars(config).update(unchecked)
    _arrange(
        config.tensor_model_parallel_size,
        config.pipeline_model_parallel_size,
        config.virtual_pipeline_model_parallel_size,
        config.expert_model_parallel_size,
        config.expert_tensor_parallel_size,
    )
    destroy_moe_metrics_tracker()  # These two keep shapes from the last model.
    MoEAuxLossAutoScaler.main_loss_backward_scale = None
    seed += 100 * parallel_state.get_pipeline_model_parallel_rank()
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
    return config


def layer_spec(grouped):
    spec = get_gpt_layer_local_spec(num_experts=EXPERTS, normalization="RMSNorm")
    if grouped:
        linears = GroupedMLPSubmodules(linear_fc1=GroupedLinear, linear_fc2=GroupedLinear)
        parts = spec.submodules.mlp.keywords["submodules"]
        parts.experts = functools.partial(TEGroupedMLP, submodules=linears)
    return spec


def new_layer(grouped=False, **options):
    parts = layer_spec(grouped).submodules.mlp.keywords["submodules"]
    return MoELayer(new_config(**options), parts, layer_number=1).to(DEVICE)


def new_chunks(config, grouped=False):
    """This rank's parts of the model, one for each virtual stage."""
    virtual = config.virtual_pipeline_model_parallel_size
    return [
        GPTModel(
            *(config, layer_spec(grouped), VOCABULARY, 16 * LENGTH),
            pre_process=parallel_state.is_pipeline_first_stage(False, stage),
            post_process=parallel_state.is_pipeline_last_stage(False, stage),
            vp_stage=stage,
        ).to(DEVICE)
        for stage in (range(virtual) if virtual else [None])
    ]


def new_hybrid(config, grouped):
    """The same model as a HybridModel, whose attention and experts are layers apart."""
    parts = layer_spec(grouped).submodules

    def layer(kind, *names):
        chosen = {name: getattr(parts, name) for name in names}
        return ModuleSpec(kind, submodules=TransformerLayerSubmodules(**chosen))

    stack = HybridStackSubmodules(
        attention_layer=layer(
            TransformerLayer, "input_layernorm", "self_attention", "self_attn_bda"
        ),
        moe_layer=layer(MoETransformerLayer, "pre_mlp_layernorm", "mlp", "mlp_bda"),
        final_norm=WrappedTorchNorm,
    )
    spec, pattern = ModuleSpec(HybridStack, submodules=stack), "*E" * (config.num_layers // 2)
    return [HybridModel(config, spec, VOCABULARY, LENGTH, pattern).to(DEVICE)]


@dataclass
class Job:
    options: dict  # Of TransformerConfig.
    wrapper: dict = field(default_factory=dict)  # Of DistributedDataParallelConfig.
    ours: dict = field(default_factory=lambda: {"balance": "exact"})  # Of parallelize.
    grouped: bool = False  # TEGroupedMLP, or else SequentialMLP.
    build: object = new_chunks
    lengths: tuple = (LENGTH, LENGTH)  # Of a step's micro-batches.


class Trainer:
    def __init__(self, job, swap, seed=0):
        """``swap`` is True for evenmoe, False for Megatron alone, or a function of the chunks."""
        self.job, self.config = job, new_config(seed, **job.options)
        config, chunks = self.config, job.build(self.config, job.grouped)
        if callable(swap):
            swap(chunks)
        elif swap:
            evenmoe.megatron.parallelize(chunks, **job.ours)
        if config.bf16:
            chunks = [Float16Module(config, chunk) for chunk in chunks]
        wrapper = DistributedDataParallelConfig(**{"grad_reduce_in_fp32": True} | job.wrapper)
        self.chunks = [DistributedDataParallel(config, wrapper, chunk) for chunk in chunks]
        settings = OptimizerConfig(
            lr=2e-3,
            bf16=config.bf16,
            params_dtype=config.params_dtype,
            use_distributed_optimizer=wrapper.use_distributed_optimizer,
            overlap_param_gather=wrapper.overlap_param_gather,
        )
        self.optimizer = get_megatron_optimizer(
            settings, self.chunks, use_gloo_process_groups=False
        )
        config.finalize_model_grads_func = finalize_model_grads
        if wrapper.overlap_grad_reduce:
            paused = [chunk.no_sync for chunk in self.chunks]
            config.no_sync_func = paused if len(paused) > 1 else paused[0]

    def gradients(self):
        parameters = nn.ModuleList(self.chunks).named_parameters()
        return {name: p.main_grad.to("cpu", copy=True) for name, p in parameters if p.requires_grad}

    def step(self, index):
        """The loss, which is 0 before the last stage, and the norm of the gradients."""
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=_forward_step,
            data_iterator=[self._batches(index) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(self.job.lengths),
            seq_length=LENGTH,
            micro_batch_size=2,
        )
        if index == 0:
            self.first_gradients = self.gradients()
        _, norm, _ = self.optimizer.step()
        return sum(each["loss"].item() for each in losses) / len(self.job.lengths), float(norm)

    def _batches(self, index):
        """Each token follows from the one before, so that there is something to learn."""
        seed = 1000 * index + parallel_state.get_data_parallel_rank()
        generator = torch.Generator().manual_seed(seed)
        for length in self.job.lengths:
            start = torch.randint(VOCABULARY, (2, 1), generator=generator)
            yield ((start + 5 * torch.arange(length + 1)) % VOCABULARY).to(DEVICE)


def _forward_step(batches, model, return_schedule_plan=False):
    def loss_of(losses):
        loss = losses.float().mean()
        return loss, {"loss": loss.detach().clone()}

    tokens = next(batches)
    inputs, labels = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    positions = torch.arange(inputs.shape[1], device=DEVICE).expand_as(inputs)
    run = model.build_schedule_plan if return_schedule_plan else model
    return run(inputs, positions, None, labels=labels), loss_of
