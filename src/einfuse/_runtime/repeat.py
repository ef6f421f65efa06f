"""Runs one plan many times without returning to Python, moving its feeds and results between trips."""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

from einfuse._base.machine_code import object_code
from einfuse._runtime.linker import Library, linking
from einfuse._target.host import host_target


class Move(NamedTuple):
    """On trip `t`, the array is at `address + (t & mask) * stride`. With a mask of 1, two buffers take turns."""

    address: int
    stride: int = 0
    mask: int = 0


# Makes the trips from *%counter to %end, while the byte of %flag[2] whose turn it is stays true. The moves fill in
# %table, which is that of a job that binds no arrays itself. Returns as the pool's `run` does.
_SOURCE = """
%Move = type { i64, i64, i64 }

define i64 @repeat(ptr %run, ptr %pool, ptr %job, ptr %table, ptr %moves, i64 %count, ptr %counter, i64 %end,
                   ptr %flag) nounwind {
entry:
  br label %next.trip
next.trip:
  %trip = load i64, ptr %counter
  %more = icmp slt i64 %trip, %end
  br i1 %more, label %place, label %done
place:
  %slot = phi i64 [ 0, %next.trip ], [ %slot.next, %place ]
  %move.at = getelementptr %Move, ptr %moves, i64 %slot
  %move = load %Move, ptr %move.at
  %address = extractvalue %Move %move, 0
  %stride = extractvalue %Move %move, 1
  %mask = extractvalue %Move %move, 2
  %steps = and i64 %trip, %mask
  %offset = mul i64 %steps, %stride
  %moved = add i64 %address, %offset
  %entry.at = getelementptr i64, ptr %table, i64 %slot
  store i64 %moved, ptr %entry.at
  %slot.next = add i64 %slot, 1
  %unplaced = icmp slt i64 %slot.next, %count
  br i1 %unplaced, label %place, label %test
test:
  %turn = and i64 %trip, 1
  %flag.at = getelementptr i8, ptr %flag, i64 %turn
  %byte = load i8, ptr %flag.at
  %goes.on = icmp ne i8 %byte, 0
  br i1 %goes.on, label %launch, label %done
launch:
  %failed = call i64 %run(ptr %pool, ptr %job, ptr null)
  %trip.next = add i64 %trip, 1
  store i64 %trip.next, ptr %counter
  %sound = icmp slt i64 %failed, 0
  br i1 %sound, label %next.trip, label %done
done:
  %status = phi i64 [ -1, %next.trip ], [ -1, %test ], [ %failed, %launch ]
  ret i64 %status
}
"""


@functools.cache
def _library() -> Library:
    target = host_target()
    return Library([object_code(_SOURCE, target.triple, target.cpu)])


@functools.cache
def native_repeat() -> Callable[..., int]:
    with linking:
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 9)(_library()["repeat"])
