"""Cost models, from the names and files that describe models and hardware."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

from trimtab import _core

Name = str | PathLike[str]


@dataclass(frozen=True)
class Model:
    hidden: int
    ffn: int
    experts: int
    top_k: int
    element_bytes: int = 2

    @property
    def shape(self) -> _core.ExpertShape:
        return _core.ExpertShape.gated(self.hidden, self.ffn, self.element_bytes)


@dataclass(frozen=True)
class Hardware:
    """What one rank achieves; see docs/compare.md."""

    tflops: float
    weights_gb_s: float
    rows_gb_s: float
    activation_gb_s: float
    link_gb_s: float
    copy_gb_s: float
    network_gb_s: float = 45.0
    host_gb_s: float = 50.0
    tile_rows: int = 128
    slot_us: float = 2.0
    copy_us: float = 20.0
    pass_us: float = 100.0
    idle_boost: float = 0.0
    copies_overlap: bool = True
    domain_size: int = 8

    def cost_model(self, shape: _core.ExpertShape, training: bool = True) -> _core.CostModel:
        rates = {name: value for name, value in asdict(self).items() if name != "domain_size"}
        return _core.CostModel(shape, _core.Hardware(**rates), training)


MODELS = {
    "qwen3-30b": Model(2048, 768, 128, 8),
    "qwen3-235b": Model(4096, 1536, 128, 8),
    "qwen3-next-80b": Model(2048, 512, 512, 10),
    "deepseek-v2-lite": Model(2048, 1408, 64, 6),
    "deepseek-v3": Model(7168, 2048, 256, 8),
    "glm-4.5": Model(5120, 1536, 160, 8),
    "glm-5": Model(6144, 2048, 256, 8),
    "gpt-oss-20b": Model(2880, 2880, 32, 4),
    "gpt-oss-120b": Model(2880, 2880, 128, 4),
    "kimi-k2": Model(7168, 2048, 384, 8),
    "mixtral-8x7b": Model(4096, 14336, 8, 2),
}

# The GPUs' are estimates: about 60% of a data sheet's bfloat16 FLOPS, and 80% of its bandwidths.
HARDWARE = {
    "a100": Hardware(200, 1600, 1600, 1600, 240, 240, network_gb_s=20, host_gb_s=25),
    "h100": Hardware(600, 2700, 2700, 2700, 360, 360),
    "h200": Hardware(600, 3800, 3800, 3800, 360, 360),
    "b200": Hardware(1350, 6400, 6400, 6400, 720, 720),
    "gb200": Hardware(1500, 6400, 6400, 6400, 720, 720, host_gb_s=180, domain_size=72),
    "cpu": Hardware(0.07, 7, 3, 2, 5, 10, 1, 10, 1, 80, 250, 1500, copies_overlap=False),
}

_CONFIG_KEYS = {
    "hidden": ("hidden_size", "d_model"),
    "ffn": ("moe_intermediate_size", "expert_intermediate_size", "intermediate_size"),
    "experts": ("n_routed_experts", "num_local_experts", "num_experts"),
    "top_k": ("num_experts_per_tok", "experts_per_token", "moe_topk"),
}


@contextmanager
def _reading(path: Path, kind: str, known: Mapping[str, object]) -> Iterator[bytes]:
    if not path.is_file():
        raise ValueError(f"{path} is neither a {kind} nor one of {', '.join(known)}")
    try:
        yield path.read_bytes()
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from None


def _checked(name: str, value: object, kind: object) -> Any:
    kinds = (int, float) if kind is float else (kind,)
    if type(value) not in kinds or (kind is int and not 0 < value < 2**31):  # type: ignore[operator]
        expected = {int: "a whole number above 0", float: "a number", bool: "true or false"}
        raise ValueError(f"{name} is {value!r}, expected {expected[kind]}")  # type: ignore[index]
    return value


def find_model(name: Name) -> Model:
    """By name, or from a Hugging Face config.json or its folder."""
    if model := MODELS.get(str(name).lower()):
        return model
    path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
    with _reading(path, "config.json", MODELS) as data:
        config = json.loads(data)
        if isinstance(config, dict):
            config = config.get("text_config", config)
        if not isinstance(config, dict):
            raise ValueError("it is not a JSON object")
        sizes = {}
        for size, keys in _CONFIG_KEYS.items():
            key = next((key for key in keys if config.get(key)), None)
            if key is None:
                raise ValueError(f"it has none of {', '.join(keys)}; is it a MoE model's config?")
            sizes[size] = _checked(key, config[key], int)
        wide = (config.get("dtype") or config.get("torch_dtype")) == "float32"
        return Model(**sizes, element_bytes=4 if wide else 2)


def find_hardware(name: Name) -> Hardware:
    """By name, or from a TOML file, whose `base` names the preset that fills what it leaves out."""
    if hardware := HARDWARE.get(str(name).lower()):
        return hardware
    import tomlkit

    with _reading(Path(name), "TOML file", HARDWARE) as data:
        table = {
            key.lower(): value
            for key, value in tomlkit.loads(data.decode("utf-8-sig")).unwrap().items()
        }
        if not table:
            raise ValueError("it is empty")
        base = str(table.pop("base", "h100")).lower()
        if base not in HARDWARE:
            raise ValueError(f"base is {base!r}, expected one of {', '.join(HARDWARE)}")
        kinds = {field.name: field.type for field in fields(Hardware)}
        if unknown := table.keys() - kinds.keys():
            raise ValueError(f"it has the key {min(unknown)!r}, expected {', '.join(kinds)}")
        hardware = replace(
            HARDWARE[base], **{key: _checked(key, table[key], kinds[key]) for key in table}
        )
        hardware.cost_model(MODELS["qwen3-30b"].shape)
        return hardware


def cost_model(
    model: Model | Name, hardware: Hardware | Name = "h100", *, training: bool = True
) -> _core.CostModel:
    """For `Planner` and `estimate`. Without `training`, a step is a forward pass alone."""
    model = model if isinstance(model, Model) else find_model(model)
    hardware = hardware if isinstance(hardware, Hardware) else find_hardware(hardware)
    return hardware.cost_model(model.shape, training)
