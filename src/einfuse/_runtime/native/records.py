"""What the native runtime works on: a model's constant tables, and the state of one run at a time."""

from __future__ import annotations

import enum
from collections.abc import Callable

from einfuse._runtime.native.language import Int32, Record, Row


class Status(enum.IntEnum):
    """How a run ends. C programs are compiled against these numbers. Guard `k` fails with `BAD_SIZES + 1 + k`."""

    OK = 0
    BAD_ARGUMENT = 1
    BAD_PROCESSOR = 2
    NO_WEIGHTS = 3
    BAD_WEIGHTS = 4
    NO_MEMORY = 5
    BAD_INDEX = 6
    CANCELLED = 7
    RAGGED_SLICES = 8
    BAD_INPUT_SHAPE = 9
    BAD_OUTPUT_SHAPE = 10
    BAD_SIZES = 64


class Feed(Record):
    """An extent is a number, or `~k` for size `k`. Only a state may come with room to grow."""

    element_bytes: int
    rank: int
    extents: Row[int]
    is_state: bool


class Output(Record):
    """A state may leave with room to grow."""

    register: int
    element_bytes: int
    is_state: bool


class Operand(Record):
    """One that `is_room` is read where it lies, with its gaps."""

    register: int
    is_room: bool


class Result(Record):
    """`extents` are places among the plan's values. `output` is the model's output that it is, or -1."""

    register: int
    output: int
    element_bytes: int
    rank: int
    extents: Row[int]


class Temporary(Record):
    """`bytes` is a place among the plan's values. It lives from phase `first` to phase `last`."""

    bytes: int
    first: int
    last: int


Kernel = Callable[[Row[int], Row[int], int, int, int], Int32]


class Call(Record):
    """`number` is its place in the plan. `tasks`, `scratch_bytes` and `cycles` are places among the plan's values."""

    kernel: Kernel
    slots: Row[int]
    number: int
    phase: int
    tasks: int
    scratch_bytes: int
    cycles: int


class Plan(Record):
    """Its values start with its `sizes`. `evaluate` checks the guards and computes those values that are no numbers."""

    evaluate: Callable[[Row[int]], int]
    value_count: int
    values: Row[int]
    size_count: int
    sizes: Row[int]
    operand_count: int
    operands: Row[Operand]
    result_count: int
    results: Row[Result]
    constant_count: int
    constants: Row[int]
    temporary_count: int
    temporaries: Row[Temporary]
    call_count: int
    calls: Row[Call]  # in the order of their phases
    phase_count: int


class Model(Record):
    main: Callable[[Context], int]
    plan_count: int
    plans: Row[Plan]
    feed_count: int
    feeds: Row[Feed]
    output_count: int
    outputs: Row[Output]
    size_count: int
    register_count: int
    most_axes: int


class MemoryBlock(Record):
    """Memory that is freed with its last reference. If it has room to grow, `filled` bytes of each row are taken."""

    references: int
    data: int
    capacity: int
    axis: int
    pitch: int
    filled: int
    is_delivered: bool
    arrays: int  # of NumPy's that lie in it, and a weak reference to the `newest`
    newest: int


class Tensor(Record):
    """Without a `block`, its memory is the caller's. It is row-major, but for one that has room to grow along `axis`:
    there the rows that start at that axis lie `pitch` bytes apart.
    """

    data: int
    block: MemoryBlock
    element_bytes: int
    rank: int
    shape: Row[int]
    axis: int
    pitch: int
    dense: MemoryBlock  # a copy without the gaps, once a launch has needed one
    recent: Row[int]  # the blocks that were last allocated for it, to be used again once nobody else holds them


class Share(Record):
    """A call at known sizes, and how its tasks are divided; see `sharing.py`."""

    call: Call
    tasks: int
    cycles: int
    pieces: int
    turn: int
    grain: int
    goal: int  # how many tasks of the launch are done when this one's are
    phase_end: int  # the first share of the next phase


class LaunchState(Record):
    """A plan at the sizes of its last launch."""

    is_ready: bool
    is_packed: bool
    values: Row[int]
    table: Row[int]
    result_bytes: Row[int]
    lengths: Row[int]  # of the temporaries, as are the next two
    offsets: Row[int]
    order: Row[int]
    tops: Row[int]
    arena_bytes: int
    scratch_bytes: int
    arena: int  # the one that `table` points into
    threads: int
    share_count: int
    shares: Row[Share]


class Reading(Record):
    """When a chunk of a call ran."""

    call: int
    start: int
    end: int


class Job(Record):
    """A launch, as the pool's threads see it."""

    launch: LaunchState
    threads: int
    scratch: int
    counters: Row[int]
    cancel: Row[int]
    is_stopped: bool
    failed_share: int
    readings: Row[Reading]  # null unless the run is timed
    reading_count: int


class Worker(Record):
    pool: Pool
    number: int
    handle: int
    previous: Worker


class Pool(Record):
    lock: int
    condition: int
    is_taken: bool
    is_dismissed: bool
    threads: int  # with the caller
    last_worker: Worker
    sleepers: int
    helpers: int  # that are inside the job
    generation: int
    job: int


Hook = Callable[["Context"], bool]


class Context(Record):
    """All that one run needs to itself. After a failure, `plan` and `culprit` say where it was."""

    model: Model
    pool: Pool
    threads: int
    sizes: Row[int]
    registers: Row[Tensor]
    outputs: Row[Tensor]
    targets: Row[Tensor]  # the caller's memory for each output, if its `data` is not null; of any shape if `rank` is -1
    writes_targets: bool  # whether kernels may, as they may unless a target overlaps a feed
    launches: Row[LaunchState]
    arena: MemoryBlock
    arena_bytes: int
    job: Job
    draws: Row[int]  # for each register, how many keys of its series the module has drawn
    entropy: int
    patience: int
    host: int  # for the two functions below, which may be null
    is_interrupted: Hook
    observe: Hook  # called after each launch; false ends the run
    is_on_device: bool  # then it is `observe` that runs a plan
    plan: int
    culprit: int
    allocations: int
    lacks_memory: bool
