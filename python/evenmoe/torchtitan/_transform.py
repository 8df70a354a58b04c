"""The transform that puts evenmoe in a model's config."""

import logging
from dataclasses import asdict, dataclass, fields
from typing import Any

from torchtitan.config.transform import ModelConfigTransform, TokenDispatcherTransform
from torchtitan.config.transform.dist_moe import DistMoeTransform
from torchtitan.models.common.moe import RoutedExperts

from evenmoe.torchtitan._experts import Exchange, Experts, refusal

_logger = logging.getLogger("evenmoe")


@dataclass(kw_only=True, slots=True)
class EvenMoeTransform(ModelConfigTransform):  # type: ignore[misc]
    """Runs every ``RoutedExperts`` of a model on evenmoe. Pass it to ``apply_transforms``.

    evenmoe replaces the token dispatcher and the experts' computation. The parameters, their
    sharding and their names in checkpoints stay torchtitan's, as do routers and shared experts.
    What evenmoe cannot run raises ValueError, here or when the model is built.

    Attributes:
        max_tokens: The most tokens that a rank passes to a layer in one call, which expert
            parallelism needs: ``training.num_tokens_per_microbatch_per_dp_rank``, divided by the
            degrees of context and tensor parallelism.
        balance: "exact" gives every rank as many rows, "auto" copies an expert to another rank only
            where that saves time, and "off" copies none.
        timeout: Seconds that a wait for a peer may last; by default the group's own time-out.
        copy_cost: For "auto", the rows that a rank multiplies while one expert is copied.
        transport: How rows travel between ranks, as for ``ep.Buffer``.
        precision: "fp8" trains the routed experts in fp8, as for ``experts``. The parameters and
            their gradients keep their types.
    """

    max_tokens: int | None = None
    balance: str = "auto"
    timeout: float | None = None
    copy_cost: int | None = None
    transport: str = "auto"
    precision: str | None = None

    @classmethod
    def contribute_relations(cls, relations: Any) -> None:
        """Tells torchtitan which transforms replace the same parts."""
        relations.add_conflict(cls, DistMoeTransform)
        relations.add_conflict(cls, TokenDispatcherTransform)

    def transform(self, model: Any) -> Any:
        """Rewrites a model's config in place, and returns its root."""
        found = list(model.traverse(RoutedExperts.Config))
        if not found:
            raise refusal("the model", "have RoutedExperts", type(model).__qualname__)
        # All before any is put in place, so that a model that is refused stays as it was.
        replacements = [self._replacement(name, source) for name, source, _, _ in found]
        for (_, _, parent, place), replacement in zip(found, replacements, strict=True):
            if parent is None:
                model = replacement
            elif isinstance(parent, list):
                parent[place] = replacement
            else:
                setattr(parent, place, replacement)
        _logger.info("evenmoe runs the routed experts of %d layers", len(found))
        return model

    def _replacement(self, name: str, source: Any) -> Any:
        if source._owner is not RoutedExperts:
            raise refusal(name, "be torchtitan's own RoutedExperts", source._owner.__qualname__)
        values = {each.name: getattr(source, each.name) for each in fields(source)}
        options = asdict(self)
        values["precision"] = options.pop("precision")
        values["token_dispatcher"] = Exchange.Config(
            hidden=source.w13.in_features,
            top_k=source.token_dispatcher.top_k,
            num_experts=source.w13.group_size,
            **options,
        )
        return Experts.Config(**values)
