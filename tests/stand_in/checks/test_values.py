"""Operators on "cuda" give the CPU's values, and torch's real CUDA checks still fire."""

import ctypes

import torch
import torch.nn.functional as F
from mistakes import raises, segfaults
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

aten = torch.ops.aten


def same_as_cpu(function, *inputs, **tolerance):
    expected = function(*(x.clone() for x in inputs))
    assert_close(function(*(x.cuda() for x in inputs)), expected, check_device=False, **tolerance)


def with_gradients(function):
    def run(*inputs):
        output = function(*(x.requires_grad_() for x in inputs))
        weights = torch.linspace(-1, 1, output.numel()).view(output.shape).to(output)
        return [x.float().cpu() for x in (output, *torch.autograd.grad(output, inputs, weights))]

    return run


def test_views_in_place_and_out():
    def run(x):
        x.t()[1:3].mul_(2)
        out = x.new_empty(0)
        torch.add(x[::2], x[1::2], out=out)
        return x, out, torch.cat([x, x.flip(0)]).half(), x.sort(1), x.sum().item(), x.prod(0)

    same_as_cpu(run, torch.randn(6, 5))


def test_factories_and_copies():
    assert torch.arange(5, device="cuda").tolist() == [0, 1, 2, 3, 4]
    assert torch.eye(3, device="cuda").sum().item() == 3
    assert torch.empty(1 << 20, device="cuda").isnan().all()
    x, pinned = torch.randn(4, 6), torch.empty(6, 4, dtype=torch.float64).pin_memory()
    pinned.copy_(x.cuda().t(), non_blocking=True)
    torch.cuda.synchronize()
    assert pinned.is_pinned() and torch.equal(pinned, x.t().double())


def test_sizes_that_depend_on_values():
    same_as_cpu(
        lambda x: (x.nonzero(), x[x > 2], x.unique(), x.repeat_interleave(x)),
        torch.randint(5, (20,)),
    )


def test_random_state():
    torch.manual_seed(1)
    first, state = torch.randn(8, device="cuda"), torch.cuda.get_rng_state()
    second = F.dropout(torch.ones(64, device="cuda"))
    torch.cuda.set_rng_state(state)
    assert torch.equal(second, F.dropout(torch.ones(64, device="cuda")))
    assert not torch.equal(first, torch.randn(8, device="cuda"))
    torch.manual_seed(1)
    assert torch.equal(first, torch.randn(8, device="cuda"))


def test_autograd_thread_and_rms_norm():
    same_as_cpu(
        with_gradients(lambda x, w: F.rms_norm(x, [16], w, 1e-6)),
        torch.randn(3, 4, 16),
        torch.randn(16),
    )


def test_products_with_out_dtype():
    a, b, total = (
        torch.randn(8, 16).bfloat16(),
        torch.randn(16, 8).bfloat16(),
        torch.ones(8, 8, device="cuda"),
    )
    assert_close(torch.mm(a.cuda(), b.cuda(), out_dtype=torch.float32).cpu(), a.float() @ b.float())
    torch.addmm(total, a.cuda(), b.cuda(), out_dtype=torch.float32, out=total)
    assert_close(total.cpu(), 1 + a.float() @ b.float())


def test_fp8_through_cublaslt():
    a, b = torch.randn(16, 32).to(torch.float8_e5m2), torch.randn(48, 32).to(torch.float8_e4m3fn)
    scales, bias = [torch.tensor(s, device="cuda") for s in (0.5, 3.0)], torch.randn(48).bfloat16()
    expected = 1.5 * a.float() @ b.float().t()
    assert_close(
        torch._scaled_mm(a.cuda(), b.cuda().t(), *scales, out_dtype=torch.float32).cpu(), expected
    )
    biased = torch._scaled_mm(
        a.cuda(), b.cuda().t(), *scales, bias=bias.cuda(), out_dtype=torch.bfloat16
    )
    assert_close(biased.cpu(), (expected + bias).bfloat16())


def fused_attention(backend, kv_heads):
    def attend(q, k, v):
        with sdpa_kernel(backend if q.is_cuda else SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=kv_heads != 4)

    inputs = [torch.randn(2, heads, 40, 64).bfloat16() for heads in (4, kv_heads, kv_heads)]
    same_as_cpu(with_gradients(attend), *inputs, atol=0.03, rtol=0.02)


def test_flash_attention():
    fused_attention(SDPBackend.FLASH_ATTENTION, 2)


def test_efficient_attention():
    fused_attention(SDPBackend.EFFICIENT_ATTENTION, 4)


def test_cudnn_attention():
    fused_attention(SDPBackend.CUDNN_ATTENTION, 2)


def test_packed_flash_attention_with_window():
    offsets, token = torch.tensor([0, 7, 20], dtype=torch.int32).cuda(), torch.arange(20)
    back = token[:, None] - token
    seen = (back >= 0) & (back <= 3) & ((token[:, None] < 7) == (token < 7))
    sums = []

    def attend(q, k, v):
        if q.is_cuda:
            results = aten._flash_attention_forward(
                q,
                k,
                v,
                offsets,
                offsets,
                13,
                13,
                0.0,
                True,
                False,
                window_size_left=3,
                window_size_right=0,
            )
            sums.append(results[1].cpu())
            return results[0]
        scores = (torch.einsum("qhd,khd->hqk", q.float(), k.float()) / 4).masked_fill(
            ~seen, -torch.inf
        )
        sums.append(scores.logsumexp(2))
        return torch.einsum("hqk,khd->qhd", scores.softmax(2), v.float()).bfloat16()

    same_as_cpu(with_gradients(attend), *torch.randn(3, 20, 2, 16).bfloat16(), atol=0.03, rtol=0.02)
    assert_close(*sums)


def test_real_cuda_checks_fire():
    x, q = torch.ones(4, 4, device="cuda"), torch.ones(1, 8, 2, 16, device="cuda")
    raises("same device", lambda: x + torch.ones(4, 4))
    raises("not implemented for 'Long'", lambda: x.long() @ x.long())
    raises(
        "fp16 and bf16",
        lambda: aten._flash_attention_forward(q, q, q, None, None, 8, 8, 0.0, True, False),
    )
    raises("out of memory", lambda: torch.empty(100 << 30, dtype=torch.uint8, device="cuda"))


def test_host_cannot_read_device_memory():
    x = torch.ones(4, device="cuda")
    assert segfaults(lambda: ctypes.string_at(x.data_ptr(), 4))
