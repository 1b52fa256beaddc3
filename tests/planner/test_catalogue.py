import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline import api
from paceline.model.hf.loading import empty_model
from paceline.planner import catalogue
from paceline.planner.catalogue.clusters import load_cluster
from paceline.planner.cost.weights import count_parameters
from paceline.spec.errors import UserError
from paceline.spec.families import read_spec

PUBLISHED_BILLIONS = {
    "llama3-1b": 1.24,
    "llama3-3b": 3.21,
    "llama3-8b": 8.03,
    "llama3-70b": 70.6,
    "llama3-405b": 405.9,
    "qwen3-0.6b": 0.596,
    "qwen3-1.7b": 1.72,
    "qwen3-4b": 4.02,
    "qwen3-8b": 8.19,
    "qwen3-14b": 14.8,
    "qwen3-32b": 32.8,
    "qwen3-30b-a3b": 30.5,
    "qwen3-235b-a22b": 235,
    "mixtral-8x7b": 46.7,
    "mixtral-8x22b": 141,
    "deepseek-v3": 671,
    "dbrx": 132,
    "gpt-oss-20b": 20.91,
    "gpt-oss-120b": 116.83,
    "gemma3-270m": 0.268,
    "gemma4-31b": 30.7,
    "gemma4-26b-a4b": 25.2,
}
NOMINAL_BILLIONS = {"gemma4-e2b": 5.1, "gemma4-e4b": 8, "kimi-k2": 1000, "glm-4.5": 355}
NOMINAL_BILLIONS |= {"glm-4.5-air": 106, "glm-4.7-flash": 30}


@pytest.mark.parametrize("name", catalogue.names("models"))
def test_each_model_has_its_published_size(name):
    size = count_parameters(read_spec(catalogue.model_entry(name))) / 1e9
    if name in PUBLISHED_BILLIONS:
        assert size == pytest.approx(PUBLISHED_BILLIONS[name], rel=0.004)
    else:  # a name's size is rounded, and may count a vision tower and prediction heads
        named = re.search(r"-([\d.]+)b\b", name)
        assert size == pytest.approx(NOMINAL_BILLIONS.get(name) or float(named[1]), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in catalogue.names("models") if x != "dbrx"])
def test_each_model_has_exactly_the_parameters_that_transformers_builds(name):
    entry = catalogue.model_entry(name)
    spec = read_spec(entry)
    model = empty_model(entry | {"model_type": spec.family})
    assert spec.is_native and count_parameters(spec) == model.num_parameters()


@pytest.mark.parametrize(
    ("family", "error"),
    [
        ("deepseek_v3", 0),
        *[(each, 0.01) for each in ("gpt2", "gpt_neox", "gemma2", "qwen2_moe", "falcon")],
    ],
)
def test_any_config_gives_the_size_that_transformers_builds(family, error):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family)
    with torch.device("meta"):
        built = sum(p.numel() for p in AutoModelForCausalLM.from_config(config).parameters())
    assert count_parameters(read_spec(config.to_dict())) == pytest.approx(built, rel=error)


@pytest.mark.parametrize("name", catalogue.names("devices"))
def test_each_device_makes_a_cluster_that_reads_back_from_its_file(name, tmp_path):
    cluster = load_cluster(f"16x{name}")
    (tmp_path / "cluster.toml").write_text(cluster.to_toml())
    assert cluster.device.name == name and cluster.devices == 16
    assert load_cluster(tmp_path / "cluster.toml").model_dump() == cluster.model_dump()


@pytest.mark.parametrize(
    ("name", "tflops", "gib"),
    [
        ("NVIDIA A100-SXM4-40GB", 312, 39.4),
        ("a100-pcie-40gb", 312, 39.6),
        ("8 X NVIDIA GeForce RTX 4090", 165, 23.6),
        ("h200-sxm-141gb", 989, 139.8),
        ("AMD Instinct MI300X", 1300, 191.5),
        ("Trainium 2", 667, 96),
    ],
)
def test_a_device_is_found_by_the_names_that_people_use(name, tflops, gib):
    device = load_cluster(name).device
    assert (device.bf16_tflops, device.memory_gib) == (tflops, pytest.approx(gib))


def test_a_cluster_file_changes_only_what_it_gives(tmp_path):
    path = tmp_path / "site.toml"
    path.write_bytes(b'\xef\xbb\xbfdevices = 32\r\ndevice = "h100"\r\nnetwork.gb_per_s = 12.5\r\n')
    cluster = load_cluster(path)
    assert (cluster.devices, cluster.network.gb_per_s, cluster.node_link.gb_per_s) == (
        32,
        12.5,
        450,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('device = "h10"', "Did you mean h100"),
        ('device = "h100"\nnetwork.gbps = 1', "unknown key network.gbps"),
        ('device = "h100"\ndevices = 0', "devices = 0 should be greater"),
        ('device = "h100"\ndevices = true', "devices = True"),
        ('device = { name = "mine", memory_gib = 8 }', "device.memory_gb_per_s is missing"),
        ('format = 2\ndevice = "h100"', "reads format 1"),
        ("devices = 8", "the device needs a name"),
    ],
)
def test_a_bad_cluster_file_is_refused_with_its_key(tmp_path, text, message):
    (tmp_path / "site.toml").write_text(text)
    with pytest.raises(UserError, match=f"site.toml(:| has) .*{message}"):
        load_cluster(tmp_path / "site.toml")


@given(st.text("0168xXh -,_gb*", max_size=14))
def test_any_name_is_a_cluster_or_a_worded_mistake(name):
    try:
        assert load_cluster(name).devices >= 1
    except UserError as error:
        assert "device" in str(error)


@pytest.mark.parametrize(
    ("name", "tflops", "memory_gib", "memory_gb_per_s", "has_nvlink"),
    [
        ("NVIDIA GH200 480GB", 989, 96, 4000, True),
        ("NVIDIA GH200 144G HBM3e", 989, 141, 4900, True),
        ("NVIDIA H800 PCIe", 756, 80, 2000, False),
        ("NVIDIA A800 80GB PCIe", 312, 80, 1935, False),
        ("NVIDIA A100-PCIE-40GB", 312, 40, 1555, False),
    ],
)
def test_a_card_has_its_own_datasheet(name, tflops, memory_gib, memory_gb_per_s, has_nvlink):
    cluster = load_cluster(name)
    assert (cluster.device.bf16_tflops, cluster.device.memory_gb_per_s) == (tflops, memory_gb_per_s)
    assert cluster.device.memory_gib == pytest.approx(memory_gib, rel=0.02)
    assert (cluster.node_link.gb_per_s > 64) == has_nvlink


def test_a_plan_of_dpo_has_both_sides_and_the_reference():
    values = {"model.name": "llama3-8b", "parallel.cluster": "8xh100", "training.steps": 100}
    tuning, dpo = (
        api.plan(api.load_settings(None, values | {"training.objective": each})).plans[0]
        for each in ("next_token", "dpo")
    )
    assert dpo.days / tuning.days == pytest.approx(2 * 4 / 3, rel=0.1)
