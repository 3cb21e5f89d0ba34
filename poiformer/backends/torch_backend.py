"""The `Backend` protocol in torch. No operation synchronizes with the device, so a CUDA graph can record them all."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from poiformer.utils.arrays import Array

abs = torch.abs
exp = torch.exp
log = torch.log
sin = torch.sin
tanh = torch.tanh
relu = torch.relu


def to_device(array: Array, device: str | torch.device = "cpu") -> Tensor:
    """Convert `array` to a tensor on `device`. On the CPU the two share their memory."""
    return torch.from_numpy(array).to(device)


def as_index(values: Tensor) -> Tensor:
    return values.long()


def as_float(values: Tensor) -> Tensor:
    return values.float()


def where(condition: Tensor, if_true: Tensor | float, if_false: Tensor | float) -> Tensor:
    return torch.where(condition, if_true, if_false)


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return torch.concat(tuple(tensors), axis)


def stack(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return torch.stack(tuple(tensors), axis)


def take(values: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    # Selecting contiguous rows is faster than selecting along another axis.
    return values.movedim(axis, 0).contiguous().index_select(0, indices).movedim(0, axis)


def arange(length: int, like: Tensor) -> Tensor:
    return torch.arange(length, dtype=like.dtype, device=like.device)


def gather_columns(rows: Tensor, columns: Tensor) -> Tensor:
    return rows.gather(1, columns[:, None])[:, 0]


def scatter(values: Tensor, indices: Tensor, length: int, fill_value: float) -> Tensor:
    return values.new_full((length,), fill_value).scatter(0, indices.long(), values)


def find_segment_ends(segment_ids: Tensor) -> Tensor:
    return torch.searchsorted(segment_ids, segment_ids, side="right") - 1


def softmax(values: Tensor) -> Tensor:
    return values.softmax(dim=-1)


def log_softmax(values: Tensor) -> Tensor:
    return values.log_softmax(dim=-1)


def layer_norm(values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.nn.functional.layer_norm(values, weight.shape, weight, bias)


def add_relu(pair_values: Tensor, stay_values: Tensor, pair_stay: Tensor) -> Tensor:
    return pair_values.add_(stay_values.index_select(0, pair_stay)).relu_()


def sum_by_stay(pair_values: Tensor, pair_weights: Tensor, pair_stay: Tensor, stay_count: int) -> Tensor:
    sums = pair_values.new_zeros((stay_count, pair_values.shape[1]))
    return sums.index_add(0, pair_stay, pair_values * pair_weights[:, None])


def attend(biases: Tensor, queries: Tensor, keys: Tensor, values: Tensor, query_stay: Tensor) -> Tensor:
    weights = (biases + queries[:, :, None] + keys.index_select(1, query_stay)).sigmoid()
    # With the queries on the last axis, this is faster than a batched product of such small matrices.
    spot_weights = weights.permute(2, 0, 1).contiguous()  # (spots, heads, n)
    spot_values = take(values.permute(1, 2, 0), query_stay, axis=2).contiguous()  # (spots, width, n)
    terms = (weight[:, None] * value for weight, value in zip(spot_weights, spot_values, strict=True))
    sums: Tensor = reduce(torch.add, terms)
    return sums.flatten(0, 1)
