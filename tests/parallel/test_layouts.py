"""Every layout gives the loss and gradients of one process.

Each number of ranks is started once, and goes through all its layouts.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict

import pytest
import torch

from paceline.parallel.loss import CrossEntropy
from paceline.spec.cluster.layout import Layout
from paceline.spec.settings.sections import LoraSettings, OptimizerSettings
from tests.support import oracle
from tests.support.examples import document, unequal_documents
from tests.support.ranks import on_ranks
from tests.support.training import ALONE, Rank, Setup

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MODELS = {
    "dense": ("qwen3", {"tie_word_embeddings": True, "attention_bias": True, "pad_token_id": 200}),
    "untied": ("llama", {"mlp_bias": True, "intermediate_size": 97}),
    "windowed": ("mistral", {"sliding_window": 7, "num_hidden_layers": 7}),
    "experts": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1], "tie_word_embeddings": True}),
    "three experts": ("mixtral", {"num_local_experts": 3}),
}
# The second has one micro-batch, in which most ranks have no target, and most replicas no token.
BATCHES = [unequal_documents(), [document(37, prompt=34)], unequal_documents(1)[:5]]


@dataclasses.dataclass(frozen=True)
class Case:
    layout: str
    model: str = "dense"
    lora_rank: int = 0
    options: tuple = ()
    node_size: int | None = None

    def __str__(self):
        options = (f"{key}={value}" for key, value in self.options)
        return " ".join([self.layout, self.model, *["lora"] * bool(self.lora_rank), *options])


def case(layout, model="dense", lora_rank=0, node_size=None, **options):
    return Case(layout, model, lora_rank, tuple(options.items()), node_size)


DIMENSIONS = ("dp", "fsdp", "tp", "pp", "cp")
PAIRS = [f"{one}=2,{two}=2" for one, two in itertools.combinations(DIMENSIONS, 2)]
CASES = [
    *(case(f"{name}=2") for name in DIMENSIONS),
    *(case(f"{name}=2", "untied", lora_rank=3) for name in DIMENSIONS),
    *(case(f"{name}=2,ep=2", "experts") for name in ("dp", "fsdp", "tp", "cp")),
    *(case(f"{name}=2", "experts") for name in ("tp", "pp")),
    case("fsdp=2", "untied", reshard_after_forward=False),
    case("fsdp=2", "untied", prefetch=0),
    case("fsdp=2,ep=2", "experts", prefetch=3),
    case("tp=2", sequence_parallel=False),
    case("tp=2,ep=2", "experts", sequence_parallel=False),
    case("pp=2", schedule="interleaved"),
    case("pp=2", schedule="zero_bubble"),
    case("pp=2", "windowed", schedule="zero_bubble", stages_per_rank=3),
    case("pp=2", lora_rank=3, schedule="interleaved"),
    *map(case, PAIRS),
    *(case(f"{name}=4", "untied") for name in ("tp", "pp", "cp")),
    case("tp=4", lora_rank=3),
    case("cp=4", "windowed"),
    case("pp=4", "windowed", schedule="interleaved"),
    case("pp=4", schedule="zero_bubble"),
    case("pp=2,fsdp=2", schedule="zero_bubble"),
    case("pp=2,fsdp=2", lora_rank=3, schedule="interleaved"),
    case("pp=2,tp=2", "untied", sequence_parallel=False, schedule="zero_bubble"),
    *(case(f"fsdp=4,ep={ep}", "experts") for ep in (1, 2, 4)),
    case("fsdp=4", "three experts"),
    case("dp=4,ep=2", "experts"),
    case("dp=2,fsdp=2,ep=4", "experts", lora_rank=3),
    case("tp=2,cp=2,ep=4", "experts"),
    case("pp=2,dp=2,ep=2", "experts", schedule="zero_bubble"),
    case("fsdp=4", "untied", node_size=2, secondary_shards=True),
    case("fsdp=2,tp=2,pp=2", schedule="zero_bubble"),
    case("dp=2,fsdp=2,tp=2", "untied"),
    case("tp=2,pp=2,cp=2", lora_rank=3, schedule="interleaved"),
    case("fsdp=2,tp=2,pp=2,ep=2", "experts", schedule="interleaved"),
    case("dp=2,tp=2,cp=2,ep=4", "experts"),
    case("fsdp=2,pp=2,cp=2,ep=4", "experts", schedule="zero_bubble"),
    case("fsdp=4,tp=2", node_size=4, secondary_shards=True),
]


def exercise(world, setup):
    """Gradients, two updates, a held-out loss between them, and gradients again."""
    rank = Rank(world, setup)
    seen = {"first": rank.gradients(BATCHES[0]), "sparse": rank.gradients(BATCHES[1])}
    steps = [rank.step(BATCHES[0])]
    batch = rank.batcher(BATCHES[2])
    seen["held out"] = rank.model.forward(batch, CrossEntropy(batch)).loss.item()
    steps.append(rank.step(BATCHES[2]))
    seen |= {"routing": [step.metrics for step in steps], "later": rank.gradients(BATCHES[0])}
    copies = rank.model.weights(copies=True)
    return seen | {"copies": {(p.name, p.region): hash(v.numpy().tobytes()) for p, v in copies}}


def exercise_all(world, jobs):
    return [
        exercise(dataclasses.replace(world, node_size=node_size or world.size), setup)
        for setup, node_size in jobs
    ]


@pytest.fixture(scope="module")
def setup_of(tiny):
    def setup(model, lora_rank, **parallel):
        family, config = MODELS[model]
        return Setup(
            tiny(family, **config),
            LoraSettings(rank=lora_rank),
            # With a tiny epsilon, Adam would blow rounding up wherever a gradient is near zero.
            optimizer=OptimizerSettings(eps=1e-3, clip_norm=0.5),
            parallel=parallel,
            balance_weight=0.5 if "experts" in model else 0.0,
        )

    return setup


@pytest.fixture(scope="module")
def alone(setup_of):
    return functools.cache(
        lambda *key: exercise(ALONE, dataclasses.replace(setup_of(*key), budget=999))
    )


@pytest.fixture(scope="module")
def together(setup_of):
    @functools.cache
    def results(size):
        cases = [each for each in CASES if Layout.parse(each.layout).devices == size]
        jobs = [
            (
                setup_of(each.model, each.lora_rank, layout=each.layout, **dict(each.options)),
                each.node_size,
            )
            for each in cases
        ]
        return dict(zip(cases, zip(*on_ranks(size, exercise_all, jobs), strict=True), strict=True))

    return lambda each: results(Layout.parse(each.layout).devices)[each]


@pytest.mark.parametrize(
    "each",
    [
        pytest.param(c, marks=[pytest.mark.slow] * (Layout.parse(c.layout).devices > 2))
        for c in CASES
    ],
    ids=str,
)
def test_a_layout_equals_one_process(each, alone, together):
    expected, ranks = alone(each.model, each.lora_rank), together(each)
    for moment in ("first", "sparse", "later"):
        oracle.assert_equal(ranks[0][moment][2], expected[moment][2])
    copies = defaultdict(set)
    for rank in ranks:
        for moment in ("first", "sparse", "later"):
            assert rank[moment][:2] == pytest.approx(expected[moment][:2], rel=1e-5)
        assert rank["held out"] == pytest.approx(expected["held out"], rel=1e-5)
        for routing, reference in zip(rank["routing"], expected["routing"], strict=True):
            assert routing == {
                key: pytest.approx(value, rel=1e-5) for key, value in reference.items()
            }
        for place, digest in rank["copies"].items():
            copies[place].add(digest)
    assert all(len(digests) == 1 for digests in copies.values()), "replicas have drifted apart"


@pytest.mark.parametrize("model", MODELS)
def test_one_process_equals_transformers(model, alone, setup_of):
    setup = setup_of(model, 0)
    loss, expected = oracle.gradients(oracle.load(setup.folder), BATCHES[0], setup.balance_weight)
    norm = torch.nn.utils.get_total_norm(expected.values()).item()
    *totals, gradients = alone(model, 0)["first"]
    assert totals == pytest.approx([loss, norm], rel=1e-5)
    oracle.assert_equal(gradients, expected)
