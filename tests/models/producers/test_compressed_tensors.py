import copy

import pytest

pytestmark = pytest.mark.models
torch = pytest.importorskip("torch")
library = pytest.importorskip("compressed_tensors")

NAME = "compressed-tensors"


def observe(layer, values, args, role):
    """Sets the scales that llm-compressor's min-max observer would."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    n, k = values.shape
    rows, columns = args.block_structure or (1, args.group_size or k)
    rows = n if args.strategy == "tensor" else rows
    blocks = values.reshape(n // rows, rows, k // columns, columns)
    global_scale = getattr(layer, f"{role}_global_scale", None)
    if global_scale is not None:
        global_scale.copy_(generate_gparam(values.min(), values.max()))
    if (scale := getattr(layer, f"{role}_scale", None)) is not None:
        found, zero_points = calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), args, global_scale
        )
        scale.copy_(found.reshape(scale.shape))
        if not args.symmetric:
            getattr(layer, f"{role}_zero_point").copy_(zero_points)


@torch.no_grad()
def write(folder, dense, groups, tokens, transforms=None):
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.transform import apply_transform_config
    from safetensors.torch import save_file

    model = copy.deepcopy(dense)
    if transforms:
        apply_transform_config(model, transforms)
    inputs = {}
    layers = [layer for name, layer in model.named_modules() if name.endswith("_proj")]
    hooks = [
        each.register_forward_hook(lambda m, x, _: inputs.update({m: x[0][0]})) for each in layers
    ]
    model(tokens)
    for hook in hooks:
        hook.remove()
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in layers:
        observe(layer, layer.weight, layer.quantization_scheme.weights, "weight")
        if args := layer.quantization_scheme.input_activations:
            observe(layer, inputs[layer], args, "input")

    packed = copy.deepcopy(model)
    compressor = library.ModelCompressor.from_pretrained_model(packed)
    compressor.compress_model(packed)
    tensors = {name: value.contiguous().clone() for name, value in packed.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    dense.config.save_pretrained(folder)
    compressor.update_config(folder)
    return model


def weights_only(model):
    for layer in model.modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            scheme.input_activations = None
    return model


@pytest.mark.parametrize(
    "preset",
    ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8A16", "MXFP4", "MXFP4A16", "NVFP4", "NVFP4A16"],
)
def test_presets(judge, tiny, tokens, tmp_path, preset):
    dense = tiny()
    judge.right(NAME, preset, dense, write(tmp_path, dense, {preset: ["Linear"]}, tokens))


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM"])
def test_int4_presets(judge, tiny, tokens, tmp_path, preset):
    dense = tiny(dtype=torch.bfloat16)
    judge.right(NAME, preset, dense, write(tmp_path, dense, {preset: ["Linear"]}, tokens))


@pytest.mark.parametrize(
    ("scheme", "weights"),
    [
        ("INT4 by 32", {"group_size": 32}),
        ("INT4 by row, asymmetric", {"strategy": "channel", "symmetric": False}),
    ],
)
def test_other_int4_groups(judge, tiny, tokens, tmp_path, scheme, weights):
    dense = tiny(dtype=torch.float16)
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}}
    judge.right(NAME, scheme, dense, write(tmp_path, dense, groups, tokens))


def test_mxfp8_whose_scales_for_x_step_up_sooner_than_any_rule_of_ours(
    judge, tiny, tokens, tmp_path
):
    dense = tiny()
    theirs = weights_only(write(tmp_path, dense, {"MXFP8": ["Linear"]}, tokens))
    judge.right(NAME, "MXFP8", dense, theirs, runs_q=False)


def test_a_mixture(judge, tiny, tokens, tmp_path):
    dense = tiny()
    groups = {"FP8_DYNAMIC": ["re:.*self_attn.*_proj$"], "NVFP4": [r"re:.*(?<=mlp\.)\w+_proj$"]}
    judge.right(NAME, "FP8_DYNAMIC and NVFP4", dense, write(tmp_path, dense, groups, tokens))


def test_a_q_that_the_server_lacks(judge, cli, tiny, tokens, tmp_path):
    dense = tiny()
    theirs = weights_only(write(tmp_path, dense, {"MXFP4XFP8": ["Linear"]}, tokens))
    assert "--activation" in cli("load", tmp_path, fails=True)
    judge.right(NAME, "MXFP4XFP8", dense, theirs, runs_q=False, flags=["--activation", "none"])


@pytest.mark.parametrize(
    ("preset", "cause"), [("W8A16", "int8"), ("W8A8", "int8"), ("MXFP6A16", "float6")]
)
def test_other_formats(judge, tiny, tokens, tmp_path, preset, cause):
    write(tmp_path, tiny(), {preset: ["Linear"]}, tokens)
    judge.refused(NAME, preset, cause)


def rotation(*steps):
    from compressed_tensors.transform import TransformConfig

    apply = [
        {"targets": [f"re:.*{layer}$"], "location": at, "inverse": i > 0}
        for i, (layer, at) in enumerate(steps)
    ]
    return TransformConfig(
        config_groups={"R": {"type": "hadamard", "head_dim": 32, "apply": apply}}
    )


def test_a_folded_rotation(judge, tiny, tokens, tmp_path):
    dense, folded = tiny(), rotation(("v_proj", "weight_output"), ("o_proj", "weight_input"))
    theirs = write(tmp_path, dense, {"NVFP4A16": ["Linear"]}, tokens, folded)
    judge.right(NAME, "NVFP4A16, folded rotation", dense, theirs)


def test_an_online_rotation(judge, tiny, tokens, tmp_path):
    online = rotation(("down_proj", "input"), ("down_proj", "weight_input"))
    write(tmp_path, tiny(), {"NVFP4A16": ["Linear"]}, tokens, online)
    judge.refused(NAME, "NVFP4A16, online rotation", "rotation")
