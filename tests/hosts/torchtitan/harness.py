"""Tiny models of Qwen3's kind, and the loop that trains them with torchtitan's engine."""

import tempfile
import zlib
from dataclasses import dataclass, field, replace
from unittest import mock

import torch
import without_gpu

if not torch.cuda.is_available():
    without_gpu.install()

import spmd_types as spmd
from torch import nn
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.nn import functional
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import IGNORE_INDEX, CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim
from torchtitan.config.configs import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import apply_transforms
from torchtitan.config.transform.base import convert_config_type
from torchtitan.config.validation import validate_model_training_config
from torchtitan.distributed.activation_remat import DefaultActivationRematConfig
from torchtitan.models.base import BaseModel
from torchtitan.models.common.attention import InnerAttention
from torchtitan.models.common.attention.cp_attention import CPInnerAttention
from torchtitan.models.common.moe import RoundRobinTokenChoiceTopKRouter
from torchtitan.models.qwen3 import flavors
from torchtitan.training_engine import TrainingEngine

from evenmoe.torchtitan import EvenMoeTransform

VOCABULARY, TOKENS, HIDDEN, INNER, EXPERTS, TOP_K = 64, 32, 32, 16, 8, 2


class CausalAttention(InnerAttention):
    """torchtitan's own kernels have no backward pass on the CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, *, scale, **_):  # noqa: N803
        with spmd.no_typecheck():
            heads = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
            y = functional.scaled_dot_product_attention(*heads, is_causal=True, scale=scale)
            y = y.transpose(0, 1)
        if spmd.is_type_checking():
            spmd.assert_type_like(y, q_THK)
        return y


class ShardAttention(CausalAttention, CPInnerAttention):
    """For context parallelism. It stays within a rank's shard, which the experts cannot tell."""

    @dataclass(kw_only=True, slots=True)
    class Config(CPInnerAttention.Config):
        pass

    @staticmethod
    def prepare_cp_metadata(attention_metadata, *, permutation):
        return attention_metadata


class SkewedRouter(RoundRobinTokenChoiceTopKRouter):
    """Fixed picks, or else bf16's rounding in one layer would change those of the next."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoundRobinTokenChoiceTopKRouter.Config):
        pass

    def _select_experts(self, scores_TE, expert_bias_E=None, **_):  # noqa: N803
        with spmd.no_typecheck():
            tokens = torch.arange(len(scores_TE), device=scores_TE.device)
            ids = torch.stack([tokens % 2, 2 + tokens % (EXPERTS - 2)], 1)
        if spmd.is_type_checking():
            spmd.assert_type_like(ids, scores_TE)
        return ids


def new_model(parallelism, layers, fixed_picks):
    model = flavors.build_model_config("debugmodel_moe", parallelism=parallelism, seq_len=TOKENS)
    blocks = flavors._build_qwen3_moe_layers(
        **{"n_layers": layers, "dim": HIDDEN, "n_heads": 2, "n_kv_heads": 2, "head_dim": 16},
        **{"moe_hidden_dim": INNER, "num_experts": EXPERTS, "top_k": TOP_K},
        attn_backend="varlen",
        rope=replace(model.layers[0].attention.rope, dim=16),
        enable_sp=parallelism.enable_sequence_parallel,
        enable_ep=parallelism.expert_parallel_degree > 1,
    )
    kind = ShardAttention if parallelism.context_parallel_degree > 1 else CausalAttention
    for block in blocks:
        attention, moe = block.attention, block.feed_forward
        sharding = attention.inner_attention.sharding_config
        attention.inner_attention = kind.Config(sharding_config=sharding)
        if fixed_picks:
            moe.router = convert_config_type(moe.router, SkewedRouter)
    return replace(
        model,
        dim=HIDDEN,
        vocab_size=VOCABULARY,
        layers=blocks,
        norm=replace(model.norm, normalized_shape=HIDDEN),
        tok_embeddings=replace(
            model.tok_embeddings, num_embeddings=VOCABULARY, embedding_dim=HIDDEN
        ),
        lm_head=replace(model.lm_head, in_features=HIDDEN, out_features=VOCABULARY),
        local_compile_regions=[],
    )


@dataclass(kw_only=True, slots=True)
class Config(TrainingEngine.Config):
    """Trainer's, without the data, the tokenizer and the metrics."""

    model: BaseModel.Config

    def __post_init__(self):
        TrainingEngine.Config.__post_init__(self)
        names = "parallelism", "training", "debug", "activation_remat"
        parts = {name: getattr(self, name) for name in names}
        validate_model_training_config(self.model, max_num_documents=None, **parts)


@dataclass
class Job:
    parallelism: dict = field(default_factory=dict)
    remat: object = field(default_factory=DefaultActivationRematConfig)
    layers: int = 2
    # torchtitan's experts multiply in bf16. Without this neither side rounds, so that they can
    # be compared closely. With it, this is the type of the gathered parameters.
    rounded: str | None = None
    edit: object = None  # A function that changes the Config in place.
    ours: dict = field(default_factory=dict)  # Of the transform.
    later: tuple = ()  # Transforms after it.
    accumulation: int = 1
    padding: int = 0  # Tokens at the end of each micro-batch.


