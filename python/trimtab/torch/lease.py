"""A step's use of the slots that all layers share."""

from collections.abc import Sequence

from torch import Tensor
from torch.autograd import Variable

from trimtab import _core
from trimtab.torch.foresight import Foreseen
from trimtab.torch.movers import Wait
from trimtab.torch.phases import Phases
from trimtab.torch.pool import Pool
from trimtab.torch.router import Router
from trimtab.torch.routes import Routes


class Lease:
    """One step's use of the slots, forward and backward. Autograd keeps it, so it keeps no graph.

    Every rank makes the same calls, whether or not it lends or borrows anything.
    """

    #: Is set after gating, if the lease began before.
    routes: Routes

    def __init__(
        self, pool: Pool, router: Router, copies: Routes | Foreseen, phase: Phases
    ) -> None:
        self.copies, self.phase, self.pool, self.mover = copies, phase, pool, pool.mover
        self._router, self._planner = router, router.planner
        self._step = next(pool.steps)
        self.tag = self._step % 2**16
        self._wait_for_gradients: Wait = lambda: None
        #: The leases to fill while this one computes, forward and backward, with their weights.
        self.following: tuple[Lease, Sequence[Tensor]] | None = None
        self.preceding: tuple[Lease, Sequence[Tensor]] | None = None
        # All ranks know of a plan without copies, so all leave the mover alone.
        if isinstance(copies, Foreseen) or copies.plan_is_on_host:
            self.has_copies = not self.mover.first_slot or copies.plan.copies > 0
        else:
            topology = copies.topology
            has_peers = topology.spare_slots > 0 and topology.domain_size > 1
            self.has_copies = has_peers and copies.planner.policy != "none"
        if isinstance(copies, Routes):
            self.routes = copies

    @property
    def plan(self) -> _core.Plan:
        """Waits for the GPU, if that made the plan."""
        if self.routes.plan_is_on_host:
            return self.routes.plan
        with self.phase("plan"):
            return self.routes.plan

    @property
    def may_reduce_gradients(self) -> bool:
        """False if it is known that no replica's gradient will be added to this rank's."""
        if not (self.has_copies and self.mover.first_slot and self.routes.plan_is_on_host):
            return self.has_copies
        replicated = self.plan.slot_expert[:, self.mover.first_slot :]
        return bool((self._planner.home[replicated[replicated >= 0]] == self.routes.rank).any())

    @property
    def holds_slots(self) -> bool:
        return self.pool.tenant == self._step or not self.has_copies

    def fill(self, weights: Sequence[Tensor]) -> None:
        """Starts the copies."""
        pool = self.pool
        if not self.has_copies:
            return
        with self.phase("weight copy"):
            pool.tenant = self._step
            contiguous = [weight.detach().contiguous() for weight in weights]
            copies = self.copies.missing() if isinstance(self.copies, Foreseen) else self.copies
            pool.wait_for_weights = self.mover.move_weights(copies, contiguous, self.tag)

    def restore(self, weights: Sequence[Tensor]) -> None:
        """Starts them again if another step has taken the slots since."""
        if self._planner is not self._router.planner:
            raise RuntimeError(f"{self.phase.place}: the experts were re-homed during this step")
        if not self.holds_slots:
            self.fill(weights)

    def prefetch(self, *, backward: bool = False) -> None:
        """Starts the neighbouring layer's copies; call it after the more urgent dispatch."""
        if neighbour := self.preceding if backward else self.following:
            neighbour[0].restore(neighbour[1])
        self.following = None

    def weight_slots(self) -> tuple[Tensor, ...]:
        """Waits for the copies."""
        if not self.holds_slots:
            raise RuntimeError("another step took the slots while this one was computing on them")
        if self.has_copies:
            with self.phase("weight copy"):
                self.pool.wait_for_weights()
        return self.mover.weight_slots

    def join_transfer_kernel(self) -> None:
        """Call it before the local experts' GEMMs, which would otherwise wait for its SMs."""
        if self.mover.occupies_sms:
            self.weight_slots()

    def end(self) -> None:
        """No copy is kept for later: weights can change, and graphs replay, unseen from here."""
        if self.pool.tenant == self._step:
            self.pool.tenant = None

    def vouched(self, tensor: Tensor) -> Tensor:
        """The same tensor, which turns to NaN if the GPU has met a fault by then."""
        self.mover.poison(tensor)
        return tensor

    def gradient_slots(self) -> tuple[Tensor | None, ...]:
        """Waits until their owners have taken the last ones."""
        if self.has_copies:
            with self.phase("gradient return"):
                self.pool.wait_for_gradients()
        return self.mover.gradient_slots

    def start_return(self, gradients: Sequence[Tensor | None]) -> None:
        """Starts adding the slots' gradients to `gradients`, in place."""
        if not self.has_copies:
            return
        with self.phase("gradient return"):
            self._wait_for_gradients = self.mover.return_gradients(self.copies, gradients, self.tag)
        self.pool.wait_for_gradients = self._wait_for_gradients
        # A backward pass that asks for no weight's gradient must not leave it running either.
        Variable._execution_engine.queue_callback(self.finish_return)

    def finish_return(self) -> None:
        if self.has_copies:
            with self.phase("gradient return"):
                self._wait_for_gradients()
