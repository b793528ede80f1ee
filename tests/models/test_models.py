import copy
import functools
import inspect
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from bench.builtin.data.dataset import Spec
from hydra import compose, initialize_config_dir
from hydra.utils import get_object
from omegaconf import OmegaConf
from scipy.stats import truncnorm
from torch import nn
from torch.func import functional_call, stack_module_state, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

IMAGE, LANGUAGE, SENTENCE = (
    Spec("image", (3, 8, 12), 5),
    Spec("language", (6,), 11, 11),
    Spec("sentence", (6,), 3, 11),
)
SPECS = {
    "linear": [IMAGE, LANGUAGE, SENTENCE],
    "mlp": [IMAGE, LANGUAGE, SENTENCE],
    **{name: [IMAGE] for name in ("cnn", "resnet", "vit", "2c2d")},
    "gpt": [LANGUAGE],
    "text_classifier": [SENTENCE],
}
every_model = pytest.mark.parametrize(
    ("name", "spec"),
    [pytest.param(name, spec, id=f"{name}-{spec.kind}") for name, specs in SPECS.items() for spec in specs],
)


@functools.cache
def config(name):
    with initialize_config_dir(str(Path(__file__).parents[2] / "bench/conf"), version_base=None):
        keys = OmegaConf.to_container(compose(f"model/{name}"))["model"]
    return get_object(keys.pop("_target_")), keys


def build(name, spec, seed=0, **changes):
    target, keys = config(name)
    torch.manual_seed(seed)
    return target(spec, **keys | changes)


def inputs(spec, count=4):
    shape, generator = (count, *spec.input_shape), torch.Generator().manual_seed(0)
    if spec.kind == "image":
        return torch.randn(shape, generator=generator, dtype=torch.float64)
    return torch.randint(spec.vocab_size, shape, generator=generator)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@every_model
def test_an_example_does_not_depend_on_its_batch_or_on_the_mode(name, spec):
    model, x = build(name, spec).double(), inputs(spec)
    logits = model(x)
    assert logits.shape == (4, *(spec.input_shape if spec.kind == "language" else ()), spec.num_classes)
    torch.testing.assert_close(model.eval()(x[2:3]), logits[2:3])


@every_model
def test_stacked_models_compile_whole_and_match_each_alone(name, spec):
    models, x = [build(name, spec, seed).double() for seed in range(2)], inputs(spec)
    stacked = vmap(lambda parameters: functional_call(models[0], parameters, x))
    torch.compiler.reset()
    with sdpa_kernel(SDPBackend.MATH):
        together = torch.compile(stacked, fullgraph=True, backend="eager")(stack_module_state(models)[0])
    torch.testing.assert_close(together, torch.stack([model(x) for model in models]))


