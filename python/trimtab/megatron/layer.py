"""Puts a `Balancer` between a `MoELayer`'s router, dispatcher and experts."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher
from torch import Tensor, nn

from trimtab import _core
from trimtab.megatron.mlp import SlotMLP, scaled
from trimtab.megatron.parameters import await_gather, restacking, sources_of, stack
from trimtab.megatron.support import obstacles
from trimtab.torch import Balancer, Step
from trimtab.torch.step import Weights


def _resized(dispatcher: Any, balancer: Balancer) -> Any:
    """The same class of dispatcher, which takes each slot for an expert."""
    # The router keeps the original, so its losses and bias still go by logical expert.
    config = copy.copy(dispatcher.config)
    config.num_moe_experts = balancer.topology.physical_slots
    groups = ProcessGroupCollection()
    groups.ep, groups.expt_tp = dispatcher.ep_group, dispatcher.tp_group
    groups.tp_ep = dispatcher.tp_ep_group
    slots, rank = balancer.topology.slots, balancer.group.rank
    own = list(range(rank * slots, (rank + 1) * slots))
    resized = type(dispatcher)(slots, own, config=config, pg_collection=groups)
    if dispatcher.shared_experts is not None:
        resized.set_shared_experts(dispatcher.shared_experts)
    return resized


class _Adapter:
    """It adds no module or parameter, so state dicts and gradient buffers stay as they are."""

    def __init__(self, layer: Any, balancer: Balancer) -> None:
        self._experts, self._config, self._balancer = layer.experts, layer.config, balancer
        self._mlp = SlotMLP(layer.config)
        layer.balancer, layer.expert_weights = balancer, self.expert_weights

    def expert_weights(self) -> Weights:
        """Differentiable copies, each [home experts, ...]: fc1, fc2, and then any biases."""
        # Looked up each time: the model may have been wrapped or sharded since set-up.
        self._sources = sources_of(self._experts)
        await_gather(self._sources)
        return stack(self._sources)


class _OnePhase(_Adapter):
    """Plans before the dispatch, which then sends each token straight to its slot."""

    _step: Step
    _weights: Weights

    def __init__(self, layer: Any, balancer: Balancer) -> None:
        super().__init__(layer, balancer)
        layer.token_dispatcher = _resized(layer.token_dispatcher, balancer)
        self._preprocess, self._combine = layer.preprocess, layer.combine
        layer.preprocess, layer.combine = self.preprocess, self.combine
        layer.experts.forward = self.compute

    def preprocess(
        self, hidden_states: Tensor, probs: Tensor, routing_map: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        step = self._step = self._balancer.plan_dense(routing_map, self._config.moe_router_topk)
        # Within `fixed_weights` the step may have begun, and goes on only with the same tensors.
        given, had_gradients = step._given
        begun = given and had_gradients == torch.is_grad_enabled()
        self._weights = given if begun else self.expert_weights()
        self._saving = restacking(self._sources, self._weights)
        step.move(*self._weights)
        routing_map, probs = step.reroute_dense(probs)
        return self._preprocess(hidden_states, probs, routing_map, *args, **kwargs)

    def compute(self, rows: Tensor, tokens_per_slot: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        counts, first_spare = tokens_per_slot.tolist(), self._balancer.topology.home_slots
        sizes = [sum(counts[:first_spare]), sum(counts[first_spare:])]

        def experts(home: Weights, borrow: Callable[[], Weights]) -> Tensor:
            (own, lent), (own_probs, lent_probs) = rows.split(sizes), probs.split(sizes)
            output = self._mlp(own, counts[:first_spare], home, own_probs)
            if not len(lent):
                return output
            return torch.cat([output, self._mlp(lent, counts[first_spare:], borrow(), lent_probs)])

        with self._saving:
            return self._step.compute(experts), None

    def combine(self, output: Tensor) -> Tensor:
        combined = self._combine(output)
        with self._saving:
            combined = self._step.prefetch(combined)
        del self._step, self._weights, self._saving
        return combined


class _TwoPhases(_Adapter):
    """Leaves the dispatcher alone; some of the rows that it delivers then follow the copies."""

    def __init__(self, layer: Any, balancer: Balancer) -> None:
        super().__init__(layer, balancer)
        layer.experts.forward = self.compute

    def compute(self, rows: Tensor, counts: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        def experts(rows: Tensor, counts: list[int], weights: Weights) -> Tensor:
            return self._mlp(rows, counts, weights, probs.new_ones(len(rows)))

        # Only rows travel. An expert's result is linear in its prob, so that can wait at home.
        on_input, weights = self._config.moe_apply_probs_on_input, self.expert_weights()
        rows = scaled(rows, probs) if on_input else rows
        with restacking(self._sources, weights):
            output = self._balancer.compute_dispatched(rows, counts.tolist(), weights, experts)
        return output if on_input else scaled(output, probs), None


def balance(
    model: nn.Module | Iterable[nn.Module], *, two_phase: bool | None = None, **options: Any
) -> dict[str, Balancer]:
    """Collective over each expert-parallel group: balances every `MoELayer`, in place.

    Args:
        model: A module or a list of model chunks, on its device and in its dtype. It may be
            wrapped in Megatron's DistributedDataParallel before or afterwards.
        two_phase: Whether tokens go to their experts' homes first. By default only for the flex
            dispatcher, which needs it, and for a policy whose paper does so.
        options: Those of `Balancer`, but for `group`, `home` and `sharded`.

    Returns:
        The balancers by layer name, as `Recorder` takes them. A dense pipeline stage has none.

    Raises:
        ValueError: Names all that a layer has and the adapter does not support. No layer changes.
    """
    if fixed := sorted(options.keys() & {"group", "home", "sharded"}):
        raise ValueError(f"Megatron decides where experts live, so {fixed[0]} cannot be given")
    root = model if isinstance(model, nn.Module) else nn.ModuleList(model)
    layers: dict[str, Any] = {n: m for n, m in root.named_modules() if isinstance(m, MoELayer)}
    usual = _core.method_of(options.get("policy", "spill")).two_phase
    adapters = {}
    for name, layer in layers.items():
        found = list(obstacles(layer))
        flex = isinstance(layer.token_dispatcher, MoEFlexTokenDispatcher)
        if flex and two_phase is False:
            found.append("two_phase=False with the flex dispatcher")
        if found:
            raise ValueError(f"cannot balance layer {name!r}: {'; '.join(found)}")
        adapters[name] = (
            _TwoPhases if (flex or usual if two_phase is None else two_phase) else _OnePhase
        )
    balancers = {}
    for name, layer in layers.items():
        shapes = [getattr(*part[0]).detach()[None] for part in sources_of(layer.experts)]
        balancer = balancers[name] = Balancer(
            layer.config.num_moe_experts,
            shapes,
            group=layer.ep_group,
            sharded=False,
            two_phase=adapters[name] is _TwoPhases,
            **options,
        )
        if adapters[name] is _TwoPhases and balancer._pool.setup.whole:
            raise ValueError(
                f"cannot balance layer {name!r}: two-phase dispatch with the "
                f"{balancer.planner.policy} policy"
            )
    for name, layer in layers.items():
        adapters[name](layer, balancers[name])
    return balancers
