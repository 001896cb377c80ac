"""Balanced expert parallelism on torch.distributed."""

from trimtab.torch.activation import Activation
from trimtab.torch.balancer import Balancer, Proposal
from trimtab.torch.expert_shard import ExpertShard
from trimtab.torch.experts import Experts
from trimtab.torch.recorder import Recorder
from trimtab.torch.rehoming import rehome
from trimtab.torch.replicas import clip_grad_norm_, data_parallel, fully_shard_experts
from trimtab.torch.schedule import Schedule, plan_step
from trimtab.torch.scope import fixed_weights
from trimtab.torch.step import Step

__all__ = [
    "Activation",
    "Balancer",
    "ExpertShard",
    "Experts",
    "Proposal",
    "Recorder",
    "Schedule",
    "Step",
    "clip_grad_norm_",
    "data_parallel",
    "fixed_weights",
    "fully_shard_experts",
    "plan_step",
    "rehome",
]
