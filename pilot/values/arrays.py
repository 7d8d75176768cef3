"""Pickles the large arrays that their own libraries would copy into the stream, so that they too go out of band."""

import ctypes
import pickle
import sys
from typing import Any

from pilot.model.records import LARGE_BYTES


def reduce_array(value: Any) -> Any:
    """For a value whose class is named `ndarray` or `Tensor`. NotImplemented leaves it to its library."""
    if (numpy := sys.modules.get("numpy")) is not None and type(value) is numpy.ndarray:
        is_strided = not value.flags.forc and value.nbytes >= LARGE_BYTES and not value.dtype.hasobject
        return value.copy().__reduce_ex__(5) if is_strided else NotImplemented
    if (torch := sys.modules.get("torch")) is not None and type(value) is torch.Tensor:
        return _reduce_tensor(torch, value)
    return NotImplemented


def _reduce_tensor(torch: Any, value: Any) -> Any:
    is_plain = value.device.type == "cpu" and value.layout is torch.strided and not vars(value)
    if not is_plain or value.is_quantized or value.is_nested or value.is_conj() or value.is_neg():
        return NotImplemented
    if any(getattr(value, "names", ())) or value.untyped_storage().nbytes() < LARGE_BYTES or not value.numel():
        return NotImplemented
    own = value.detach()
    if own.untyped_storage().nbytes() > own.nbytes:  # PyTorch would pickle the whole tensor of which this is a slice.
        own = own.clone()
    storage = own.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    memory.owner = storage
    layout = own.storage_offset(), tuple(own.shape), own.stride()
    return tensor, (pickle.PickleBuffer(memory), own.dtype, layout, value.requires_grad)


def tensor(memory: Any, dtype: Any, layout: tuple[Any, ...], requires_grad: bool) -> Any:
    """Stored pickles name this function."""
    torch = sys.modules["torch"]  # Loading `dtype` has imported it.
    raw = torch.frombuffer(memory, dtype=torch.uint8)
    storage = (raw if isinstance(memory, memoryview) else raw.clone()).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout).requires_grad_(requires_grad)