def new_config(job, seed=0):
    parallelism = ParallelismConfig(**job.parallelism)
    optim = Optim.Config()
    optim.optimizer.optimizers = [AdamW.Config(pattern=".*", lr=3e-3)]
    optim.lr_scheduler.warmup_steps = 1
    config = Config(
        model=new_model(parallelism, job.layers, fixed_picks=job.rounded is not None),
        parallelism=parallelism,
        activation_remat=job.remat,
        optim=optim,
        loss=CrossEntropyLoss.Config(global_vocab_size=VOCABULARY),
        debug=DebugConfig(seed=seed, enable_structured_logging=False),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            max_context_length=TOKENS,
            mixed_precision_param=job.rounded or "float32",
            disable_cuda_graphs=True,
        ),
    )
    if job.edit is not None:
        job.edit(config)
    return config


_contexts = {}


def _shared(context):
    """Engines share their meshes while they can, since DTensor is slow to plan for new ones."""
    names = "dp_replicate", "dp_shard", "cp", "tp", "pp", "ep", "enable_sequence_parallel"
    key = tuple(getattr(context, name) for name in names)
    if key not in _contexts:
        _contexts.clear()
        _clear_sharding_prop_cache()  # It would answer with meshes that are equal, but others.
    return _contexts.setdefault(key, context)


def _fill(parameter, seed):
    """On the CPU, torchtitan would give all shards the same values, and so hide a mix-up."""
    axes = zip(parameter.device_mesh.get_coordinate(), parameter.placements, strict=True)
    shard = [index for index, placement in axes if not placement.is_replicate()]
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {shard}".encode()))
    local = parameter.detach().to_local()
    local.copy_(0.2 * torch.randn(local.shape, generator=generator))


class Trainer:
    def __init__(self, job, swap, seed=0, folder=None):
        """``swap`` is True for evenmoe, False for torchtitan alone, or a function of the Config."""
        config = new_config(job, seed)
        if callable(swap):
            config = swap(config)
        else:
            ours = EvenMoeTransform(**{"max_tokens": TOKENS, "balance": "exact"} | job.ours)
            config = apply_transforms(config, [ours] * swap + list(job.later))
        self.job, self._folder = job, tempfile.TemporaryDirectory()
        self.engine = TrainingEngine(
            config,
            model_config=config.model,
            max_num_documents=None,
            output_dir=str(folder or self._folder.name),
        )
        self.engine.parallelism_context = _shared(self.engine.parallelism_context)
        self.engine.initialize(hf_assets_path=None)
        for name, parameter in nn.ModuleList(self.engine.model_parts).named_parameters():
            if "norm" not in name:
                _fill(parameter, f"{seed} {name}")

    def gradients(self):
        parameters = nn.ModuleList(self.engine.model_parts).named_parameters()
        return {n: p.grad.to_local().to("cpu", copy=True) for n, p in parameters if p.requires_grad}

    def step(self, index):
        """The loss, and the norm of the gradients."""
        loss = self.forward_backward(index)
        return loss, self.engine.optim_step().item()

    def forward_backward(self, index):
        """This rank's share of the loss, which is -1 before the last stage."""
        engine, job = self.engine, self.job
        mesh = engine.parallelism_context.get_optional_mesh("dp")
        rank, ranks = (0, 1) if mesh is None else (mesh.get_local_rank(), mesh.size())
        generator = torch.Generator().manual_seed(1000 * index + rank)
        count = engine.config.parallelism.num_pp_microbatches
        groups = [[self._batch(generator) for _ in range(count)] for _ in range(job.accumulation)]
        tokens = (TOKENS - job.padding) * count * job.accumulation * ranks
        rounding = torch.Tensor.bfloat16 if job.rounded else lambda tensor: tensor
        with mock.patch.object(torch.Tensor, "bfloat16", rounding):
            result = engine.forward_backward(
                microbatch_groups=groups,
                global_loss_token_counts=tokens,
                global_routing_token_counts=torch.tensor([tokens]),
            )
        if index == 0:
            self.first_gradients = self.gradients()
        return result.loss.item()

    def _batch(self, generator):
        """Each token follows from the one before, so that there is something to learn."""
        positions = torch.arange(TOKENS)
        tokens = (torch.randint(VOCABULARY, (), generator=generator) + 5 * positions) % VOCABULARY
        padding = positions >= TOKENS - self.job.padding
        return TokenizedTrainingMicrobatch(
            input=tokens,
            labels=((tokens + 5) % VOCABULARY).masked_fill(padding, IGNORE_INDEX),
            positions=positions,
            padding_mask=padding,
            loss_token_counts=(~padding).sum(),
            routing_token_counts=(~padding).sum()[None],
        )
