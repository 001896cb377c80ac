import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from harness import borrowed_routes, on_ranks, run_snippets
from trimtab.torch import Activation, Experts, clip_grad_norm_, data_parallel, plan_step
from trimtab.transformers.activations import select_activation

transformers = pytest.importorskip("transformers")
import fine_tune  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM, core_model_loading  # noqa: E402

from trimtab.transformers import from_pretrained, parallelize, record_routing, replay_routing  # noqa: E402

SMALL = {
    "vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2,
    "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
GROUPED = {
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 16,
    "n_shared_experts": 1,
}
WITH_DENSE = GROUPED | {"first_k_dense_replace": 1, "num_hidden_layers": 3}
FAMILIES = {
    "qwen3_moe": {"num_experts": 7, "moe_intermediate_size": 16, "head_dim": 16},
    "mixtral": {"num_local_experts": 8},
    "deepseek_v3": WITH_DENSE
    | {
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "glm4_moe": WITH_DENSE | {"head_dim": 16},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 16},
    "granitemoe": {"num_local_experts": 8},
    "nemotron_h": GROUPED
    | {"hybrid_override_pattern": "*E", "head_dim": 16, "moe_shared_expert_intermediate_size": 16},
}


def small_model(family):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SMALL | FAMILIES[family]), experts_implementation="eager"
    )
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.2)
    return model


def tokens_of(step):
    """[ranks, sequences, tokens]"""
    return torch.randint(
        3, 50, (dist.get_world_size(), 2, 12), generator=torch.Generator().manual_seed(step)
    )


def layers_of(model):
    return {path: layer for path, layer in model.named_modules() if isinstance(layer, Experts)}


def assert_same(model, expected, gradients):
    ours = {name: p.grad if gradients else p for name, p in model.named_parameters()}
    for path, layer in layers_of(model).items():
        whole = layer.full_grads() if gradients else layer.full_weights()
        ours |= {f"{path}.{name}": tensor for name, tensor in whole.items()}
    theirs = {name: p.grad if gradients else p for name, p in expected.named_parameters()}
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-5)


def trains_alike(folder, cases):
    for family, options in cases:
        expected = small_model(family)
        model = parallelize(copy.deepcopy(expected), cost_model=None, **options)
        wrapped, borrowed = data_parallel(model), 0
        optimizers = [
            torch.optim.AdamW(each.parameters(), 1e-2, eps=1e-3) for each in (model, expected)
        ]
        for step in range(5):
            everyones = tokens_of(step)
            own = everyones[dist.get_rank()]
            ours, theirs = (
                wrapped(own, labels=own),
                expected(everyones.flatten(0, 1), labels=everyones.flatten(0, 1)),
            )
            torch.testing.assert_close(
                ours.logits, theirs.logits[2 * dist.get_rank() :][:2], rtol=1e-3, atol=1e-4
            )
            (ours.loss + theirs.loss).backward()
            norm = torch.nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
            torch.testing.assert_close(clip_grad_norm_(model, 0.5), norm, rtol=1e-4, atol=0)
            assert_same(model, expected, gradients=True)
            borrowed += sum(borrowed_routes(layer.last_plan) for layer in layers_of(model).values())
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert borrowed > 0, family
        assert_same(model, expected, gradients=False)
        model.save_pretrained(saved := folder / f"{family} {len(options)}")
        assert_same(model, AutoModelForCausalLM.from_pretrained(saved), gradients=False)
        assert_same(from_pretrained(saved, **options), expected, gradients=False)


def test_each_family_trains_saves_and_loads_as_in_one_process(tmp_path):
    on_ranks(4, trains_alike, tmp_path, [(family, {}) for family in FAMILIES])


def test_biases_and_gates_in_the_other_modes(tmp_path):
    cases = [("gpt_oss", {"policy": "laer"}), ("gpt_oss", {"two_phase": True, "spare_slots": 2})]
    on_ranks(2, trains_alike, tmp_path, cases)


def reads_its_own_experts(folder):
    operation, read = core_model_loading.DtensorShardOperation, []

    def counting(*arguments, shard=operation.shard_tensor, **options):
        read.append(tensor := shard(*arguments, **options))
        return tensor

    with mock.patch.object(operation, "shard_tensor", counting):
        from_pretrained(folder)
    assert sum(tensor.numel() for tensor in read if tensor is not None) == 2 * 4 * 3 * 32 * 16


