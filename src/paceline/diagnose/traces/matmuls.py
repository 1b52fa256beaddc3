"""Find the matmuls and convolutions that miss the tensor cores, by their kernels' names."""

import re
from dataclasses import dataclass

import numpy as np

from paceline.diagnose.traces.details import Detail
from paceline.diagnose.traces.events import Kind
from paceline.diagnose.traces.work import Work

# cuBLAS, cuDNN and CUTLASS name the instruction, and rocBLAS its matrix instruction's shape.
_SCALAR = r"(?i)[sdh]gemm|[sh]cudnn|simt|ffma|convolve_sgemm|[dw]grad_(?:alg\d_)?engine|^Cijk_"
_TENSOR = r"[shi]884|1688|16816|tensorop|wmma|gmma|_MI\d+x|tf32"
_MISALIGNED = r"tensorop.*align[12]\b|wmma.*align[12]\b"
_WITHOUT_TENSOR_CORES = re.compile(r"\b(?:[KMP]\d{1,3}0?|GTX|TITAN Xp?)\b")


@dataclass(frozen=True)
class Misses:
    scalar_us: float
    misaligned_us: float
    kernel: str
    """The one that takes longest."""
    inputs: Detail
    """Those that take longest, if shapes were recorded."""


def tensor_core_misses(work: Work) -> Misses | None:
    trace, kernels = work.trace, work.compute
    if not work.is_on_gpu or _WITHOUT_TENSOR_CORES.search(trace.device):
        return None
    scalar = kernels[(trace.named(_SCALAR) & ~trace.named(_TENSOR))[kernels]]
    misaligned = kernels[trace.named(_MISALIGNED)[kernels]]
    if not len(both := np.union1d(scalar, misaligned)):
        return None
    callers = work.around(
        work.launch_times(both), trace.named(r"^aten::", Kind.HOST) & (trace.detail > 0)
    )
    details = np.where(callers >= 0, trace.detail[callers], 0)
    by_inputs = np.bincount(details, work.lengths(both) * (details > 0))
    times, inputs = work.time_by_name(both), trace.details[by_inputs.argmax()]
    scalar_us, misaligned_us = (float(work.lengths(each).sum()) for each in (scalar, misaligned))
    return Misses(scalar_us, misaligned_us, max(times, key=times.__getitem__), inputs)
