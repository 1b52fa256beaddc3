import pytest

# The interpreter's bf16 is wrong, so fp16 stands for 16 bits there.
WAYS = {
    False: ["cpu float32", "reference float32", "triton float32", "triton float16"],
    True: ["triton bfloat16", "triton float32"],
}


def pytest_generate_tests(metafunc):
    if "way" in metafunc.fixturenames:
        metafunc.parametrize("way", WAYS[metafunc.config.getoption("--gpu")])


@pytest.fixture
def dtype(way, device, monkeypatch):
    """Runs the test on each version of the kernels."""
    # Not at the top, where they would import Triton before its interpreter has been turned on.
    import torch

    from paceline.kernels.dispatch import Kernel
    from tests.support.kernels import interpret

    version, name = way.split()
    torch.manual_seed(0)
    if version == "reference":
        monkeypatch.setattr(Kernel, "__call__", lambda self, *given: self.reference(*given))
    elif version == "triton" and device.type == "cpu":
        pytest.importorskip("triton")
        interpret(monkeypatch.setattr)
    return getattr(torch, name)
