"""The thread pool.

Within a phase each thread owns some chunks of each call. It takes its own first and then any that others have not
claimed, so a run never waits for a thread that is asleep or off its core. Chunks and tasks are counted through the
whole job, so the counters only ever grow and need no reset between phases.
"""

from typing import cast

from einfuse._runtime.native import system
from einfuse._runtime.native.language import (
    WORD,
    Row,
    address_of,
    atomic_add,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_swap,
    entry,
    native,
    size_of,
)
from einfuse._runtime.native.records import Context, Job, Pool, Worker
from einfuse._runtime.native.sharing import MOST_CHUNKS, chunk_end, first_task

COUNTER_WORDS = 16  # two cache lines. The first counter is of finished tasks; then each thread has one of its chunks
_SPIN_NANOSECONDS = 1_000_000  # how long a worker stays ready for the next run before it sleeps
_SPINS_A_YIELD = 256
_GRACE = 12  # spins, in which owners may claim their own chunks, whose data is in their cache
_FOREVER = -1
_CYCLES_A_PHASE, _CYCLES_TO_LISTEN = 1000, 1_000_000


@entry
def open_pool() -> Pool:
    """Null if there is no memory. Its workers start when a run first needs them."""
    pool = cast(Pool, system.malloc(size_of(Pool) + 2 * WORD * system.LOCK_WORDS))
    if pool:
        empty_pool(pool)
    return pool


