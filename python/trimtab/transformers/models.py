"""Swaps a model's experts for balanced ones, and loads and saves it."""

from functools import partial
from os import PathLike
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM

from trimtab.torch import Experts, wrappers
from trimtab.torch.conductor import share_of
from trimtab.torch.group import Group
from trimtab.torch.layers import balancers_in
from trimtab.torch.mlp import Mlp
from trimtab.torch.shares import Share
from trimtab.transformers.activations import select_activation


def _is_experts(module: nn.Module) -> bool:
    """transformers gives this method to every class that its experts interface serves."""
    return hasattr(module, "_apply_gate")


def _names_in(path: str, module: Any) -> list[str]:
    names = Mlp(gated=module.has_gate).names(4 if module.has_bias else 2)
    if others := module.state_dict().keys() - set(names):
        raise ValueError(f"{path} also has {sorted(others)}, which is not supported")
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"{path} has a norm after each expert, which is not supported")
    if getattr(module, "_is_expert_parallel", False):
        raise ValueError(f"{path} already uses transformers' own expert parallelism")
    return names


def _own_part(weight: Any, group: Group, device: torch.device, options: dict[str, Any]) -> Tensor:
    share = share_of(weight.shape, group, options)
    if not wrappers.is_spread(weight):
        return share.take(weight.detach()).to(device)
    if weight.placements != (Shard(0),):
        raise ValueError(f"expert tensor parallelism is not supported: got {weight.placements}")
    loaded = wrappers.narrowed(Share([*range(len(weight))], len(weight), False), weight)
    local: Tensor = weight.detach().to_local().to(device)
    if all(group.gather(share.rows is None and share.experts == loaded.experts)):
        return local
    return share.take(loaded.gathered(local, group))


def _balanced(
    module: Any, names: list[str], group: Group, device: torch.device, options: dict[str, Any]
) -> Experts:
    weights = [getattr(module, name) for name in names]
    own = [_own_part(weight, group, device, options) for weight in weights]
    layer = Experts(
        own[0],
        own[1],
        experts=len(weights[0]),
        biases=own[2:],
        activation=select_activation(module),
        gated=module.has_gate,
        transposed=module.is_transposed,
        **options,
    )
    for name, weight, parameter in zip(names, weights, layer.parameters(), strict=True):
        parameter.requires_grad &= weight.requires_grad
        # The old module lives on, for its gate.
        delattr(module, name)
    return layer.train(module.training)


def _save(model: Any, save_directory: str | PathLike[str], **options: Any) -> None:
    """Collective: rank 0 gathers the experts in host memory, and writes an ordinary checkpoint."""
    writes, state = dist.get_rank() == 0, {}
    for path, layer in model.named_modules():
        for name, weight in layer.full_weights().items() if isinstance(layer, Experts) else ():
            state[f"{path}.{name}"] = weight.cpu() if writes else None
    for name, tensor in model.state_dict().items():
        if name not in state:
            state[name] = wrappers.whole(tensor)
    with next(iter(balancers_in(model).values())).group.together():
        if writes:
            type(model).save_pretrained(model, save_directory, **options | {"state_dict": state})


def parallelize(model: Any, *, device: torch.device | str | None = None, **options: Any) -> Any:
    """Collective: leaves each rank its share of `model`'s experts, balanced. Returns `model`.

    Every rank then calls it with its own batch. `generate` and `save_pretrained` become collective.

    Args:
        device: Where the model goes, once it has only this rank's experts. By default it stays.
        options: Those of `trimtab.torch.Experts`.
    """
    group = Group(options.get("group"))
    with group.together():
        if getattr(model, "hf_quantizer", None) is not None:
            raise ValueError("quantised transformers models are not supported; load it dequantised")
        found = {path: _names_in(path, m) for path, m in model.named_modules() if _is_experts(m)}
        if not found:
            raise ValueError(
                f"the {type(model).__name__} has no experts that trimtab can take over"
            )
    for path, names in found.items():
        module = model.get_submodule(path)
        target = torch.empty(0, device=device or module.down_proj.device).device
        model.set_submodule(path, _balanced(module, names, group, target, options))
    if hasattr(model, "generate"):
        # Ranks that finish early must go on serving their experts.
        model.generate = partial(type(model).generate, model, synced_gpus=True)
    model.save_pretrained = partial(_save, model)
    return model.to(device) if device else model


def from_pretrained(
    name: str | PathLike[str],
    *,
    model_class: Any = AutoModelForCausalLM,
    loading: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Collective: as `parallelize(model_class.from_pretrained(name, **loading), **options)`, but
    each rank reads only its share of the experts."""
    mesh = DeviceMesh.from_group(Group(options.get("group")).handle, "cpu")

    # transformers builds a model on the meta device, and reads only its own part of a DTensor.
    def shard(module: nn.Module, _: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if not (_is_experts(module) and parameter.is_meta) or wrappers.is_spread(parameter):
            return None
        size = -(-len(parameter) // mesh.size())
        local = parameter.detach()[size * mesh.get_local_rank() :][:size]
        return nn.Parameter(
            DTensor.from_local(
                local, mesh, [Shard(0)], shape=parameter.shape, stride=parameter.stride()
            )
        )

    with register_module_parameter_registration_hook(shard):  # type: ignore[arg-type]
        model = model_class.from_pretrained(name, **(loading or {}))
    return parallelize(model, **options)