@every_model
def test_double_backward_matches_finite_differences(name, spec):
    model, x = build(name, spec).double(), inputs(spec)
    direction = [torch.randn_like(parameter) for parameter in model.parameters()]

    def gradient(step):
        moved = {key: p + step * v for (key, p), v in zip(model.named_parameters(), direction, strict=True)}
        logits = functional_call(model, moved, x).flatten(0, -2)
        loss = F.cross_entropy(logits, torch.arange(len(logits)) % spec.num_classes)
        return torch.autograd.grad(loss, list(model.parameters()), create_graph=True)  # raises on an unused one

    with sdpa_kernel(SDPBackend.MATH):
        product = torch.autograd.grad(gradient(0), list(model.parameters()), direction)
        expected = [(after - before) / 2e-8 for after, before in zip(gradient(1e-8), gradient(-1e-8), strict=True)]
    torch.testing.assert_close(list(product), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", SPECS)
def test_the_yaml_holds_every_key_at_its_default_and_each_one_matters(name):
    target, keys = config(name)
    parameters = list(inspect.signature(target).parameters.values())[1:]
    assert keys == {p.name: list(p.default) if isinstance(p.default, tuple) else p.default for p in parameters}

    others = {"activation": "tanh", "dropout": 0.5, "hidden": [7], "channels": [4], "kernel": 5, "depth": 8}
    others |= {"width": 8, "layers": 1, "heads": 2, "patch": 4, "tied": True, "bias": False}
    others |= {
        "norm": "layer" if name == "mlp" else "batch",
        "pooling": "average" if name == "2c2d" else "max",
    }
    spec = SPECS[name][0]
    default = build(name, spec).double()
    for key in keys:
        changed = build(name, spec, **{key: others[key]}).double()
        assert size(changed) != size(default) or not torch.equal(changed(inputs(spec)), default(inputs(spec))), key


@pytest.mark.parametrize(
    ("name", "spec", "keys", "count"),
    [
        ("cnn", Spec("image", (1, 8, 8), 10), {}, 1898),
        ("2c2d", Spec("image", (1, 28, 28), 10), {}, 3_274_634),
        ("resnet", Spec("image", (3, 32, 32), 10), {}, 269_722),
        ("resnet", Spec("image", (3, 32, 32), 10), {"depth": 56, "norm": "batch"}, 853_018),
        (
            "gpt",
            Spec("language", (64,), 65, 65),
            {"layers": 4, "width": 128, "bias": False, "tied": True},
            804_096,
        ),
    ],
)
def test_known_networks_have_their_known_sizes(name, spec, keys, count):
    assert size(build(name, spec, **keys)) == count


def test_2c2d_starts_from_a_truncated_normal():
    for name, parameter in build("2c2d", IMAGE).named_parameters():
        if name.endswith("bias"):
            assert (parameter == 0.05).all()
        else:
            assert parameter.abs().max() <= 0.1
            assert parameter.std().item() == pytest.approx(truncnorm.std(-2, 2, scale=0.05), rel=0.05)


def test_gpt_starts_as_nanogpt_does():
    model = build("gpt", Spec("language", (64,), 65, 65), layers=4, width=128, bias=False, tied=True)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            assert (parameter == 1).all()
        else:
            std = 0.02 / math.sqrt(8) if name.endswith("_out.weight") else 0.02
            assert parameter.std().item() == pytest.approx(std, rel=0.05)


def test_a_block_is_torchs_own_causal_pre_norm_layer():
    ours = build("gpt", LANGUAGE).transformer.blocks[0].double()
    for parameter in ours.parameters():
        nn.init.normal_(parameter, std=0.3)
    theirs = nn.TransformerEncoderLayer(64, 4, 256, 0.0, "gelu", batch_first=True, norm_first=True).double()
    theirs.self_attn.in_proj_weight, theirs.self_attn.in_proj_bias = ours.qkv.weight, ours.qkv.bias
    theirs.self_attn.out_proj, theirs.linear1, theirs.linear2 = ours.attention_out, ours.mlp_in, ours.mlp_out
    theirs.norm1, theirs.norm2 = ours.attention_norm, ours.mlp_norm
    x, future = torch.randn(3, 6, 64, dtype=torch.float64), torch.ones(6, 6, dtype=torch.bool).triu(1)
    torch.testing.assert_close(ours(x, None, True), theirs(x, future))


@pytest.mark.parametrize("name", ["linear", "mlp", "gpt"])
def test_no_prediction_sees_a_later_token(name):
    model, x = build(name, LANGUAGE), inputs(LANGUAGE)
    other = torch.cat([x[:, :3], (x[:, 3:] + 1) % 11], dim=1)
    assert torch.equal(model(x)[:, :3], model(other)[:, :3])
    assert not torch.equal(model(x)[:, 3], model(other)[:, 3])


@pytest.mark.parametrize("name", ["linear", "mlp", "text_classifier"])
def test_padding_changes_nothing_and_alone_gives_no_nan(name):
    model, x = build(name, SENTENCE), torch.tensor([[4, 2, 1, 0, 0, 0], [0] * 6])
    other = copy.deepcopy(model)
    nn.init.normal_(next(layer for layer in other.modules() if isinstance(layer, nn.Embedding)).weight[0])
    torch.testing.assert_close(other(x), model(x))
    model(x).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("name", "spec", "keys", "message"),
    [
        ("gpt", IMAGE, {}, "model=gpt needs running text, but the data holds images."),
        ("2c2d", SENTENCE, {}, "model=2c2d needs images, but the data holds labelled text."),
        ("text_classifier", LANGUAGE, {}, "needs labelled text"),
        ("linear", Spec("noise", (4,), 0), {}, "the data holds pure noise"),
        ("gpt", LANGUAGE, {"heads": 5}, "multiple of model.heads=5"),
        ("gpt", LANGUAGE, {"width": -4}, "model.width=-4"),
        ("mlp", IMAGE, {"hidden": []}, "use model=linear"),
        ("mlp", IMAGE, {"hidden": [4, 0]}, "a size must be at least 1"),
        ("mlp", IMAGE, {"dropout": 1.0}, "model.dropout=1.0"),
        ("cnn", IMAGE, {"channels": [2] * 4}, "the images are 8×12"),
        ("cnn", IMAGE, {"kernel": 2}, "must be odd"),
        ("resnet", IMAGE, {"depth": 18}, "model.depth=18"),
        ("vit", IMAGE, {"patch": 3}, "does not tile 8×12"),
    ],
)
def test_a_model_that_cannot_be_built_says_why(name, spec, keys, message):
    with pytest.raises(ValueError, match=message):
        build(name, spec, **keys)
