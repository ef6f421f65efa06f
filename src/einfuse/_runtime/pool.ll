; The thread pool and the driver. pool.py fills in the $$-placeholders and mirrors these structures.
;
; A job is a list of chunks, in phases. Within a phase each thread owns a run of chunks; it takes its own first and
; then any that others have not claimed, so a run never waits for a thread that is asleep or off its core. Chunks are
; numbered through the whole job, so the counters only ever grow and need no reset between phases.

; chunks, bounds, phases, threads, table, scratch, scratch stride, counters, clock readings, arrays, failed chunk
%Job = type { ptr, ptr, i64, i64, ptr, ptr, i64, ptr, ptr, i64, i64 }
; function, slots, first task, end task
%Chunk = type { ptr, ptr, i64, i64 }
; mutex, condition, taken, sleepers, workers in the job, generation, job, whether it is dismissed
%Pool = type { [16 x i64], [16 x i64], i64, i64, i64, i64, ptr, i64 }
; The first counter is of finished chunks; then each thread has one for its next chunk.
%Counter = type [16 x i64]

declare i32 @clock_gettime(i32, ptr)
declare i32 @sched_yield()
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i64 @llvm.smax.i64(i64, i64)

$processor

define internal i64 @now() nounwind {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 $clock, ptr %time)
  %seconds = load i64, ptr %time
  %nanoseconds.at = getelementptr i64, ptr %time, i64 1
  %nanoseconds = load i64, ptr %nanoseconds.at
  %scaled = mul i64 %seconds, 1000000000
  %total = add i64 %scaled, %nanoseconds
  ret i64 %total
}

; One step of a busy wait. Now and then it offers the core to whoever is being waited for.
define internal void @relax(i64 %spins) nounwind {
  call void @pause()
  %low = and i64 %spins, 255
  %due = icmp eq i64 %low, 255
  br i1 %due, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret void
}

; Wait until a counter reaches the goal, for at most so many spins. Returns whether it did.
define internal i1 @await(ptr %counter, i64 %goal, i64 %patience) nounwind {
entry:
  br label %look
look:
  %spins = phi i64 [ 0, %entry ], [ %spins.next, %spin ]
  %value = load atomic i64, ptr %counter acquire, align 8
  %reached = icmp sge i64 %value, %goal
  %tired = icmp eq i64 %spins, %patience
  %stop = or i1 %reached, %tired
  br i1 %stop, label %done, label %spin
spin:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %look
done:
  ret i1 %reached
}

define internal void @read_clock(ptr %job, i64 %place) nounwind {
  %readings.at = getelementptr %Job, ptr %job, i64 0, i32 8
  %readings = load ptr, ptr %readings.at
  %wanted = icmp ne ptr %readings, null
  br i1 %wanted, label %read, label %done
read:
  %time = call i64 @now()
  %reading.at = getelementptr i64, ptr %readings, i64 %place
  store i64 %time, ptr %reading.at
  br label %done
done:
  ret void
}

define internal void @run_chunk(ptr %job, i64 %number, ptr %scratch) nounwind {
  %chunks = load ptr, ptr %job
  %table.at = getelementptr %Job, ptr %job, i64 0, i32 4
  %table = load ptr, ptr %table.at
  %chunk.at = getelementptr %Chunk, ptr %chunks, i64 %number
  %chunk = load %Chunk, ptr %chunk.at
  %function = extractvalue %Chunk %chunk, 0
  %slots = extractvalue %Chunk %chunk, 1
  %first = extractvalue %Chunk %chunk, 2
  %end = extractvalue %Chunk %chunk, 3
  %before = shl i64 %number, 1
  %after = or i64 %before, 1
  call void @read_clock(ptr %job, i64 %before)
  %status = call i32 %function(ptr %table, ptr %slots, i64 %first, i64 %end, ptr %scratch)
  call void @read_clock(ptr %job, i64 %after)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %report, label %done
report:
  ; The earliest failure is kept, since later ones may only follow from it.
  %failed.at = getelementptr %Job, ptr %job, i64 0, i32 10
  atomicrmw umin ptr %failed.at, i64 %number monotonic
  br label %done
done:
  ret void
}

