"""Two-layer experts, forward and backward, over one group of slots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from trimtab.torch import arrays
from trimtab.torch.activation import (
    Activation,
    ActivationInputs,
    CustomActivation,
    FusedActivation,
    RouterWeights,
)
from trimtab.torch.grouped_gemm import GemmGroup


@dataclass(frozen=True)
class Mlp:
    """The form of an expert. Its weights are the two matrices, then their biases if it has any."""

    activation: Activation | Callable[[Tensor], Tensor] | None = None  # None: SwiGLU
    gated: bool = True
    transposed: bool = False

    @cached_property
    def activation_step(self) -> FusedActivation | CustomActivation:
        if self.activation is None or isinstance(self.activation, Activation):
            return FusedActivation(self.activation or Activation(), self.gated)
        return CustomActivation(self.activation, self.gated)

    def names(self, count: int) -> list[str]:
        first = "gate_up_proj" if self.gated else "up_proj"
        return [first, "down_proj", f"{first}_bias", "down_proj_bias"][:count]

    def check_shapes(self, shapes: Sequence[Sequence[int]]) -> None:
        experts, *sizes = shapes[1] if len(shapes[1]) == 3 else (0, 0, 0)
        hidden, width = sizes[:: -1 if self.transposed else 1]
        inner = width * (1 + self.gated)
        first = (hidden, inner) if self.transposed else (inner, hidden)
        expected = [(experts, *first), (experts, *sizes), (experts, inner), (experts, hidden)]
        if list(map(tuple, shapes)) != expected[: len(shapes)]:
            wide = "2I" if self.gated else "I"
            matrices = (f"H, {wide}", "I, H") if self.transposed else (f"{wide}, H", "H, I")
            given = (
                f"{name} has shape {list(shape)}"
                for name, shape in zip(self.names(len(shapes)), shapes, strict=True)
            )
            wanted = (f"[E, {axes}]" for axes in (*matrices, wide, "H")[: len(shapes)])
            raise ValueError(f"{' and '.join(given)}, expected {' and '.join(wanted)}")


class MlpPass:
    """One pass of an `Mlp` over one group's rows. Its methods may overwrite `scratch`.

    Args:
        weights: Each [slots, ...].
        router_weights: If given, each row's result is scaled by its router weight.
    """

    def __init__(
        self,
        mlp: Mlp,
        group: GemmGroup,
        weights: Sequence[Tensor],
        router_weights: RouterWeights | None,
    ) -> None:
        self._mlp, self._group, self._weights = mlp, group, weights
        self._router_weights = router_weights
        self._has_biases = len(weights) > 2

    def forward(self, rows: Tensor, scratch: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the output rows and the pre-activation. `scratch` may be `rows`."""
        group = self._group
        pre_activation = group.multiply(rows, self._get_matrices(0))
        activated = self._mlp.activation_step.forward(self._make_inputs(pre_activation))
        output = group.multiply(activated, self._get_matrices(1), scratch)
        if self._has_biases:
            slots = group.find_row_slots()[:, None]
            arrays.add(self._weights[3].contiguous(), slots, output, self._gather_router_weights())
        return output, pre_activation

    def _get_matrices(self, index: int) -> Tensor:
        """Return one projection as [slots, inputs, outputs]."""
        return self._weights[index] if self._mlp.transposed else self._weights[index].mT

    def _make_inputs(self, pre_activation: Tensor) -> ActivationInputs:
        bias = self._weights[2] if self._has_biases else None
        return ActivationInputs(pre_activation, bias, self._router_weights, self._group)

    def _gather_router_weights(self) -> Tensor | None:
        return None if self._router_weights is None else self._router_weights.gather()


class MlpBackward(MlpPass):
    """The backward pass, in three stages so that only one [rows, H] tensor is needed at a time.

    Args:
        needs_grad: Whether each weight needs a gradient.
        buffers: Where to write those gradients. By default they are new tensors.

    Attributes:
        gradients: One for each weight, or None, once all stages have run.
    """

    def __init__(
        self,
        mlp: Mlp,
        group: GemmGroup,
        weights: Sequence[Tensor],
        router_weights: RouterWeights | None,
        needs_grad: Sequence[bool],
        buffers: Sequence[Tensor | None] | None = None,
    ) -> None:
        super().__init__(mlp, group, weights, router_weights)
        self._needs_grad = needs_grad
        self._buffers = buffers or [None] * len(weights)
        self.gradients: list[Tensor | None] = [None] * len(weights)

    def propagate_output_grad(self, grad_output: Tensor, pre_activation: Tensor) -> None:
        """Run the second projection's backward and the activation's."""
        group = self._group
        activated, self._grad_pre_activation = self._mlp.activation_step.backward(
            self._make_inputs(pre_activation), group.multiply(grad_output, self._get_matrices(1).mT)
        )
        self._compute_matrix_grad(1, activated, grad_output)
        if not self._has_biases:
            return
        if self._router_weights is not None:
            slots, bias = group.find_row_slots()[:, None], self._weights[3].contiguous()
            self._router_weights.add_gradient(arrays.dots(grad_output, slots, bias))
        for index, rows, scales in (
            (2, self._grad_pre_activation, None),
            (3, grad_output, self._gather_router_weights()),
        ):
            if self._needs_grad[index]:
                self.gradients[index] = group.compute_bias_grad(rows, scales, self._buffers[index])

    def compute_first_matrix_grad(self, rows: Tensor) -> None:
        self._compute_matrix_grad(0, rows, self._grad_pre_activation)

    def compute_input_grad(self, scratch: Tensor | None) -> Tensor:
        gradient = self._grad_pre_activation
        del self._grad_pre_activation
        return self._group.multiply(gradient, self._get_matrices(0).mT, scratch)

    def _compute_matrix_grad(self, index: int, inputs: Tensor, grad_outputs: Tensor) -> None:
        if self._needs_grad[index]:
            operands = (inputs, grad_outputs) if self._mlp.transposed else (grad_outputs, inputs)
            self.gradients[index] = self._group.compute_weight_grad(*operands, self._buffers[index])