@entry
def empty_pool(pool: Pool) -> None:
    """Also for a child of `fork`, which has none of the workers."""
    for word in range(size_of(Pool) // WORD):
        cast(Row[int], pool)[word] = 0
    pool.threads, pool.lock = 1, cast(int, pool) + size_of(Pool)
    pool.condition = pool.lock + WORD * system.LOCK_WORDS
    system.prepare_lock(pool.lock)
    system.prepare_condition(pool.condition)


@native
def grow_pool(pool: Pool, threads: int) -> None:
    """If a worker cannot start, the others do its share."""
    while pool.threads < threads:
        if worker := cast(Worker, system.malloc(size_of(Worker))):
            worker.pool, worker.number, worker.previous = pool, pool.threads, pool.last_worker
            worker.handle, pool.last_worker = system.start_thread(cast(int, _serve), cast(int, worker)), worker
        pool.threads += 1


@native
def close_pool(pool: Pool) -> None:
    atomic_swap(pool.is_dismissed, True)
    _announce(pool)
    while worker := pool.last_worker:
        if worker.handle:
            system.join_thread(worker.handle)
        pool.last_worker = worker.previous
        system.free(cast(int, worker))
    system.free(cast(int, pool))


@native
def run_job(context: Context) -> None:
    """If another caller has the pool, this one runs its whole job alone."""
    job, pool, modes = context.job, context.pool, system.use_default_arithmetic()
    launch = job.launch
    if launch.threads == 1 or atomic_swap(pool.is_taken, True):
        for place in range(launch.share_count):
            _run_chunk(job, place, 0, launch.shares[place].tasks, job.scratch)
            _heed(context, launch.shares[place].cycles, modes)
    else:
        job.threads = launch.threads
        grow_pool(pool, job.threads)
        for counter in range(job.threads + 1):
            job.counters[COUNTER_WORDS * counter] = 0
        atomic_swap(pool.job, cast(int, job))
        _announce(pool)
        first = 0
        while first < launch.share_count:
            cycles, first = launch.shares[first].cycles, _run_phase(job, first, 0)
            _heed(context, cycles, modes)
        atomic_swap(pool.job, 0)
        spins = 0
        while atomic_load(pool.helpers):
            spins = _relax(spins)
        atomic_swap(pool.is_taken, False)
    system.restore_arithmetic(modes)


@native
def _heed(context: Context, cycles: int, modes: int) -> None:
    """The host's code gets the host's arithmetic."""
    if is_due(context, cycles):
        system.restore_arithmetic(modes)
        listen(context)
        system.use_default_arithmetic()


@native
def is_due(context: Context, cycles: int) -> bool:
    """Whether, with these cycles, enough work has been done to pay for `listen`."""
    context.patience -= cycles + _CYCLES_A_PHASE
    return context.patience < 0


@native
def listen(context: Context) -> None:
    context.patience = _CYCLES_TO_LISTEN
    if not context.job.is_stopped and cast(int, context.is_interrupted) and context.is_interrupted(context):
        atomic_swap(context.job.is_stopped, True)


@native
def is_stopped(job: Job) -> bool:
    if atomic_load(job.cancel[0]):
        atomic_swap(job.is_stopped, True)
    return atomic_load(job.is_stopped) != 0


@native
def _run_chunk(job: Job, place: int, first: int, end: int, scratch: int) -> None:
    """Once a run is stopped its chunks are skipped, and so the threads still meet at its end."""
    if is_stopped(job):
        return
    call, start = job.launch.shares[place].call, system.now() if job.readings else 0
    if call.kernel(job.launch.table, call.slots, first, end, scratch):
        atomic_min(job.failed_share, place)  # later failures may only follow from the earliest
    if job.readings:
        finish = system.now()
        reading = job.readings[atomic_add(job.reading_count, 1)]
        reading.call, reading.start, reading.end = call.number, start, finish


@native
def _run_phase(job: Job, first: int, thread: int) -> int:
    """The phase that starts at the share `first`. Returns where the next one starts."""
    end = job.launch.shares[first].phase_end
    goal, scratch = job.launch.shares[end - 1].goal, job.scratch + thread * job.launch.scratch_bytes
    for turn in range(job.threads):
        if turn and _await(job.counters, goal, _GRACE if turn == 1 else 0):
            break
        owner = thread + turn
        _drain(job, first, end, owner - job.threads if owner >= job.threads else owner, scratch)
    _await(job.counters, goal, _FOREVER)
    return end


@native
def _drain(job: Job, first: int, end: int, owner: int, scratch: int) -> None:
    """Run what is unclaimed of the owner's chunks. All threads walk them in one order, so a counter tells which."""
    claims, done = COUNTER_WORDS * (owner + 1), 0
    for place in range(first, end):
        share, chunk = job.launch.shares[place], 0
        start, stop = first_task(share, owner, job.threads), first_task(share, owner + 1, job.threads)
        while start < stop:
            middle, number = chunk_end(share, start, stop, chunk), MOST_CHUNKS * place + chunk
            if atomic_load(job.counters[claims]) <= number and atomic_max(job.counters[claims], number + 1) <= number:
                _run_chunk(job, place, start, middle, scratch)
                done += middle - start
            start, chunk = middle, chunk + 1
    if done:
        atomic_add(job.counters[0], done)


@native
def _await(counter: Row[int], goal: int, patience: int) -> bool:
    """Wait until the counter reaches the goal, for at most so many spins. Returns whether it did."""
    spins = 0
    while atomic_load(counter[0]) < goal:
        if spins == patience:
            return False
        spins = _relax(spins)
    return True


@native
def _relax(spins: int) -> int:
    """One step of a busy wait. Now and then it offers the core to whoever is being waited for."""
    system.pause()
    if spins % _SPINS_A_YIELD == _SPINS_A_YIELD - 1:
        system.yield_core()
    return spins + 1


@native
def _announce(pool: Pool) -> None:
    """Tell the workers that there is news, and wake those that sleep."""
    atomic_add(pool.generation, 1)
    if atomic_load(pool.sleepers):
        system.acquire(pool.lock)
        system.release(pool.lock)
        system.wake_all(pool.condition)


@native
def _await_news(pool: Pool, served: int, nanoseconds: int) -> None:
    start = system.now()
    while not _await(cast(Row[int], address_of(pool.generation)), served + 1, _SPINS_A_YIELD):
        if system.now() - start >= nanoseconds:
            system.acquire(pool.lock)
            atomic_add(pool.sleepers, 1)
            while atomic_load(pool.generation) == served:
                system.sleep_on(pool.condition, pool.lock)
            atomic_add(pool.sleepers, -1)
            system.release(pool.lock)


@entry
def _serve(worker: Worker) -> int:
    """A worker's life."""
    pool, served, nanoseconds = worker.pool, 0, 0
    system.use_default_arithmetic()
    while True:
        _await_news(pool, served, nanoseconds)
        served, nanoseconds = atomic_load(pool.generation), _SPIN_NANOSECONDS
        if atomic_load(pool.is_dismissed):
            return 0
        atomic_add(pool.helpers, 1)  # while this count is raised, the caller keeps the job as it is
        job, first = cast(Job, atomic_load(pool.job)), 0
        if job and worker.number >= job.threads:
            nanoseconds = 0
        elif job:
            while first < job.launch.share_count:
                first = _run_phase(job, first, worker.number)
        atomic_add(pool.helpers, -1)