; Run what is unclaimed of the chunks from bounds[0] to bounds[1], whose owner's counter is %next.
define internal void @drain(ptr %job, ptr %bounds, ptr %next, ptr %finished, ptr %scratch) nounwind {
entry:
  %first = load i64, ptr %bounds
  %end.at = getelementptr i64, ptr %bounds, i64 1
  %end = load i64, ptr %end.at
  %any = icmp slt i64 %first, %end
  br i1 %any, label %look, label %done
look:
  %count = phi i64 [ 0, %entry ], [ %count, %claim ], [ %count.next, %run ]
  %seen = load atomic i64, ptr %next monotonic, align 8
  %number = call i64 @llvm.smax.i64(i64 %seen, i64 %first)
  %left = icmp slt i64 %number, %end
  br i1 %left, label %claim, label %drained
claim:
  %following = add i64 %number, 1
  %exchange = cmpxchg ptr %next, i64 %seen, i64 %following monotonic monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %run, label %look
run:
  call void @run_chunk(ptr %job, i64 %number, ptr %scratch)
  %count.next = add i64 %count, 1
  br label %look
drained:
  %ran = icmp ne i64 %count, 0
  br i1 %ran, label %publish, label %done
publish:
  atomicrmw add ptr %finished, i64 %count acq_rel
  br label %done
done:
  ret void
}

define internal void @work(ptr %job, i64 %id) nounwind {
entry:
  %fields = load %Job, ptr %job
  %bounds = extractvalue %Job %fields, 1
  %phases = extractvalue %Job %fields, 2
  %threads = extractvalue %Job %fields, 3
  %all.scratch = extractvalue %Job %fields, 5
  %stride = extractvalue %Job %fields, 6
  %finished = extractvalue %Job %fields, 7
  %offset = mul i64 %id, %stride
  %scratch = getelementptr i8, ptr %all.scratch, i64 %offset
  %flags = call i32 @set_ieee_flags()
  br label %next.phase
next.phase:
  %phase = phi i64 [ 0, %entry ], [ %phase.next, %phase.done ]
  %more = icmp slt i64 %phase, %phases
  br i1 %more, label %begin, label %done
begin:
  %row = mul i64 %phase, %threads
  %phase.bounds = getelementptr i64, ptr %bounds, i64 %row
  %end.at = getelementptr i64, ptr %phase.bounds, i64 %threads
  %end = load i64, ptr %end.at
  br label %visit
visit:
  %turn = phi i64 [ 0, %begin ], [ %turn.next, %others ]
  %unwrapped = add i64 %id, %turn
  %wraps = icmp sge i64 %unwrapped, %threads
  %wrapped = sub i64 %unwrapped, %threads
  %owner = select i1 %wraps, i64 %wrapped, i64 %unwrapped
  %owner.bounds = getelementptr i64, ptr %phase.bounds, i64 %owner
  %counter = add i64 %owner, 1
  %next = getelementptr %Counter, ptr %finished, i64 %counter
  call void @drain(ptr %job, ptr %owner.bounds, ptr %next, ptr %finished, ptr %scratch)
  %turn.next = add i64 %turn, 1
  %last = icmp eq i64 %turn.next, %threads
  br i1 %last, label %wait, label %others
others:
  ; A moment's grace lets owners claim their own chunks, whose data is in their cache.
  %own = icmp eq i64 %turn, 0
  %patience = select i1 %own, i64 12, i64 0
  %complete = call i1 @await(ptr %finished, i64 %end, i64 %patience)
  br i1 %complete, label %phase.done, label %visit
wait:
  call i1 @await(ptr %finished, i64 %end, i64 -1)
  br label %phase.done
phase.done:
  %phase.next = add i64 %phase, 1
  br label %next.phase
done:
  call void @restore_flags(i32 %flags)
  ret void
}

; A worker's life. Its argument holds the pool and its number.
define ptr @serve(ptr %argument) nounwind {
entry:
  %pool = load ptr, ptr %argument
  %id.at = getelementptr i64, ptr %argument, i64 1
  %id = load i64, ptr %id.at
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %sleepers = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %inside = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %generation = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %job.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %dismissed.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  br label %idle
idle:
  %served = phi i64 [ 0, %entry ], [ %current, %leave ]
  %spin.for = phi i64 [ 0, %entry ], [ %spin.next, %leave ]
  %awaited = add i64 %served, 1
  %start = call i64 @now()
  br label %spin
spin:
  %posted = call i1 @await(ptr %generation, i64 %awaited, i64 256)
  br i1 %posted, label %join, label %check.clock
check.clock:
  %time = call i64 @now()
  %waited = sub i64 %time, %start
  %patient = icmp slt i64 %waited, %spin.for
  br i1 %patient, label %spin, label %lie.down
lie.down:
  call i32 @pthread_mutex_lock(ptr %pool)
  atomicrmw add ptr %sleepers, i64 1 seq_cst
  br label %check.generation
check.generation:
  %latest = load atomic i64, ptr %generation seq_cst, align 8
  %unchanged = icmp eq i64 %latest, %served
  br i1 %unchanged, label %sleep, label %get.up
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %pool)
  br label %check.generation
get.up:
  atomicrmw sub ptr %sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr %pool)
  br label %join
join:
  %current = load atomic i64, ptr %generation seq_cst, align 8
  %dismissed = load atomic i64, ptr %dismissed.at seq_cst, align 8
  %employed = icmp eq i64 %dismissed, 0
  br i1 %employed, label %enter, label %retire
