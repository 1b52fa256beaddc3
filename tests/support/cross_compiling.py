"""Build every Triton kernel for a GPU that is not here, as a Llama 3 8B step would launch it.

Run as a module, with the target's name. It prints each build's spilled bytes as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from paceline.kernels.gpu import float8, glu, logits, norm, packing, paged, rope

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), []),  # which has no float8 matmuls
    "sm_90": (GPUTarget("cuda", 90, 32), [torch.float8_e4m3fn, torch.float8_e5m2]),
    "gfx942": (GPUTarget("hip", "gfx942", 64), [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]),
}


def launch_all(float8_types):
    def rows(*shape, dtype=torch.bfloat16):
        return torch.empty(8192, *shape, dtype=dtype, device="meta")

    x, each, ids = rows(4096), rows(dtype=torch.float32), rows(dtype=torch.int64)
    q, k, _ = rows(48, 128).split([32, 8, 8], 1)
    for given, residual in ((x, None), (x, x), (q, None)):
        weight = each[: given.shape[-1]]
        norm.norm_forward(given, residual, weight, 1e-5)
        for trains in (True, False):
            norm.norm_backward(given, residual, given, each, weight, trains)
    for direction in (1, -1):
        rope.turn(q, k, *[rows(64, dtype=torch.float32)] * 2, direction)
    gate, up = rows(2 * 14336).chunk(2, 1)
    for is_gelu in (False, True):
        glu.glu_forward(gate, up, is_gelu)
        glu.glu_backward(rows(14336), gate, up, is_gelu, not is_gelu)
    scores = rows(128256)
    for cap in (0.0, 30.0):
        logits.read_logits(scores, ids, 1.0, cap)
        logits.logit_gradient(scores, ids, each, each, each, 1.0, cap, scores)
    for bits in (4, 8):
        codes = rows(512 * bits, dtype=torch.uint8)
        packing.unpack_rows(codes, rows(64), each[: 1 << bits], torch.bfloat16)
    for batch in (1, 256):
        paged.decode(q[:batch], rows(16, 2, 8, 128), ids, ids[:batch], ids[:batch], 0)
    for dtype in float8_types:
        for by_row in (False, True):
            for layouts in ((True, False), (False, True), (True, True)):
                float8.to_float8(x, dtype, by_row, *layouts)


def spilled_bytes(built):
    if "amdgcn" in built.asm:
        return int(re.search(r"\.private_segment_fixed_size: +(\d+)", built.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return sum(int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("STACK", "LOCAL"))


def main(name):
    target, float8_types = TARGETS[name]
    builds, run = [], JITFunction.run

    class Driver:
        get_current_target = staticmethod(lambda: target)
        get_current_device = get_current_stream = staticmethod(lambda *_: 0)

    def build_only(self, *arguments, **options):
        built = run(self, *arguments, **options | {"warmup": True})
        builds.append([f"{self.module.rpartition('.')[2]}.{self.__name__}", spilled_bytes(built)])

    triton.runtime.driver.set_active(Driver())
    JITFunction.run = build_only
    launch_all(float8_types)
    print(json.dumps(builds))


if __name__ == "__main__":
    main(sys.argv[1])
