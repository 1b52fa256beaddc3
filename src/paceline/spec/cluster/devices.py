"""The machines that a job runs on. The descriptions are the source of docs/settings.md."""

from typing import Annotated, Literal

import tomli_w
from pydantic import Field

from paceline.spec.cluster.layout import MAX_DEVICES
from paceline.spec.settings.sections import Section

FORMAT = 1

Positive = Annotated[float, Field(ge=1e-9, le=1e9)]
Count = Annotated[int, Field(ge=1, le=MAX_DEVICES)]


class Device(Section):
    name: str
    """If this names a device in the catalogue, that supplies whatever the file leaves out."""
    kind: Literal["gpu", "cpu", "other"] = "gpu"
    """Paceline can plan for `other` devices, but not train on them."""
    architecture: Annotated[str, Field(pattern=r"^(sm_\d{2,3}|gfx[\da-f]{3,4})$")] | None = None
    """Such as `sm_90` or `gfx942`, which says what kernels `profile --cluster` finds there."""
    fp32_tflops: Positive | None = None
    """The peak rate of dense matmuls in fp32."""
    bf16_tflops: Positive | None = None
    """The same in 16 bits. Datasheets often lead with twice this, for sparse matrices."""
    fp8_tflops: Positive | None = None
    """The same in 8 bits."""
    sustained: Positive = 0.75
    """The share of the peak that the best matmul keeps up for minutes."""
    attention_share: Positive | None = None
    """Attention's rate, as a share of the best matmul's. By default, the fitted figure."""
    has_ampere_cores: bool = False
    """Whether FlashAttention-2 suits it. Later devices need kernels of their own."""
    processors: Count = 128
    """The multiprocessors or cores that share a matmul's tiles."""
    memory_gib: Positive
    """What the driver reports; for a CPU worker, its share of the machine's."""
    memory_gb_per_s: Positive
    """The peak bandwidth of that memory."""
    taken_gib: Annotated[float, Field(ge=0)] | None = None
    """What the driver and libraries take of it. By default, the fitted figure."""
    launch_us: Positive | None = None
    """The host's time to start one operator. By default, the fitted figure."""


class Link(Section):
    gb_per_s: Positive
    """Gigabytes a second, for each device and in each direction."""
    latency_us: Positive | None = None
    """For one hop. By default, the fitted figure."""
    measured: bool = False
    """Whether collectives reach `gb_per_s`. If not, it is the wire's rate, which they do not."""


class Cluster(Section):
    devices: Count = 1
    """How many devices the job may have."""
    per_node: Count = 8
    """Devices in one machine."""
    per_domain: Count | None = None
    """Devices that `node_link` joins, if that is more than one machine's, as in an NVL72 rack."""
    price_per_hour: Annotated[float, Field(ge=0)] | None = None
    """Of one device, in any currency."""
    time_factor: Positive = 1.0
    """Predicted step times are multiplied by this. `probe --from RUN` sets it."""
    memory_factor: Positive = 1.0
    """The same for memory."""
    bad_nodes: list[str] | None = None
    """The hosts on which `probe` found a slow device or link."""
    device: Device
    """A table, or only a name."""
    node_link: Link
    """Between the devices of a machine."""
    network: Link
    """Between machines."""

    @property
    def domain(self) -> int:
        return self.per_domain or self.per_node

    def with_devices(self, devices: int) -> "Cluster":
        return self.model_copy(update={"devices": devices})

    def to_toml(self) -> str:
        left_open = {"devices"} - self.model_fields_set
        values = self.model_dump(exclude_none=True, exclude=left_open)
        return tomli_w.dumps({"format": FORMAT} | values)
