"""A balanced expert-parallel layer."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trimtab import _core
from trimtab.torch import checkpoint, compiled, inputs, wrappers
from trimtab.torch.activation import Activation
from trimtab.torch.arrays import SCALARS
from trimtab.torch.balancer import Balancer
from trimtab.torch.conductor import gradient_code, share_of
from trimtab.torch.deepep import DeepEpDispatcher, merge_repeats
from trimtab.torch.dispatch import AllToAllDispatcher, LocalDispatcher, TokenDispatcher
from trimtab.torch.dispatched_pass import in_two_phases
from trimtab.torch.group import Group
from trimtab.torch.layer_pass import LayerPass
from trimtab.torch.lease import Lease
from trimtab.torch.mlp import Mlp
from trimtab.torch.routes import Dispatch


def _check_types(weights: Sequence[Tensor]) -> None:
    if len(weights) not in (2, 4) or not all(isinstance(weight, Tensor) for weight in weights):
        kinds = " and ".join(f"a {type(weight).__name__}" for weight in weights)
        raise TypeError(
            f"the weights are {kinds}, expected tensors: two matrices, and two biases or none"
        )
    if len({weight.dtype for weight in weights}) > 1 or weights[0].dtype not in SCALARS:
        raise TypeError(
            f"the weights have dtypes {[weight.dtype for weight in weights]}, expected all "
            "float32 or all bfloat16"
        )


def _check_options(
    capacity: int | None, two_phase: bool, deepep: bool, options: dict[str, Any], ranks: int
) -> None:
    preserves_owners = _core.method_of(options.get("policy", "spill")).source == _core.Source.loans
    if capacity is not None and not 0 < capacity < 2**30 // ranks:
        raise ValueError(f"capacity is {capacity}, expected 1 to {2**30 // ranks - 1}")
    if capacity and (two_phase or deepep or not preserves_owners):
        raise ValueError(
            "capacity needs a policy that keeps experts at home, one phase and no DeepEP"
        )
    if two_phase and not preserves_owners:
        raise ValueError("two_phase needs a policy that keeps experts at home")


def _describe_activation(activation: object, gated: bool) -> object:
    """Validate `activation`, and return a value that ranks can compare."""
    if activation is None and not gated:
        raise ValueError("experts that are not gated need an activation")
    if activation is None or isinstance(activation, Activation):
        return activation or Activation()
    if not callable(activation) or isinstance(activation, type):
        raise TypeError(
            f"activation is {activation!r}, expected a function, or an instance such as "
            "trimtab.torch.Activation('silu')"
        )
    return getattr(activation, "__qualname__", type(activation).__qualname__)


class Experts(nn.Module):
    """Each rank owns some experts and brings its own tokens. Building and calling are collective.

    Args:
        gate_up_proj: This rank's experts, [home experts, 2I, H], the gate half first.
        down_proj: [home experts, H, I].
        experts: The number of experts over all ranks.
        biases: Of the two projections, [home experts, 2I] and [home experts, H].
        activation: An `Activation`, which is fused, or any function from [rows, 2I] to [rows, I]
            that works row by row. By default SwiGLU.
        gated: False for a first projection of width I, which is then named `up_proj`.
        transposed: True if both matrices have their last two axes swapped.
        capacity: The most routes that a rank may send to one rank. It makes shapes static, so that
            the layer can be captured in a CUDA graph. More is an error.
        deepep_buffer: A DeepEP `ElasticBuffer` or `Buffer` over the same group, for the tokens.
        two_phase: Dispatch on logical ids, and move tokens on after the copies. The default for
            `feplb`.
        options: Those of `Balancer`. If `sharded`, the weights are this rank's rows of all experts.
    """

    def __init__(
        self,
        gate_up_proj: Tensor,
        down_proj: Tensor,
        *,
        experts: int,
        biases: Sequence[Tensor] = (),
        activation: Activation | Callable[[Tensor], Tensor] | None = None,
        gated: bool = True,
        transposed: bool = False,
        capacity: int | None = None,
        deepep_buffer: Any = None,
        two_phase: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        group, weights = Group(options.get("group")), (gate_up_proj, down_proj, *biases)
        with group.together() as settings:
            _check_types(weights)
            if two_phase is None:
                two_phase = _core.method_of(options.get("policy", "spill")).two_phase
            _check_options(capacity, two_phase, deepep_buffer is not None, options, group.size)
            if deepep_buffer is not None and down_proj.dtype != torch.bfloat16:
                raise ValueError(f"DeepEP needs bfloat16, got {down_proj.dtype}")
            settings.update(
                two_phase=two_phase,
                capacity=capacity,
                deepep_buffer=type(deepep_buffer).__name__,
                activation=_describe_activation(activation, gated),
                gated=gated,
                transposed=transposed,
            )
        self._mlp, self._two_phase, self._capacity = (
            Mlp(activation, gated, transposed),
            two_phase,
            capacity or 0,
        )
        # A function, which copies of the layer share; the buffer itself cannot be copied.
        self._deepep = deepep_buffer and (lambda lease: DeepEpDispatcher(deepep_buffer, lease))
        self.balancer = Balancer(experts, weights, two_phase=two_phase, **options)
        self.balancer._has_static_shapes = bool(capacity)
        if group.size == 1 or capacity:
            self._dispatch = Dispatch.NOTHING
        else:
            self._dispatch = Dispatch.TOKEN_COUNTS
        if self._deepep:
            self._dispatch = Dispatch.PLAN
        self._names = self._mlp.names(len(weights))
        #: FSDP's shards, which the parameters stand in for during a pass.
        self._shards: dict[str, Tensor] = {}
        self._gradient_scale = 1.0
        for name, weight in zip(self._names, weights, strict=True):
            setattr(
                self,
                name,
                nn.Parameter(weight.detach().contiguous(), options.get("trainable", True)),
            )
        with group.together():
            self._mlp.check_shapes([(experts, *part.shape) for part in self.balancer._parts])
            self.balancer._check_weights(self.expert_weights())
        self._hidden = self.balancer._parts[1].shape[transposed]
        self.register_state_dict_post_hook(checkpoint.save_layer)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(checkpoint.load_layer)  # type: ignore[no-untyped-call]
        self._enrol()

    @classmethod
    def from_full(
        cls,
        gate_up_proj: Tensor,
        down_proj: Tensor,
        *,
        biases: Sequence[Tensor] = (),
        **options: Any,
    ) -> "Experts":
        """Copies this rank's share of all experts' weights, [E, 2I, H] and [E, H, I]."""
        group, weights = Group(options.get("group")), (gate_up_proj, down_proj, *biases)
        with group.together():
            _check_types(weights)
            form = Mlp(None, options.get("gated", True), options.get("transposed", False))
            form.check_shapes([weight.shape for weight in weights])
            own = [share_of(w.shape, group, options).take(w.detach()) for w in weights]
        return cls(own[0], own[1], experts=len(down_proj), biases=own[2:], **options)

    @property
    def last_plan(self) -> _core.Plan | None:
        """The latest forward's plan."""
        return self.balancer.last_plan

    def forward(
        self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Returns, for each token, the sum over k of topk_weights[k] * expert[topk_ids[k]](x).

        Args:
            x: [..., H], in the weights' dtype unless autocast is on. Ranks may have different
                numbers of tokens, or none.
            topk_ids: Integers [..., top_k]; -1 is no route.
            topk_weights: Floats [..., top_k].
            mask: bool [...], False for padding tokens, which cost nothing and give zeros.
        """
        weights = self.expert_weights()
        dtype, kind = weights[0].dtype, weights[0].device.type
        if torch.is_autocast_enabled(kind) and isinstance(x, Tensor):
            dtype = torch.bfloat16 if torch.get_autocast_dtype(kind) == torch.bfloat16 else dtype
            x = x.to(dtype)
        if torch.compiler.is_compiling():
            return compiled.call(self._handle, x, topk_ids, topk_weights, mask, weights, dtype)
        return self._run(x, topk_ids, topk_weights, mask, weights, dtype)

    def expert_weights(self) -> tuple[Tensor, ...]:
        return tuple(getattr(self, name) for name in self._names)

    def full_grads(self) -> dict[str, Tensor]:
        """Collective: every expert's gradient, summed over all ranks; zero if it has none."""
        return self._gathered(
            torch.zeros_like(p) if p.grad is None else p.grad for p in self._stored().values()
        )

    def full_weights(self) -> dict[str, Tensor]:
        """Collective: every expert's weights, as `from_full` takes them."""
        return self._gathered(p.detach() for p in self._stored().values())

    def extra_repr(self) -> str:
        return f"policy={self.balancer.planner.policy!r}, {self.balancer.topology}"

    def __setattr__(self, name: str, value: Any) -> None:
        if wrappers.is_spread(value) and self._shards.get(name) is not value:
            wrappers.check_spread(value, self.balancer.group)
            self._shards[name] = value
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._enrol()

    def _enrol(self) -> None:
        checkpoint.enrol(self)
        self._handle = compiled.enrol(self)

    def _stored(self) -> dict[str, Tensor]:
        """The parameters that an optimizer has."""
        return {name: self._shards.get(name, getattr(self, name)) for name in self._names}

    def _gathered(self, own: Iterable[Tensor]) -> dict[str, Tensor]:
        named = zip(self._names, self.balancer.shares, own, strict=True)
        return {
            name: share.gathered(wrappers.whole(local), self.balancer.group)
            for name, share, local in named
        }

    def _run(
        self,
        x: Tensor,
        ids: Tensor,
        gates: Tensor,
        mask: Tensor | None,
        weights: Sequence[Tensor],
        dtype: torch.dtype,
    ) -> Tensor:
        balancer = self.balancer
        wrappers.check_ddp(weights[0], balancer.group)
        weights = tuple(
            wrappers.scaling_gradient(w, self._gradient_scale).to(dtype) for w in weights
        )
        balancer._follow(weights, self._dispatch)
        gradients = gradient_code(weights, (x, gates))
        checked_ids = partial(self._checked_ids, x, ids, gates, mask, weights)
        if self._two_phase:
            lease = balancer._plan_at_home(checked_ids, gradients, self._dispatch)
        else:
            step = balancer._plan(checked_ids, gradients, self._dispatch)
            lease = step._lease
            if self._capacity:
                lease.routes.check_capacity(self._capacity)
            step.move(*weights)
        tokens, gates = x.flatten(0, -2).contiguous(), gates.flatten(0, -2).float().contiguous()
        if self._deepep:
            gates = merge_repeats(ids.flatten(0, -2), gates)
        dispatcher = self._make_dispatcher(lease)
        with torch.autocast(x.device.type, enabled=False):
            if self._two_phase:
                y = in_two_phases(self._mlp, balancer, lease, dispatcher, tokens, gates, weights)
            else:
                y = LayerPass.apply(
                    self._mlp, lease, dispatcher, gradients != 0, tokens, gates, *step._weights
                )
        # A view would lose FSDP's hook if the caller then added to it in place.
        return y if x.dim() == 2 else torch.ops.aten._unsafe_view(y, x.shape)

    def _make_dispatcher(self, lease: Lease) -> TokenDispatcher:
        if self._deepep:
            dispatcher: TokenDispatcher = self._deepep(lease)
            return dispatcher
        if self.balancer.group.size == 1:
            return LocalDispatcher(lease, self._capacity)
        return AllToAllDispatcher(self.balancer.group, lease, self._capacity)

    def _checked_ids(
        self, x: Tensor, ids: Tensor, gates: Tensor, mask: Tensor | None, weights: Sequence[Tensor]
    ) -> Tensor:
        device = self.balancer.device
        _check_types(weights)
        self.balancer._check_weights(weights)
        inputs.check_tensor("x", x, device)
        inputs.check_tensor("topk_weights", gates, device)
        ids = inputs.checked_ids(ids, mask, device)
        shape = [*ids.shape[:-1], self._hidden]
        if list(x.shape) != shape:
            raise ValueError(
                f"x has shape {list(x.shape)}, expected {shape} for topk_ids of shape "
                f"{list(ids.shape)}"
            )
        if x.dtype != weights[0].dtype:
            raise TypeError(f"x has dtype {x.dtype}, but the weights have {weights[0].dtype}")
        if gates.shape != ids.shape:
            raise ValueError(
                f"topk_weights has shape {list(gates.shape)}, but topk_ids has {list(ids.shape)}"
            )
        if not gates.is_floating_point():
            raise TypeError(f"topk_weights has dtype {gates.dtype}, expected floats")
        return merge_repeats(ids.flatten(0, -2)) if self._deepep else ids.flatten(0, -2)