def test_a_rank_reads_only_its_own_experts(tmp_path):
    small_model("mixtral").save_pretrained(tmp_path)
    on_ranks(2, reads_its_own_experts, tmp_path)


def rolls_out_and_replays():
    for family in ("qwen3_moe", "deepseek_v3", "gpt_oss"):
        expected = small_model(family).eval()
        model, prompt = (
            parallelize(copy.deepcopy(expected), cost_model=None),
            tokens_of(0)[dist.get_rank()],
        )
        settings = {"max_new_tokens": 3 + 2 * dist.get_rank(), "do_sample": False}
        with record_routing(model) as recording:
            tokens = model.generate(prompt, **settings)
        assert torch.equal(tokens, expected.generate(prompt, **settings))
        routing = recording.routed_experts[:, : tokens.shape[1] - 1]
        with replay_routing(model, routing):
            torch.testing.assert_close(
                model(tokens).logits, expected(tokens).logits, rtol=1e-3, atol=1e-4
            )

        routing = routing.roll(1, 1)
        model.train().gradient_checkpointing_enable()
        schedule = plan_step(model, [routing])
        with schedule.update(), replay_routing(model, routing), record_routing(model) as again:
            model(tokens, labels=tokens).loss.backward()
        with (
            pytest.raises(RuntimeError, match="run backward within"),
            replay_routing(model, routing),
        ):
            model(tokens)
        assert torch.equal(again.routed_experts[:, :-1], routing)
        # The last token of each sequence, in both layers.
        assert schedule.counts["unforeseen_routes"] == 2 * 2 * 2 * 2
        assert all(
            p.grad.any()
            for name, p in model.named_parameters()
            if name.endswith(("gate.weight", "router.weight"))
        )


def test_generate_record_and_replay():
    on_ranks(2, rolls_out_and_replays)


def from_the_manual():
    assert layers_of(
        run_snippets("docs/transformers.md", "py", model=small_model("mixtral"))["wrapped"]
    )


def test_the_manuals_lines():
    on_ranks(1, from_the_manual)


def refusals():
    with pytest.raises(ValueError, match="has no experts"):
        parallelize(torch.nn.Linear(2, 2))
    model = small_model("mixtral")
    model.model.layers[1].mlp.experts.register_buffer("scales", torch.ones(8))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts also has \['scales'\]"):
        parallelize(model)
    assert not layers_of(model)
    model.hf_quantizer = object()
    with pytest.raises(ValueError, match="quantised"):
        parallelize(model)


def test_what_is_not_supported_is_refused_by_name():
    on_ranks(1, refusals)


def test_the_fine_tuning_example(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(50)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    small_model("granitemoe").save_pretrained(tmp_path)
    (tmp_path / "text").write_text("3 4 5 6 7 " * 50)
    arguments = [
        tmp_path / "text",
        "--model",
        tmp_path,
        "--steps",
        2,
        "--tokens",
        64,
        "--output",
        tmp_path / "tuned",
    ]
    on_ranks(2, fine_tune.main, list(map(str, arguments)))
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert not torch.equal(tuned.lm_head.weight, small_model("granitemoe").lm_head.weight)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_a_fused_activation(family):
    module = next(m for m in small_model(family).modules() if hasattr(m, "_apply_gate"))
    expected = {
        "gpt_oss": Activation(alpha=1.702, limit=7.0, up_offset=1.0, interleaved=True),
        "nemotron_h": Activation("relu_squared"),
    }
    assert select_activation(module) == expected.get(family, Activation())


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (torch.nn.GELU("tanh"), Activation("gelu_tanh")),
        (torch.nn.GELU(), None),
        (torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Hardtanh(-100, 100)), None),
        (torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Dropout(0.1)), None),
    ],
)
def test_only_an_equal_activation_is_fused(function, expected):
    module = next(m for m in small_model("mixtral").eval().modules() if hasattr(m, "_apply_gate"))
    module.act_fn = function
    assert select_activation(module) == (expected or module._apply_gate)
