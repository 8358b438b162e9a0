"""Linux's timers on a thread's processor time, which act without the GIL.

One can send a signal, or store a number in memory. The C library has no callback that stores, so
that is a read from a file, in the background.
"""

import ctypes
import os
import time
from ctypes import Structure, byref, c_char, c_int, c_int64, c_long, c_size_t, c_ulong, c_void_p
from functools import cache
from tempfile import TemporaryFile

_SIGEV_SIGNAL, _SIGEV_NONE, _SIGEV_THREAD = range(3)


class _Event(Structure):
    """struct sigevent"""

    _fields_ = (
        ("argument", c_void_p),
        ("signal", c_int),
        ("kind", c_int),
        ("function", c_void_p),
        ("unused", c_char * 40),
    )


class Store(Structure):
    """struct aiocb: a read in the background."""

    _fields_ = (
        ("file", c_int),
        ("unused", c_int * 2),
        ("target", c_void_p),
        ("size", c_size_t),
        ("then", _Event),
        ("private", c_char * 32),
        ("offset", c_int64),
        ("reserved", c_char * 32),
    )


class Stores:
    """Makes what a timer needs to store a number in `target`."""

    def __init__(self, target: c_ulong) -> None:
        self._target, self._file = target, TemporaryFile()  # noqa: SIM115
        self._offsets: dict[int, int] = {}
        self._withdrawn: list[Store] = []
        """Never freed, as the C library may yet come to one."""

    def of(self, number: int) -> Store:
        file, size = self._file.fileno(), ctypes.sizeof(self._target)
        if number not in self._offsets:
            os.pwrite(file, c_ulong(number), len(self._offsets) * size)
            self._offsets[number] = len(self._offsets) * size
        place = {"target": ctypes.addressof(self._target), "offset": self._offsets[number]}
        return Store(file=file, size=size, then=_Event(kind=_SIGEV_NONE), **place)

    def withdraw(self, store: Store) -> None:
        """After this it stores nothing, even if its timer fired just before it was deleted."""
        store.size = 0
        self._withdrawn.append(store)
        while _libc().aio_suspend(byref(ctypes.pointer(store)), 1, None):  # a signal broke in
            pass


class Timer:
    """It sends the signal of that number, or starts that store, which must outlive it."""

    def __init__(self, thread: int, action: int | Store) -> None:
        if isinstance(action, Store):
            start = ctypes.cast(_libc().aio_read, c_void_p)
            event = _Event(ctypes.addressof(action), 0, _SIGEV_THREAD, start)
        else:
            event = _Event(None, action, _SIGEV_SIGNAL)
        self._id = c_void_p()
        if _libc().timer_create(time.pthread_getcpuclockid(thread), byref(event), byref(self._id)):
            raise OSError("no timer could be made. See `ulimit -i`")

    def set(self, seconds: float, period: float) -> None:
        times = (part for each in (period, seconds) for part in divmod(int(each * 1e9), 10**9))
        _libc().timer_settime(self._id, 0, (c_long * 4)(*times), None)

    def delete(self) -> None:
        _libc().timer_delete(self._id)


@cache
def _libc() -> ctypes.PyDLL:
    """Its calls keep the GIL, which each would otherwise have to wait for again."""
    return ctypes.PyDLL("librt.so.1")
