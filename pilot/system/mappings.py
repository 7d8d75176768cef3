"""Maps files into memory, and starts writing them to disk early."""

import ctypes
import mmap
import os
import weakref

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.sync_file_range.argtypes = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint
_MAP_NORESERVE = 0x4000  # Without it, Linux refuses a writable mapping that is larger than the memory.
_SYNC_FILE_RANGE_WRITE = 2


def private_view(descriptor: int, size: int) -> memoryview | None:
    """The file's first `size` bytes, mapped copy-on-write for as long as a view of them lives. None if Linux refuses.

    `mmap.mmap` keeps a descriptor open for each mapping, so a script could hold only a thousand results.
    """
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE, descriptor, 0)
    if address == -1:
        return None
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False  # Exit handlers may still read the value.
    return memoryview(memory).cast("B")


def write_ahead(descriptor: int, data: memoryview, offset: int, piece: int = 8 << 20) -> None:
    """Write at `offset`, and have the disk take each piece while the next is copied. A later sync has little left."""
    while data:
        written = os.pwrite(descriptor, data[:piece], offset)
        _libc.sync_file_range(descriptor, offset, written, _SYNC_FILE_RANGE_WRITE)
        data, offset = data[written:], offset + written
