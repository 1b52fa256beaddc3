import sys
from types import SimpleNamespace

from paceline.health import node_report
from paceline.runtime import cpu


def test_it_gives_what_the_machine_offers(tmp_path, monkeypatch):
    """NVML is a stand-in here, for a throttled card without ECC."""

    def unsupported(*_):
        raise LookupError

    nvml = SimpleNamespace(NVMLError=LookupError, nvmlInit=lambda: None, NVML_CLOCK_SM=1)
    vars(nvml).update(
        NVML_TEMPERATURE_GPU=0, NVML_MEMORY_ERROR_TYPE_UNCORRECTED=1, NVML_VOLATILE_ECC=0
    )
    answers = {"HandleByUUID": 0, "ClockInfo": 900, "MaxClockInfo": 1980, "Temperature": 88}
    for name, answer in (answers | {"CurrentClocksThrottleReasons": 0x25}).items():
        setattr(nvml, f"nvmlDeviceGet{name}", lambda *_, answer=answer: answer)
    nvml.nvmlDeviceGetTotalEccErrors = unsupported
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    (counters := tmp_path / "mlx5_0/ports/1/counters").mkdir(parents=True)
    for name in node_report._LINK_COUNTERS:
        (counters / name).write_text("2\n")
    (tmp_path / "cpu").write_text("some avg10=41.50 avg60=1.00 avg300=0.00 total=9\n")
    monkeypatch.setattr(node_report, "_INFINIBAND", tmp_path)
    monkeypatch.setattr(node_report, "_PRESSURE", tmp_path / "cpu")

    report = node_report.node_report("GPU-0")
    assert report["cpu_pressure_pct"] == 41.5 and report["link_errors"]["mlx5_0:1"] == 8
    assert report["throttled_by"] == ["power cap", "temperature"] and report["clock_mhz"] == 900
    assert "ecc_errors" not in report


def test_workers_get_whole_cores_of_one_numa_node(tmp_path, monkeypatch):
    """The nodes have the even and the odd cores, and each core two hardware threads."""
    files = {f"node/node{n}/cpulist": ",".join(map(str, range(n, 8, 2))) for n in (0, 1)}
    files |= {f"cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
    for name, text in files.items():
        (path := tmp_path / "devices/system" / name).parent.mkdir(parents=True)
        path.write_text(text + "\n")
    monkeypatch.setattr(cpu, "_SYSTEM", tmp_path)
    cores = cpu._physical_cores(frozenset(range(8)))
    assert [cpu.adjacent_cores(cores, worker, 2) for worker in (0, 1)] == [
        {0, 2, 4, 6},
        {1, 3, 5, 7},
    ]
    assert cpu.adjacent_cores(cores, 1, 4) == {2, 6} and not cpu.adjacent_cores(cores, 0, 5)
