"""The `Backend` protocol in NumPy. Operations that would take NumPy several passes over short rows are kernels."""

import numpy as np

from poiformer.utils.arrays import Array, Floats, Ints
from poiformer.utils.jit import kernel

_LAYER_NORM_EPSILON = np.float32(1e-5)  # torch's default
_MAX_EXPONENT = np.float32(40)  # keeps the products of `attend` clear of subnormal numbers, which are slow

abs = np.abs
exp = np.exp
log = np.log
sin = np.sin
tanh = np.tanh
where = np.where
concat = np.concat
stack = np.stack


def relu(values: Floats) -> Floats:
    return np.maximum(values, 0)


def as_index(values: Array) -> Ints:
    return values.astype(np.intp)


def as_float(values: Array) -> Floats:
    return values.astype(np.float32, copy=False)


def take(values: Array, indices: Ints, axis: int = 0) -> Array:
    return values.take(indices, axis, mode="clip")  # the fastest mode


def arange(length: int, like: Ints) -> Ints:
    return np.arange(length, dtype=like.dtype)


def gather_columns(rows: Array, columns: Ints) -> Array:
    return take(rows.reshape(-1), np.arange(0, rows.size, rows.shape[1]) + columns)


def scatter(values: Array, indices: Ints, length: int, fill_value: float) -> Array:
    result = np.full(length, fill_value, values.dtype)
    result[indices] = values
    return result


def find_segment_ends(segment_ids: Ints) -> Ints:
    return np.searchsorted(segment_ids, segment_ids, side="right") - 1


def softmax(values: Floats) -> Floats:
    result = np.exp(_subtract_max(values))
    result /= _sum_last_axis(result)
    return result


def log_softmax(values: Floats) -> Floats:
    result = _subtract_max(values)
    result -= np.log(_sum_last_axis(np.exp(result)))
    return result


def layer_norm(values: Floats, weight: Floats, bias: Floats) -> Floats:
    result = np.empty(values.shape, np.float32)
    _layer_norm_kernel(_as_rows(values), weight, bias, _as_rows(result))
    return result


def add_relu(pair_values: Floats, stay_values: Floats, pair_stay: Ints) -> Floats:
    _add_relu_kernel(pair_values, stay_values, pair_stay)
    return pair_values


def sum_by_stay(pair_values: Floats, pair_weights: Floats, pair_stay: Ints, stay_count: int) -> Floats:
    sums = np.zeros((stay_count, pair_values.shape[1]), np.float32)
    _sum_by_stay_kernel(pair_values, pair_weights, pair_stay, sums)
    return sums


def attend(biases: Floats, queries: Floats, keys: Floats, values: Floats, query_stay: Ints) -> Floats:
    # A tuple's length is a constant to the compiler, which then unrolls the loop over it and vectorizes the outer loop.
    spots = tuple(range(values.shape[1]))
    _negate_logits_kernel(biases, queries, keys, query_stay, spots)
    weights = np.exp(biases, out=biases)
    weights += 1
    values = np.ascontiguousarray(values)
    sums = np.empty((len(query_stay), len(biases), values.shape[2]), np.float32)
    _attend_kernel(np.reciprocal(weights, out=weights), values, query_stay, spots, sums)
    return sums.reshape(len(sums), -1).T


def _as_rows(values: Floats) -> Floats:
    """Flatten all axes but the last. The result is a view if `values` is contiguous."""
    return np.ascontiguousarray(values).reshape(-1, values.shape[-1])


def _sum_last_axis(values: Floats) -> Floats:
    """Return `values.sum(-1, keepdims=True)`, as a matrix-vector product."""
    return (_as_rows(values) @ np.ones(values.shape[-1], np.float32)).reshape(*values.shape[:-1], 1)


def _subtract_max(values: Floats) -> Floats:
    result = np.empty(values.shape, np.float32)
    _subtract_max_kernel(_as_rows(values), _as_rows(result))
    return result


@kernel
def _subtract_max_kernel(rows: Floats, out: Floats) -> None:
    for i in range(len(rows)):
        row_max = rows[i, 0]
        for j in range(rows.shape[1]):
            row_max = max(row_max, rows[i, j])
        for j in range(rows.shape[1]):
            out[i, j] = rows[i, j] - row_max


@kernel
def _layer_norm_kernel(rows: Floats, weight: Floats, bias: Floats, out: Floats) -> None:
    width = rows.shape[1]
    for i in range(len(rows)):
        total = np.float32(0)
        for j in range(width):
            total += rows[i, j]
        mean = total / np.float32(width)
        sum_of_squares = np.float32(0)
        for j in range(width):
            sum_of_squares += (rows[i, j] - mean) ** 2
        scale = np.float32(1) / np.sqrt(sum_of_squares / np.float32(width) + _LAYER_NORM_EPSILON)
        for j in range(width):
            out[i, j] = (rows[i, j] - mean) * scale * weight[j] + bias[j]


@kernel
def _add_relu_kernel(pair_values: Floats, stay_values: Floats, pair_stay: Ints) -> None:
    for pair in range(len(pair_values)):
        stay = np.uint32(pair_stay[pair])
        for j in range(pair_values.shape[1]):
            total = pair_values[pair, j] + stay_values[stay, j]
            pair_values[pair, j] = total if total > 0 else np.float32(0)


@kernel
def _sum_by_stay_kernel(pair_values: Floats, pair_weights: Floats, pair_stay: Ints, sums: Floats) -> None:
    for pair in range(len(pair_values)):
        stay = np.uint32(pair_stay[pair])
        weight = pair_weights[pair]
        for j in range(pair_values.shape[1]):
            sums[stay, j] += weight * pair_values[pair, j]


@kernel
def _negate_logits_kernel(
    biases: Floats, queries: Floats, keys: Floats, query_stay: Ints, spots: tuple[int, ...]
) -> None:
    for head in range(len(biases)):
        for i in range(len(query_stay)):
            stay = np.uint32(query_stay[i])
            query = queries[head, i]
            for s in range(len(spots)):
                exponent = -(biases[head, i, s] + query + keys[head, stay, s])
                biases[head, i, s] = exponent if exponent < _MAX_EXPONENT else _MAX_EXPONENT


@kernel
def _attend_kernel(weights: Floats, values: Floats, query_stay: Ints, spots: tuple[int, ...], sums: Floats) -> None:
    for i in range(len(query_stay)):
        stay = np.uint32(query_stay[i])
        for head in range(len(weights)):
            for j in range(values.shape[2]):
                total = np.float32(0)
                for s in range(len(spots)):
                    total += weights[head, i, s] * values[stay, s, j]
                sums[i, head, j] = total
