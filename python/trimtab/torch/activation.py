"""The function between an expert's two matrices, with the router weights applied to its result."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from numbers import Real

import torch
from torch import Tensor

from trimtab import _core
from trimtab.torch import arrays, devices
from trimtab.torch.arrays import view
from trimtab.torch.grouped_gemm import GemmGroup


@dataclass(frozen=True)
class Activation:
    """An activation that `Experts` fuses with the bias and the router weights.

    It computes `function(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)` in float32.
    Experts that are not gated have no second factor. The defaults give SwiGLU.

    Args:
        function: "silu", "gelu_tanh" or "relu_squared".
        alpha: For "silu", which is `x * sigmoid(alpha * x)`.
        limit: The bound of both clamps. The default, infinity, clamps nothing.
        up_offset: Is added to the up values after their clamp.
        interleaved: True if gate and up values alternate, and False if the gate half is first.
    """

    function: str = "silu"
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0
    interleaved: bool = False

    def __post_init__(self) -> None:
        names = [function.name for function in _core.ActivationFunction]
        if self.function not in names:
            raise ValueError(f"function is {self.function!r}, expected one of {names}")
        for name in ("alpha", "limit", "up_offset"):
            if not isinstance(value := getattr(self, name), Real):
                raise TypeError(f"{name} is {value!r}, expected a number")
        if not isinstance(self.interleaved, bool):
            raise TypeError(f"interleaved is {self.interleaved!r}, expected True or False")
        if not self.limit > 0:
            raise ValueError(f"limit is {self.limit}, expected a number above 0")
        if not math.isfinite(self.alpha) or not math.isfinite(self.up_offset):
            raise ValueError(
                f"alpha is {self.alpha} and up_offset is {self.up_offset}, expected finite numbers"
            )
        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f"alpha is {self.alpha}, but {self.function!r} has no alpha")


@cache
def _make_native(activation: Activation, gated: bool) -> _core.Activation:
    layout = "interleaved" if activation.interleaved else "halves"
    return _core.Activation(
        _core.ActivationFunction[activation.function],
        _core.GateLayout[layout if gated else "ungated"],
        activation.alpha,
        activation.limit,
        activation.up_offset,
    )


def apply_activation(activation: Activation, gated: bool, values: Tensor) -> Tensor:
    """Return the activation of `values` [rows, width], which are on the CPU, without autograd."""
    output = values.new_empty(len(values), values.shape[1] // (1 + gated))
    native = _make_native(activation, gated)
    _core.activate_rows(native, view(values), None, None, None, None, view(output), None)
    return output


@dataclass(frozen=True)
class RouterWeights:
    """The router weights of one group's rows.

    Attributes:
        values: float32 [tokens, top_k].
        row_routes: int32 [rows], indices into the flattened `values`; -1 for an unused row.
        gradient: float32 [tokens * top_k + 1] in the backward pass. Unused rows write to the last
            element.
    """

    values: Tensor
    row_routes: Tensor
    gradient: Tensor | None = None

    def gather(self) -> Tensor:
        """Return float32 [rows, 1]."""
        return self.values.flatten()[self.row_routes, None]

    def add_gradient(self, row_gradients: Tensor) -> None:
        assert self.gradient is not None
        self.gradient[self.row_routes] += row_gradients.flatten()


@dataclass(frozen=True)
class ActivationInputs:
    pre_activation: Tensor  # [rows, 2I] or [rows, I], without the bias
    bias: Tensor | None
    router_weights: RouterWeights | None
    group: GemmGroup


@dataclass(frozen=True)
class FusedActivation:
    activation: Activation
    gated: bool

    def forward(self, inputs: ActivationInputs) -> Tensor:
        row_count, width = inputs.pre_activation.shape
        output = arrays.empty(inputs.pre_activation, row_count, width // (1 + self.gated))
        self._launch(inputs, output, None, None)
        return output

    def backward(self, inputs: ActivationInputs, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the recomputed output and the pre-activation's gradient."""
        gradient = arrays.empty(grad_output, *inputs.pre_activation.shape)
        weights = inputs.router_weights
        grad_weights = (
            None if weights is None or weights.gradient is None else weights.gradient[:-1]
        )
        self._launch(inputs, grad_output, gradient, grad_weights)
        return grad_output, gradient

    def _launch(
        self,
        inputs: ActivationInputs,
        output: Tensor,
        gradient: Tensor | None,
        grad_weights: Tensor | None,
    ) -> None:
        weights, bias = inputs.router_weights, inputs.bias
        _core.activate_rows(
            _make_native(self.activation, self.gated),
            view(inputs.pre_activation),
            None if weights is None else view(weights.row_routes),
            None if weights is None else view(weights.values),
            None if bias is None else view(bias.contiguous()),
            None if bias is None else view(inputs.group.ends),
            view(output),
            arrays.get_stream(output),
            view(gradient),
            view(grad_weights),
        )


@dataclass(frozen=True)
class CustomActivation:
    """A user's own function. Backward runs it again, with the same random numbers."""

    function: Callable[[Tensor], Tensor]
    gated: bool

    def forward(self, inputs: ActivationInputs) -> Tensor:
        inputs.group.random_state = devices.RandomState(inputs.pre_activation.device)
        return self._scale(self._apply(inputs, inputs.pre_activation), inputs).contiguous()

    def backward(self, inputs: ActivationInputs, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the recomputed output and the pre-activation's gradient."""
        with torch.enable_grad(), inputs.group.random_state.replay():
            leaf = inputs.pre_activation.detach().requires_grad_()
            output = self._apply(inputs, leaf)
        (gradient,) = torch.autograd.grad(output, leaf, self._scale(grad_output, inputs))
        if inputs.router_weights is not None:
            inputs.router_weights.add_gradient(arrays.dot_each_row(grad_output, output.detach()))
        return self._scale(output.detach(), inputs).contiguous(), gradient.contiguous()

    def _apply(self, inputs: ActivationInputs, pre_activation: Tensor) -> Tensor:
        # The function gets a new tensor, since it may work in place.
        if inputs.bias is None:
            output = self.function(pre_activation.clone())
        else:
            output = self.function(pre_activation + inputs.bias[inputs.group.find_row_slots()])
        row_count, width = pre_activation.shape
        if list(output.shape) != (expected := [row_count, width // (1 + self.gated)]):
            raise ValueError(
                f"activation returned shape {list(output.shape)} for an input of shape "
                f"{[row_count, width]}, expected {expected} with gated={self.gated}"
            )
        return output.to(pre_activation.dtype)

    @staticmethod
    def _scale(rows: Tensor, inputs: ActivationInputs) -> Tensor:
        if inputs.router_weights is None:
            return rows
        return torch.mul(rows, inputs.router_weights.gather(), out=torch.empty_like(rows))
