"""The steps of balancing, for frameworks that have their own dispatcher and experts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from trimtab import _core
from trimtab.torch import inputs, two_phase
from trimtab.torch.conductor import Conductor, gradient_code
from trimtab.torch.relocation import Relocation, uninterrupted
from trimtab.torch.shape import parts_of
from trimtab.torch.step import Step


@dataclass(frozen=True)
class Proposal:
    """Imbalances are predicted, on recent steps that the placement had not seen."""

    home: list[int] = field(repr=False)
    moves: int
    imbalance_before: float
    imbalance_after: float


class Balancer(Conductor):
    """Balances one layer. Building it and calling it are collective over `group`.

    Args:
        experts: The number of experts over all ranks.
        weights: The tensors that make up the experts, each [any number, ...]. Only their
            per-expert shapes, dtypes and device are read.
        policy: One of `trimtab.policies()`.
        spare_slots: Copies that a rank can hold. By default one for every eight home experts.
        domain_size: Ranks among which copies move. By default those that share memory.
        home: A rank for each expert. By default consecutive blocks.
        group: The expert-parallel process group, whose time-out bounds every wait.
        mover: How copies travel; see docs/pytorch.md. By default the fastest way there is.
        sms: The most SMs that a GPU's transfers take.
        sharded: Whether each rank owns some rows of every expert, and no whole one. The default
            for `laer`; only for policies that may move any expert anywhere.
        trainable: False saves the memory of the gradient slots.
        cost_model: With one, no copy is made that costs more than it saves. "auto" takes a preset
            for the device; a preset's name or a file from `trimtab calibrate` names other hardware.
            None minimises tokens. Rank 0's counts.
        two_phase: True if the layer will call `compute_dispatched`. On GPUs that saves a second set
            of slots, which its first call would otherwise allocate for the copy engines.
    """

    def plan(self, topk_ids: Tensor, mask: Tensor | None = None) -> Step:
        """Counts this rank's routes, exchanges loads, and plans one micro-batch.

        Args:
            topk_ids: Integers [..., top_k]; -1 is no route.
            mask: bool [...], False for padding tokens, whose ids are ignored.
        """
        return self._plan(lambda: inputs.checked_ids(topk_ids, mask, self.device), gradients=0)

    def plan_dense(self, routing_map: Tensor, top_k: int, mask: Tensor | None = None) -> Step:
        """As `plan`, from Megatron's bool [tokens, experts] with at most `top_k` set in a row."""

        def checked_ids() -> Tensor:
            ids = inputs.ids_in_map(routing_map, top_k, self.topology.experts, self.device)
            return inputs.checked_ids(ids, mask, self.device)

        return self._plan(checked_ids, gradients=0)

    def compute_dispatched(
        self,
        rows: Tensor,
        counts: Sequence[int],
        weights: Sequence[Tensor],
        experts: two_phase.GroupedExperts,
    ) -> Tensor:
        """Two-phase dispatch: `experts(rows, counts, weights)`, partly done by other ranks.

        Args:
            rows: [routes, width], as an unchanged dispatcher delivers them: grouped by this rank's
                experts. The result has the same shape and dtype.
            counts: The rows of each of those experts.
            weights: Each [home experts, ...].
            experts: Is called on parts of the work, whose weights may be the spare slots.
        """
        if self._pool.setup.whole:
            raise ValueError(
                "two-phase dispatch needs a policy that keeps experts at home, got "
                f"{self.planner.policy}"
            )

        def checked_counts() -> list[int]:
            self._check_weights(weights)
            inputs.check_tensor("rows", rows, self.device)
            sizes = list(map(int, counts))
            if (
                rows.dim() != 2
                or len(sizes) != len(weights[0])
                or sum(sizes) != len(rows)
                or min(sizes, default=0) < 0
            ):
                raise ValueError(
                    f"rows has shape {list(rows.shape)} and counts is {sizes}, expected "
                    f"[their sum, width] and {len(weights[0])} counts"
                )
            return sizes

        sizes, fullest, settle = self._plan_dispatched(
            checked_counts, gradient_code(weights, [rows])
        )
        staging = two_phase.staging_for(self._get_host_driven_pool(), rows, fullest)
        static = _core.static_routes(self.planner.policy, sizes)
        return two_phase.compute(settle, staging, rows, sizes, static, tuple(weights), experts)

    @property
    def history(self) -> NDArray[np.int32]:
        """[steps, experts]: all ranks' routes in the latest 512 calls, oldest first."""
        return self._router.history()

    @property
    def slot_bytes(self) -> int:
        """The memory of this rank's slots, which all layers of the same shape share."""
        host_driven = self._kept.get(self._pool.setup.host_driven, self._pool)
        return sum(p.mover.bytes for p in {self._pool, host_driven, *host_driven.staging.values()})

    def propose_homes(
        self,
        *,
        max_moves: int | None = None,
        groups: int | None = None,
        horizon: int | None = None,
        move_cost: int | None = None,
    ) -> Proposal:
        """Better homes for the recent routing if they would pay, else the present ones.

        Args:
            max_moves: The most experts that may move.
            groups: A group-limited router's number of groups. Each stays in one domain.
            horizon: The calls over which a move must pay. By default as many as the present homes
                have served.
            move_cost: The routes that a rank computes in the time it takes to receive one expert.
        """
        # Where any expert goes anywhere, homes make no difference.
        history = self.history[: 0 if self._pool.setup.whole else None]
        if horizon is None:
            # Replays of a CUDA graph show only in the history.
            horizon = min(max(self._calls - self._calls_when_homed, len(history)), 2**31 - 1)
        if move_cost is None:
            move_cost = self._move_cost
        return Proposal(
            *_core.propose_homes(history, self.planner, max_moves, groups or 0, horizon, move_cost)
        )

    def move_homes(self, home: ArrayLike, tensors: Sequence[Tensor]) -> None:
        """Collective: gives the experts new homes, or raises on every rank and changes nothing.

        Args:
            home: A rank for each expert. Each rank must keep its number of experts.
            tensors: All that belongs to the experts, each [home experts, ...]: weights, gradients
                and optimizer state. They are rewritten in place.
        """
        with self.group.together() as settings:
            planner, count = self._planner_for(home), len(self.home_experts)
            if self.sharded:
                raise ValueError("sharded experts have no homes")
            if (wanted := int((planner.home == self.group.rank).sum())) != count:
                raise ValueError(f"home gives it {wanted} experts, but it must keep {count}")
            settings.update(
                home=planner.home.tolist(), tensors=[parts_of([t], False) for t in tensors]
            )
            if lengths := {len(tensor) for tensor in tensors} - {count}:
                raise ValueError(f"a tensor has {min(lengths)} rows, expected its {count} experts")
            relocation = Relocation(
                self.group, self.planner.home, planner.home, tensors, self.device
            )
        with self.phase("re-homing"), self.group.together():
            relocation.exchange()
        with uninterrupted():
            relocation.commit()
            self._adopt(planner)
        self._calls_when_homed = self._calls
