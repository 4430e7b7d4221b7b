"""CUDA's own operators for CPU tensors: what each demands, what it returns, and where it rounds."""

import math
from functools import partial

import torch


def _runs(q, k, query_offsets, key_offsets, most_queries, most_keys, causal, scale, window):
    """Each run's queries, its keys, and its scores as [heads, queries, keys]. Queries align with the last keys."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert (query_offsets[-1], key_offsets[-1]) == (len(q), len(k))
    assert (most_queries, most_keys) == (query_offsets.diff().max(), key_offsets.diff().max())
    left, right = (math.inf if side is None or side < 0 else side for side in window)
    for n in range(len(query_offsets) - 1):
        rows, keys = slice(*query_offsets[n : n + 2]), slice(*key_offsets[n : n + 2])
        scores = torch.einsum("qhd,khd->hqk", q[rows], k[keys]) * scale
        back = torch.arange(scores.shape[2] - scores.shape[1], scores.shape[2])[:, None] - torch.arange(scores.shape[2])
        yield rows, keys, scores.masked_fill((back > left) | (-back > (0 if causal else right)), -torch.inf)


def _widened(q, k, v):
    return q.float(), *(part.float().repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))


def _settings(q, scale=None, window_size_left=None, window_size_right=None, **others):
    assert not any(value is not None for value in others.values()), others
    return scale or q.shape[-1] ** -0.5, (window_size_left, window_size_right)


def flash_forward(q, k, v, *arguments, **options):
    (*lengths, dropout, causal, _), dtype = arguments, q.dtype
    assert not dropout
    q, k, v = _widened(q, k, v)
    parts = list(_runs(q, k, *lengths, causal, *_settings(q, **options)))
    weights = [(scores.softmax(2).to(dtype).float(), v[keys]) for _, keys, scores in parts]
    output = torch.cat([torch.einsum("hqk,khd->qhd", *pair) for pair in weights]).to(dtype)
    return output, torch.cat([scores.logsumexp(2) for *_, scores in parts], 1), *(torch.empty(0) for _ in range(3))


def flash_backward(grad, q, k, v, output, log_sum, *arguments, **options):
    """The paper's algorithm, which makes the weights from the log-sum-exp that it is given."""
    (*lengths, _, causal, _, _), key_heads, dtype = arguments, k.shape[1], q.dtype
    assert log_sum.shape == (q.shape[1], len(q))
    assert log_sum.is_contiguous()
    (q, k, v), grad, (scale, window) = _widened(q, k, v), grad.float(), _settings(q, **options)
    grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
    for rows, keys, scores in _runs(q, k, *lengths, causal, scale, window):
        weights, mean = (scores - log_sum[:, rows, None]).exp(), (grad[rows] * output[rows]).sum(2).T[..., None]
        grad_scores = (weights * (torch.einsum("qhd,khd->hqk", grad[rows], v[keys]) - mean)).to(dtype).float() * scale
        grad_q[rows] = torch.einsum("hqk,khd->qhd", grad_scores, k[keys])
        grad_k[keys] = torch.einsum("hqk,qhd->khd", grad_scores, q[rows])
        grad_v[keys] = torch.einsum("hqk,qhd->khd", weights.to(dtype).float(), grad[rows])
    return grad_q.to(dtype), *(part.unflatten(1, (key_heads, -1)).sum(2).to(dtype) for part in (grad_k, grad_v))


def efficient_forward(q, k, v, bias, with_log_sum, dropout=0.0, causal=False, *, scale=None):
    """It works in base 2, gives a row that sees nothing a log-sum-exp of 0, and pads those to 32 with infinity."""
    assert with_log_sum
    assert (dropout, causal) == (0, False)
    assert q.shape[:2] == k.shape[:2] == v.shape[:2], "it takes no grouped heads"
    assert bias is None or (bias.shape, bias.dtype) == ((*q.shape[:3], k.shape[2]), q.dtype)
    for tensor in (q, k, v, *[bias] * (bias is not None)):
        strides = [stride for stride, size in zip(tensor.stride()[:3], tensor.shape, strict=False) if size > 1]
        assert not any(stride % 8 for stride in (*strides, tensor.storage_offset())), "it is not correctly aligned"
    scores = q.float() @ k.float().mT * (scale or q.shape[-1] ** -0.5) + (0 if bias is None else bias.float())
    scores = scores * math.log2(math.e) * math.log(2)
    output = scores.softmax(-1).nan_to_num(0).to(v.dtype).float() @ v.float()
    log_sum = torch.nn.functional.pad(scores.logsumexp(-1).nan_to_num(neginf=0), (0, -q.shape[2] % 32), value=torch.inf)
    return output.to(q.dtype).transpose(1, 2).contiguous().transpose(1, 2), log_sum, torch.empty(0), torch.empty(0)


def check_call(gpu, calls, name, q):
    calls[name] += 1
    if name == "varlen" and (gpu.major < 8 or q.dtype == torch.float32 or q.shape[-1] > 256 or q.shape[-1] % 8):
        raise RuntimeError("FlashAttention needs Ampere, half precision, and heads of a multiple of 8 up to 256")


def _checked(kernel, check, q, *arguments, **options):
    check(q)
    with torch.autocast("cpu", enabled=False):
        return kernel(q, *arguments, **options)


def _float16_product(own, in_place, keys, *arguments, **options):
    """cuBLAS adds up in float32 too. Without this, most CPUs would be ten times as slow."""
    if arguments[0].dtype != torch.float16 or any(tensor.dtype != torch.float16 for tensor in arguments):
        return own.call_boxed(keys, *arguments, **options)
    result = own.call_boxed(keys, *(tensor.float() for tensor in arguments), **options)
    return arguments[0].copy_(result) if in_place else result.half()


def install(operators, check=lambda name, q: None):
    """`operators` is a library of torch's, which takes them away again when it is closed."""
    for operator, name, kernel in (
        ("_flash_attention_forward", "varlen", flash_forward),
        ("_flash_attention_backward", "varlen", flash_backward),
        ("_scaled_dot_product_efficient_attention", "efficient", efficient_forward),
    ):
        operators.impl(operator, partial(_checked, kernel, partial(check, name)), "CPU")
    for operator in ("mm", "bmm", "addmm", "addmm_"):
        product = partial(_float16_product, torch.library.get_kernel(f"aten::{operator}", "CPU"), operator[-1] == "_")
        operators.impl(operator, product, "CPU", with_keyset=True, allow_override=True)