retire:
  ret ptr null
enter:
  ; While this count is raised, the caller keeps the job alive.
  atomicrmw add ptr %inside, i64 1 seq_cst
  %job = load atomic ptr, ptr %job.at seq_cst, align 8
  %open = icmp ne ptr %job, null
  br i1 %open, label %check.need, label %leave
check.need:
  %threads.at = getelementptr %Job, ptr %job, i64 0, i32 3
  %threads = load i64, ptr %threads.at
  %needed = icmp slt i64 %id, %threads
  br i1 %needed, label %help, label %leave
help:
  call void @work(ptr %job, i64 %id)
  br label %leave
leave:
  %spin.next = phi i64 [ $spin, %help ], [ $spin, %enter ], [ 0, %check.need ]
  atomicrmw sub ptr %inside, i64 1 seq_cst
  br label %idle
}

; Tell the workers that there is news, and wake those that sleep.
define internal void @announce(ptr %pool) nounwind {
entry:
  %sleepers = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %generation = getelementptr %Pool, ptr %pool, i64 0, i32 5
  atomicrmw add ptr %generation, i64 1 seq_cst
  %asleep = load atomic i64, ptr %sleepers seq_cst, align 8
  %quiet = icmp eq i64 %asleep, 0
  br i1 %quiet, label %done, label %wake
wake:
  %condition = getelementptr %Pool, ptr %pool, i64 0, i32 1
  call i32 @pthread_mutex_lock(ptr %pool)
  call i32 @pthread_mutex_unlock(ptr %pool)
  call i32 @pthread_cond_broadcast(ptr %condition)
  br label %done
done:
  ret void
}

; Make the workers of an idle pool end.
define internal void @dismiss(ptr %pool) nounwind {
  %dismissed.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  store atomic i64 1, ptr %dismissed.at seq_cst, align 8
  call void @announce(ptr %pool)
  ret void
}

; Run a job on a tuple of NumPy arrays. Returns the first chunk that failed, or -1.
; If another caller has the pool, this one runs its whole job alone.
define i64 @run(ptr %pool, ptr %job, ptr %tuple) nounwind {
entry:
  %fields = load %Job, ptr %job
  %threads = extractvalue %Job %fields, 3
  %table = extractvalue %Job %fields, 4
  %counters = extractvalue %Job %fields, 7
  %arrays = extractvalue %Job %fields, 9
  %failed.at = getelementptr %Job, ptr %job, i64 0, i32 10
  store i64 -1, ptr %failed.at
  %items = getelementptr i8, ptr %tuple, i64 $tuple_items
  br label %next.array
next.array:
  %place = phi i64 [ 0, %entry ], [ %place.next, %bind ]
  %unbound = icmp slt i64 %place, %arrays
  br i1 %unbound, label %bind, label %reset
bind:
  %item.at = getelementptr ptr, ptr %items, i64 %place
  %item = load ptr, ptr %item.at
  %data.at = getelementptr i8, ptr %item, i64 $array_data
  %data = load ptr, ptr %data.at
  %entry.at = getelementptr ptr, ptr %table, i64 %place
  store ptr %data, ptr %entry.at
  %place.next = add i64 %place, 1
  br label %next.array
reset:
  %counter = phi i64 [ 0, %next.array ], [ %counter.next, %reset ]
  %counter.at = getelementptr %Counter, ptr %counters, i64 %counter
  store i64 0, ptr %counter.at
  %counter.next = add i64 %counter, 1
  %unreset = icmp slt i64 %counter, %threads
  br i1 %unreset, label %reset, label %choose
choose:
  %single = icmp eq i64 %threads, 1
  br i1 %single, label %alone, label %take
take:
  %taken = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %was.taken = atomicrmw xchg ptr %taken, i64 1 acquire
  %free = icmp eq i64 %was.taken, 0
  br i1 %free, label %post, label %alone
alone:
  call void @work(ptr %job, i64 0)
  br label %done
post:
  %inside = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %job.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  store atomic ptr %job, ptr %job.at seq_cst, align 8
  call void @announce(ptr %pool)
  call void @work(ptr %job, i64 0)
  store atomic ptr null, ptr %job.at seq_cst, align 8
  br label %look
look:
  %spins = phi i64 [ 0, %post ], [ %spins.next, %linger ]
  %present = load atomic i64, ptr %inside seq_cst, align 8
  %empty = icmp eq i64 %present, 0
  br i1 %empty, label %release, label %linger
linger:
  call void @relax(i64 %spins)
  %spins.next = add i64 %spins, 1
  br label %look
release:
  store atomic i64 0, ptr %taken release, align 8
  br label %done
done:
  %failed = load i64, ptr %failed.at
  ret i64 %failed
}
