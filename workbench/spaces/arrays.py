"""Checked conversions that treat NumPy arrays and torch tensors alike."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .paths import Path, brackets

Array = np.ndarray | torch.Tensor
Shape = tuple[int, ...]
FLOAT32 = np.dtype(np.float32)


def as_array(x: Any) -> Array:
    """Return `x` as an array or tensor of real numbers, without copying one that already is."""
    if type(x) is np.ndarray and x.dtype.kind in "biuf":
        return x
    if isinstance(x, torch.Tensor) and not x.is_complex():
        return x
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise ValueError("expected real numbers, got masked entries; fill them first")
    try:
        array = np.asarray(x)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"expected one rectangular array or tensor, got {reprlib.repr(x)}") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"expected real numbers, got {reprlib.repr(x)}")
    return array


def to_numpy(values: Array) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def like(array: np.ndarray, original: Any) -> Array:
    """Return `array` as a tensor on the device of `original` if that is a tensor, else unchanged."""
    if not isinstance(original, torch.Tensor):
        return array
    # torch shares only writable memory with positive strides.
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(original.device)


def require(good: Any, values: np.ndarray, expected: str) -> None:
    """Raise unless `good` is true throughout, quoting the first of `values` for which it is not."""
    if np.count_nonzero(good) < good.size:
        index = np.argwhere(~good)[0].tolist()
        where = f" at index {index}" if values.size > 1 else ""
        raise ValueError(f"expected {expected}, got {values[tuple(index)]}{where}")


def cast(x: Any, dtype: np.dtype, copy: bool = False) -> Array:
    """Convert `x` to `dtype`. Floats may round to a narrower float; any other change of value is refused."""
    if not copy and type(x) is np.ndarray and x.dtype == dtype:
        return x
    values = as_array(x)
    if isinstance(values, np.ndarray):
        if values.dtype == dtype or np.can_cast(values.dtype, dtype):
            return values.astype(dtype, order="C" if copy else "K", copy=copy)
        if isinstance(x, (list, tuple)) and values.dtype == np.float64 and dtype.kind in "iu":
            # NumPy reads a list such as [2**63 + 1, 1] as floats, which rounds it. Python's own numbers are exact.
            numbers, limits = np.array(x, dtype=object), np.iinfo(dtype)
            exact = [float(number).is_integer() and limits.min <= int(number) <= limits.max for number in numbers.flat]
            require(np.array(exact, bool).reshape(numbers.shape), numbers, f"whole numbers that {dtype} can hold")
            return numbers.astype(dtype)
        return _narrow(values, dtype)
    target = getattr(torch, dtype.name)
    if values.dtype != target and dtype.kind != "f":
        return like(_narrow(to_numpy(values), dtype), x)
    result = values.to(target, copy=copy, memory_format=torch.contiguous_format)
    if values.dtype != target and values.itemsize >= target.itemsize and result.isinf().any():
        _narrow(to_numpy(values), dtype)  # raises if the infinity is new
    return result


def _narrow(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        result = values.astype(dtype, order="C")
    exact = np.isinf(result) == np.isinf(values) if dtype.kind == "f" else result == values
    if values.dtype.kind == "f" and dtype.kind != "f" and dtype.itemsize == 8:
        exact &= values < np.float64(np.iinfo(dtype).max)  # that maximum rounds up, to just outside the range
    if not exact.all():  # writing a dtype into the message is slow
        require(exact, values, f"{'numbers' if dtype.kind == 'f' else 'whole numbers'} that {dtype} can hold")
    return result


def nearest_within(values: Any, low: np.ndarray, high: np.ndarray) -> Array:
    """Return the closest values that lie within the bounds and have their dtype."""
    if (values != values).any():
        raise ValueError("expected numbers, got NaN, which has no nearest point")
    if low.dtype.kind == "f":
        return cast(values.clip(like(low, values), like(high, values)), low.dtype)
    array = to_numpy(values)
    array = np.rint(array) if array.dtype.kind == "f" else array
    with np.errstate(invalid="ignore"):  # Clip after the cast, since a float cannot hold every 64-bit bound.
        return like(np.where(array <= low, low, np.where(array >= high, high, array.astype(low.dtype))), values)


def check_fits(values: Array, dtype: np.dtype) -> None:
    """Refuse 64-bit integers that a flat vector of `dtype` would round. Promotion keeps all narrower ones."""
    if dtype.kind != "f" or values.itemsize < 8 or dtype_of(values).kind == "f":
        return
    array = to_numpy(values)
    if array.max(initial=0) > 2**53 or array.min(initial=0) < -(2**53):
        exact = array.astype(dtype).astype(object) == array.astype(object)
        require(exact, array, f"integers that the flat dtype, {dtype}, holds exactly (flatten this part alone)")


def dtype_of(values: Array) -> np.dtype:
    return values.dtype if isinstance(values, np.ndarray) else to_numpy(torch.empty(0, dtype=values.dtype)).dtype


def batch_shape(values: Array, shape: Shape) -> Shape:
    """Return the axes of `values` that come before `shape`, in which it must end."""
    split = values.ndim - len(shape)
    if split < 0 or values.shape[split:] != shape:
        raise ValueError(f"expected shape {shape}, after any batch axes, got shape {tuple(values.shape)}")
    return values.shape[:split]


def shared_batch(shapes: dict[Path, Shape]) -> Shape:
    """Return the one batch shape that all parts have."""
    first, batch = next(iter(shapes.items()), ((), ()))
    for path, shape in shapes.items():
        if shape != batch:
            found = f"{tuple(batch)} for {brackets(first)} and {tuple(shape)} for {brackets(path)}"
            raise ValueError(f"expected one batch shape for all parts, got {found}")
    return tuple(batch)


def join(parts: Sequence[Array], dtype: np.dtype) -> Array:
    """Concatenate along the last axis, into new memory. One tensor among the parts makes the result a tensor."""
    tensors: list[Any] = [part for part in parts if not isinstance(part, np.ndarray)]
    if not tensors:
        return np.concatenate(parts, axis=-1, dtype=dtype) if parts else np.zeros(0, dtype)
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise ValueError(f"expected tensors on one device, got {sorted(devices)}")
    converted: list[Any] = [like(part, tensors[0]) if isinstance(part, np.ndarray) else part for part in parts]
    return torch.cat([part.to(getattr(torch, dtype.name)) for part in converted], dim=-1)


def map_points(encode: Callable[[Any], Array], points: np.ndarray, length: int, dtype: np.dtype) -> Array:
    """Flatten an object array of points one by one, for spaces whose points are not arrays."""
    return join([encode(point) for point in points.flat], dtype).reshape(*points.shape, length)


def map_rows(decode: Callable[[Any], Any], flat: Any, length: int) -> Any:
    """Decode vectors one by one. A batch becomes nested tuples, as in Gymnasium's vector environments."""
    flat = as_array(flat)
    batch_shape(flat, (length,))
    return decode(flat) if flat.ndim == 1 else tuple(map_rows(decode, rows, length) for rows in flat)
