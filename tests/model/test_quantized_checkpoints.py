"""Published quantized weights load as the libraries that wrote them dequantize them."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import api
from paceline.model.weight_files import WeightFiles
from paceline.spec.model.source import locate_model
from tests.support import oracle
from tests.support.examples import write_chats
from tests.support.families import ROWS
from tests.support.generation import assert_follows, engine_for, flat, prompts, reference
from tests.support.models import edit_config
from tests.support.training import train

WIDE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}


def republished(folder, into, tensors, config):
    shutil.copytree(folder, into)
    tensors = {name: each.contiguous().clone() for name, each in tensors.items()}
    save_file(tensors, into / "model.safetensors", {"format": "pt"})
    edit_config(into, quantization_config=config)
    return into


def assert_reads(folder, expected, tolerance=1e-6):
    """Whole, and a few rows from the middle, as a shard reads them."""
    files = WeightFiles(locate_model(str(folder), weights=True))
    files.require_complete()
    assert any(map(files.stored.is_quantized, expected))
    for name, tensor in expected.items():
        rows = slice(1, len(tensor) * 3 // 4)
        assert oracle.error(files.stored.read(name), tensor) <= tolerance
        assert oracle.error(files.stored.read(name, rows), tensor[rows]) <= tolerance


def block_fp8(folder, into):
    """In blocks that do not divide the matrices. Also gives the values that it stands for."""
    tensors = load_file(folder / "model.safetensors")
    values = dict(tensors)
    for name in [each for each in tensors if each.endswith("_proj.weight")]:
        rows, columns = tensors[name].shape
        scales = (torch.rand(-(-rows // 24), -(-columns // 40)) + 1) / 800
        spread = scales.repeat_interleave(24, 0).repeat_interleave(40, 1)[:rows, :columns]
        tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"], values[name] = scales, tensors[name].float() * spread
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [24, 40]}
    return republished(folder, into, tensors, config), values


@pytest.mark.parametrize("family", ["llama", "olmo"])
def test_block_fp8_trains_serves_and_exports_as_its_values(tiny, tmp_path, family):
    folder, values = block_fp8(tiny(family), tmp_path / "fp8")
    plain = republished(tiny(family), tmp_path / "plain", values, ...)
    assert_reads(folder, values)
    sampling = api.Sampling(max_tokens=5, ignore_eos=True)
    assert_follows(reference(plain), flat(engine_for(folder).generate(prompts(9), sampling)))
    data = write_chats(tmp_path / "chats.jsonl")
    runs = [train(x, data, tmp_path / f"{x.name}-run", training__steps=2) for x in (folder, plain)]
    oracle.assert_equal(*(oracle.load(each.model_dir).state_dict() for each in runs), 0)


def test_block_fp8_as_transformers_writes_it(tiny, tmp_path):
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config, tensors = FineGrainedFP8Config(), load_file(tiny(**WIDE) / "model.safetensors")
    quantize = Fp8Quantize(type("Quantizer", (), {"quantization_config": config}))
    for name in [each for each in tensors if each.endswith("_proj.weight")]:
        tensors |= quantize.convert({name: [tensors[name]]})
    folder = republished(tiny(**WIDE), tmp_path / "fp8", tensors, config.to_dict())
    theirs = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    assert_reads(folder, theirs.state_dict())


def test_the_mxfp4_experts_of_gpt_oss(tiny, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = tiny(ROWS["gpt-oss"][0], **ROWS["gpt-oss"][1])
    tensors = load_file(source / "model.safetensors")
    values = dict(tensors)
    for name in [each for each in tensors if each.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    folder = republished(source, tmp_path / "mxfp4", tensors, {"quant_method": "mxfp4"})
    assert_reads(folder, values, 0)
    plain = reference(republished(source, tmp_path / "plain", values, ...))
    sampling = api.Sampling(max_tokens=5, ignore_eos=True)
    assert_follows(plain, flat(engine_for(folder).generate(prompts(9), sampling)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_BLOCK", "NVFP4A16", "MXFP4A16"]
)
def test_compressed_tensors(tiny, tmp_path, scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model, folder = oracle.load(tiny(**WIDE)), shutil.copytree(tiny(**WIDE), tmp_path / "model")
    names = [*model.state_dict()]
    groups = {scheme: ["Linear"]}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, each in model.named_parameters():
        if name.endswith("_scale"):
            scales = 2.0 ** torch.randint(-7, -4, each.shape)
            each.data = (scales * 8 if "global" in name else scales).to(each.dtype)
        elif name.endswith("zero_point") and "ASYM" in scheme:
            each.data = torch.randint(-3, 3, each.shape).to(each.dtype)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(
        {x: y.contiguous() for x, y in model.state_dict().items()}, folder / "model.safetensors"
    )
    compressor.update_config(folder)
    compressor.decompress_model(model)
    assert_reads(folder, {name: model.state_dict()[name] for name in names})


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_8bit": True},
    ],
    ids=["nf4", "fp4", "int8"],
)
def test_bitsandbytes(tiny, tmp_path, options):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    model = AutoModelForCausalLM.from_pretrained(
        tiny(), dtype=torch.float32, quantization_config=BitsAndBytesConfig(**options)
    )
    model.save_pretrained(tmp_path)
    assert_reads(tmp_path, model.dequantize(torch.float32).state_dict(), 1e-5)


def test_a_method_that_is_not_known_and_lost_scales_are_named(tiny, tmp_path):
    folder, _ = block_fp8(tiny(), tmp_path / "fp8")
    tensors, lost = load_file(folder / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    del tensors[f"{lost}_scale_inv"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(api.UserError, match=f"{lost} .* has no scales"):
        engine_for(folder)
    edit_config(folder, quantization_config={"quant_method": "awq"})
    with pytest.raises(api.UserError, match="quant_method = 'awq'"):
        engine_for(folder)
