# mypy: disable-error-code="empty-body"
"""All that native code asks of the operating system, of the C library and of the processor.

Each file of `_runtime/systems` defines the system's part, and `processors.py` the processor's.
"""

from einfuse._runtime.native.language import Int32, Row, foreign, provided

LOCK_WORDS = 16  # room for a lock, or for a condition variable


@provided
def now() -> int:
    """Nanoseconds, by a clock that never goes back."""


@provided
def yield_core() -> None: ...


@provided
def start_thread(function: int, argument: int) -> int:
    """Its handle, or 0 if it cannot start."""


@provided
def join_thread(handle: int) -> None: ...


@provided
def prepare_lock(lock: int) -> None: ...


@provided
def acquire(lock: int) -> None: ...


@provided
def release(lock: int) -> None: ...


@provided
def prepare_condition(condition: int) -> None: ...


@provided
def sleep_on(condition: int, lock: int) -> None: ...


@provided
def wake_all(condition: int) -> None: ...


@provided
def prefer_huge_pages(start: int, length: int) -> None: ...


@provided
def entropy() -> int:
    """64 unpredictable bits."""


@provided
def open_for_reading(path: int) -> int:
    """A `FILE`, or null. The path is in UTF-8."""


@provided
def may_use_tiles() -> int:
    """Asks for AMX's registers, and gives 1 if the process may use them."""


@provided
def arm_features() -> int:
    """As the bits of Linux's AT_HWCAP."""


@provided
def pause() -> None:
    """Tell the processor that this is a busy wait."""


@provided
def use_default_arithmetic() -> int:
    """Set the thread's floating-point modes to those that kernels assume, and return the old ones."""


@provided
def restore_arithmetic(modes: int) -> None: ...


@provided
def ask_processor(leaf: int, subleaf: int, answers: Row[int]) -> None:
    """x86's `cpuid`. The first two words of `answers` get eax, ebx, ecx and edx."""


@provided
def saved_registers() -> int:
    """x86's `xgetbv`: which registers the system preserves."""


@foreign
def malloc(size: int) -> int: ...


@foreign
def calloc(count: int, size: int) -> int: ...


@foreign
def free(address: int) -> None: ...


@foreign
def memmove(target: int, source: int, size: int) -> int: ...


@foreign
def fread(target: int, size: int, count: int, file: int) -> int: ...


@foreign
def fclose(file: int) -> Int32: ...
