import pytest
import torch

from paceline.kernels.attention import PackedAttention
from paceline.kernels.flash_attention import choose_attention
from tests.support import oracle

pytestmark = pytest.mark.gpu

LENGTHS, PARENTS = [5, 40, 9, 1, 70, 3], {2: 1, 3: 1, 4: 1}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("window", [None, 12])
def test_a_document_sees_its_parent_and_no_sibling(device, dtype, tolerance, window):
    torch.manual_seed(0)
    inputs = [torch.randn(sum(LENGTHS), heads, 64).to(dtype) for heads in (4, 2, 2, 4)]
    ours = [x.to(device, copy=True).requires_grad_() for x in inputs[:3]]
    exact = [x.double().requires_grad_() for x in inputs[:3]]
    result = PackedAttention(LENGTHS, device, PARENTS, choose_attention(device, dtype, (4, 2, 64)))(
        *ours, window
    )
    result.backward(inputs[3].to(device))

    rows, parts = torch.arange(sum(LENGTHS)).split(LENGTHS), []
    for number, own in enumerate(rows):
        seen = torch.cat([rows[PARENTS[number]], own]) if number in PARENTS else own
        q, k, v = (x[seen].repeat_interleave(4 // x.shape[1], 1) for x in exact)
        ago = torch.arange(len(seen))[:, None] - torch.arange(len(seen))
        scores = torch.einsum("ihd,jhd->hij", q / 8, k)
        weights = scores.where((ago >= 0) & (ago < (window or 999)), -torch.inf).softmax(2)
        parts.append(torch.einsum("hij,jhd->ihd", weights, v)[-len(own) :])
    (expected := torch.cat(parts)).backward(inputs[3].double())
    pairs = [(result, expected), *((x.grad, y.grad) for x, y in zip(ours, exact, strict=True))]
    assert max(oracle.error(*each) for each in pairs) < tolerance
