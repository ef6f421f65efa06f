"""Asks Linux whether pages have been written, by whatever means, without reading them.

A page that userfaultfd protects in its asynchronous mode loses the protection at the first write, with no handler
involved, and `PAGEMAP_SCAN` finds such pages. It takes Linux 6.7, and a container may forbid it.
"""

import ctypes
import os
import platform
import re
import struct
from pathlib import Path

_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY, _API, _WP_UNPOPULATED, _WP_ASYNC, _MODE_WP = 1, 0xAA, 1 << 13, 1 << 15, 2
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WRITEPROTECT, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0xC018AA06, 0xC0606610
_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 2, 2


class WriteWatch:
    """Serves the process that made it. Ranges are of whole pages. Raises OSError where the system lacks the means."""

    def __init__(self) -> None:
        if platform.system() != "Linux" or platform.machine() not in _USERFAULTFD:
            raise OSError("only Linux has userfaultfd")
        self._libc = ctypes.CDLL(None)
        self._found = ctypes.create_string_buffer(24)
        descriptor = self._libc.syscall(_USERFAULTFD[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY)
        if descriptor < 0:
            raise OSError("userfaultfd is forbidden")
        self._faults, self._map = os.fdopen(descriptor, "rb", 0), Path("/proc/self/pagemap").open("rb", 0)  # noqa: SIM115
        if self._control(descriptor, _UFFDIO_API, _API, _WP_UNPOPULATED | _WP_ASYNC, 0):
            raise OSError("userfaultfd has no asynchronous mode")

    def _control(self, descriptor: int, request: int, *fields: int) -> int:
        argument = ctypes.create_string_buffer(struct.pack(f"{len(fields)}Q", *fields))
        return int(self._libc.ioctl(descriptor, ctypes.c_ulong(request), argument))

    def protect(self, start: int, end: int) -> bool:
        """Forget earlier writes. False if later ones could go unseen, as those of another process would."""
        shared = re.findall(rb"^(\w+)-(\w+) ...s ", Path("/proc/self/maps").read_bytes(), re.MULTILINE)
        return not (
            any(int(first, 16) < end and start < int(last, 16) for first, last in shared)
            or self._control(self._faults.fileno(), _UFFDIO_REGISTER, start, end - start, _MODE_WP, 0)
            or self._control(self._faults.fileno(), _UFFDIO_WRITEPROTECT, start, end - start, 1)
        )

    def is_unwritten(self, start: int, end: int) -> bool:
        """Since `protect`. The scan fails if the range has been mapped anew."""
        results, categories = (ctypes.addressof(self._found), 1, 1), (0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN)
        scan = (96, _CHECK_WPASYNC, start, end, 0, *results, *categories)
        return self._control(self._map.fileno(), _PAGEMAP_SCAN, *scan) == 0
