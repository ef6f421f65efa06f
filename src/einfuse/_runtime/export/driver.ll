; The C interface of an exported model. It follows pool.ll in one module, and native.py fills in the $$-placeholders.
;
; All that depends on sizes is a place on a tape of arithmetic, which is evaluated when the sizes change.

; operation, two operands
%Step = type { i64, i64, i64 }
; function, slots, place of its tasks, place of its cycles
%Call = type { ptr, ptr, i64, i64 }
; pool, number, handle
%Worker = type { ptr, i64, i64 }
%Session = type {
  %Pool,
  [16 x i64],      ; 1: a mutex, held during a run
  %Job,            ; 2
  i64,             ; 3: threads
  ptr,             ; 4: workers
  i64,             ; 5: how many of them started
  ptr,             ; 6: weights
  ptr,             ; 7: the arena, followed by the pool's counters and each thread's scratch
  i64,             ; 8: its size
  i1,              ; 9: whether the job suits the sizes in the table
  [$slots x i64],  ; 10: the table of inputs, outputs, constants, temporaries and sizes
  [$steps x i64]   ; 11: the values of the tape
}
%Table = type { [$inputs x ptr], [$outputs x ptr], [$constants x ptr], [$temporaries x ptr], [$sizes x i64] }

declare ptr @calloc(i64, i64)
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare ptr @memcpy(ptr, ptr, i64)
declare i32 @memcmp(ptr, ptr, i64)
declare ptr @fopen(ptr, ptr)
declare i64 @fread(ptr, i64, i64, ptr)
declare i32 @fclose(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.uadd.sat.i64(i64, i64)
declare { i64, i1 } @llvm.sadd.with.overflow.i64(i64, i64)
declare { i64, i1 } @llvm.smul.with.overflow.i64(i64, i64)

; The driver must be able to say that the processor is too old.
attributes #0 = { nounwind "target-cpu"="$baseline" }

@read.mode = private constant [4 x i8] c"rbe\00"
$tables
$support_check

define internal i64 @at(ptr %numbers, i64 %place) #0 {
  %number.at = getelementptr i64, ptr %numbers, i64 %place
  %number = load i64, ptr %number.at
  ret i64 %number
}

; Carry out the first steps of the tape. Returns whether all results fit in 64 bits.
define internal i1 @evaluate(ptr %sizes, ptr %values, i64 %count) #0 {
entry:
  br label %next
next:
  %place = phi i64 [ 0, %entry ], [ %place.next, %keep ]
  %more = icmp slt i64 %place, %count
  br i1 %more, label %fetch, label %done
fetch:
  %step.at = getelementptr %Step, ptr @tape, i64 %place
  %step = load %Step, ptr %step.at
  %operation = extractvalue %Step %step, 0
  %left = extractvalue %Step %step, 1
  %right = extractvalue %Step %step, 2
  switch i64 %operation, label %binary [ i64 0, label %keep  i64 1, label %size ]
size:
  %given = call i64 @at(ptr %sizes, i64 %left)
  br label %keep
binary:
  %a = call i64 @at(ptr %values, i64 %left)
  %b = call i64 @at(ptr %values, i64 %right)
  switch i64 %operation, label %max [ i64 2, label %add  i64 3, label %multiply  i64 4, label %divide  i64 5, label %min ]
add:
  %sum = call { i64, i1 } @llvm.sadd.with.overflow.i64(i64 %a, i64 %b)
  br label %check
multiply:
  %product = call { i64, i1 } @llvm.smul.with.overflow.i64(i64 %a, i64 %b)
  br label %check
check:
  %pair = phi { i64, i1 } [ %sum, %add ], [ %product, %multiply ]
  %exact = extractvalue { i64, i1 } %pair, 0
  %overflows = extractvalue { i64, i1 } %pair, 1
  br i1 %overflows, label %done, label %keep
divide:
  ; floor(a / b) is ~(~a / b) for a negative a.
  %sign = ashr i64 %a, 63
  %folded = xor i64 %a, %sign
  %divided = udiv i64 %folded, %b
  %quotient = xor i64 %divided, %sign
  br label %keep
min:
  %least = call i64 @llvm.smin.i64(i64 %a, i64 %b)
  br label %keep
max:
  %greatest = call i64 @llvm.smax.i64(i64 %a, i64 %b)
  br label %keep
keep:
  %value = phi i64 [ %left, %fetch ], [ %given, %size ], [ %exact, %check ], [ %quotient, %divide ],
                   [ %least, %min ], [ %greatest, %max ]
  %value.at = getelementptr i64, ptr %values, i64 %place
  store i64 %value, ptr %value.at
  %place.next = add i64 %place, 1
  br label %next
done:
  %fits = phi i1 [ true, %next ], [ false, %check ]
  ret i1 %fits
}

; Evaluate the tape as far as the shapes, and return the status of the first guard that fails.
define internal i32 @check(ptr %sizes, ptr %values) #0 {
entry:
  %fits = call i1 @evaluate(ptr %sizes, ptr %values, i64 $checked_steps)
  br i1 %fits, label %next, label %refuse
next:
  %guard = phi i64 [ 0, %entry ], [ %guard.next, %test ]
  %more = icmp slt i64 %guard, $guards
  br i1 %more, label %test, label %pass
test:
  %place = call i64 @at(ptr @guards, i64 %guard)
  %value = call i64 @at(ptr %values, i64 %place)
  %guard.next = add i64 %guard, 1
  %holds = icmp sge i64 %value, 0
  br i1 %holds, label %next, label %refuse
refuse:
  %reason = phi i64 [ 0, %entry ], [ %guard.next, %test ]
  %narrow = trunc i64 %reason to i32
  %status = add i32 %narrow, $BAD_SIZES
  ret i32 %status
pass:
  ret i32 $OK
}

; Write the shape of tensor `number` of the `count` that start at `start`.
define internal i32 @shape(ptr %sizes, i32 %number, i32 %start, i32 %count, ptr %shape) #0 {
entry:
  %values = alloca [$checked_steps x i64]
  %exists = icmp ult i32 %number, %count
  br i1 %exists, label %measure, label %done
measure:
  %checked = call i32 @check(ptr %sizes, ptr %values)
  %narrow = add i32 %start, %number
  %tensor = zext i32 %narrow to i64
  %following = add i64 %tensor, 1
  %first = call i64 @at(ptr @extent.starts, i64 %tensor)
  %end = call i64 @at(ptr @extent.starts, i64 %following)
  %sound = icmp eq i32 %checked, $OK
  br i1 %sound, label %next, label %done
next:
  %extent = phi i64 [ %first, %measure ], [ %extent.next, %write ]
  %more = icmp slt i64 %extent, %end
  br i1 %more, label %write, label %done
write:
  %place = call i64 @at(ptr @extents, i64 %extent)
  %value = call i64 @at(ptr %values, i64 %place)
  %axis = sub i64 %extent, %first
  %axis.at = getelementptr i64, ptr %shape, i64 %axis
  store i64 %value, ptr %axis.at
  %extent.next = add i64 %extent, 1
  br label %next
done:
  %status = phi i32 [ $BAD_ARGUMENT, %entry ], [ %checked, %measure ], [ $OK, %next ]
  ret i32 %status
}

define i32 @${name}_input_shape(ptr %sizes, i32 %number, ptr %shape) #0 {
  %status = call i32 @shape(ptr %sizes, i32 %number, i32 0, i32 $inputs, ptr %shape)
  ret i32 %status
}

define i32 @${name}_output_shape(ptr %sizes, i32 %number, ptr %shape) #0 {
  %status = call i32 @shape(ptr %sizes, i32 %number, i32 $inputs, i32 $outputs, ptr %shape)
  ret i32 %status
}

define ptr @${name}_message(i32 %status) #0 {
  %known = icmp ult i32 %status, $statuses
  %unused = sub i32 $BAD_SIZES, 1
  %place = select i1 %known, i32 %status, i32 %unused
  %message.at = getelementptr ptr, ptr @messages, i32 %place
  %message = load ptr, ptr %message.at
  ret ptr %message
}

; As `allocate` in memory.py, but not zeroed. Returns null if there is no memory.
define internal ptr @allocate(i64 %size) #0 {
entry:
  %threshold = udiv i64 $huge_page, 4
  %large = icmp uge i64 %size, %threshold
  %alignment = select i1 %large, i64 $huge_page, i64 $alignment
  %margin = add i64 %alignment, $spare_bytes
  %padded = call i64 @llvm.uadd.sat.i64(i64 %size, i64 %margin)
  %mask = sub i64 0, %alignment
  %length = and i64 %padded, %mask
  %block = call ptr @aligned_alloc(i64 %alignment, i64 %length)
  %got = icmp ne ptr %block, null
  %worthwhile = and i1 %got, %large
  br i1 %worthwhile, label %advise, label %done
advise:
  call i32 @madvise(ptr %block, i64 %length, i32 14) ; MADV_HUGEPAGE
  br label %done
done:
  ret ptr %block
}

; Fill `count` entries of the table with addresses in a block, at the offsets that lie in `values` at `places`.
; Without values, the places are the offsets.
define internal void @address(ptr %entries, i64 %count, ptr %block, ptr %places, ptr %values) #0 {
entry:
  %direct = icmp eq ptr %values, null
  br label %next
next:
  %number = phi i64 [ 0, %entry ], [ %number.next, %write ]
  %more = icmp slt i64 %number, %count
  br i1 %more, label %fetch, label %done
fetch:
  %place = call i64 @at(ptr %places, i64 %number)
  br i1 %direct, label %write, label %look.up
look.up:
  %value = call i64 @at(ptr %values, i64 %place)
  br label %write
write:
  %offset = phi i64 [ %place, %fetch ], [ %value, %look.up ]
  %address = getelementptr i8, ptr %block, i64 %offset
  %entry.at = getelementptr ptr, ptr %entries, i64 %number
  store ptr %address, ptr %entry.at
  %number.next = add i64 %number, 1
  br label %next
done:
  ret void
}

; Append ever smaller chunks for the tasks from `start` to `end`, as `_halves` in sharing.py does. Returns the new count.
define internal i64 @cut(ptr %chunks, i64 %before, %Call %call, i64 %start, i64 %end, i64 %grain, i64 %most) #0 {
entry:
  %function = extractvalue %Call %call, 0
  %slots = extractvalue %Call %call, 1
  %with.function = insertvalue %Chunk poison, ptr %function, 0
  %with.slots = insertvalue %Chunk %with.function, ptr %slots, 1
  br label %next
next:
  %count = phi i64 [ %before, %entry ], [ %count.next, %next ]
  %first = phi i64 [ %start, %entry ], [ %stop, %next ]
  %allowed = phi i64 [ %most, %entry ], [ %allowed.next, %next ]
  %left = sub i64 %end, %first
  %is.long = icmp sgt i64 %left, %grain
  %may.cut = icmp sgt i64 %allowed, 1
  %cuts = and i1 %is.long, %may.cut
  %half = lshr i64 %left, 1
  %middle = sub i64 %end, %half
  %stop = select i1 %cuts, i64 %middle, i64 %end
  %with.first = insertvalue %Chunk %with.slots, i64 %first, 2
  %chunk = insertvalue %Chunk %with.first, i64 %stop, 3
  %chunk.at = getelementptr %Chunk, ptr %chunks, i64 %count
  store %Chunk %chunk, ptr %chunk.at
  %count.next = add i64 %count, 1
  %allowed.next = sub i64 %allowed, 1
  br i1 %cuts, label %next, label %done
done:
  ret i64 %count.next
}

; Append one thread's chunks for one phase. Calls too small for all threads go to them in turn.
define internal i64 @queue(ptr %chunks, i64 %before, ptr %values, i64 %phase, i64 %thread, i64 %threads) #0 {
entry:
  %following = add i64 %phase, 1
  %first.call = call i64 @at(ptr @phase.starts, i64 %phase)
  %end.call = call i64 @at(ptr @phase.starts, i64 %following)
  %alone = icmp eq i64 %threads, 1
  %most = select i1 %alone, i64 1, i64 $most_chunks
  br label %next
next:
  %number = phi i64 [ %first.call, %entry ], [ %number.next, %advance ]
  %count = phi i64 [ %before, %entry ], [ %count.next, %advance ]
  %rank = phi i64 [ %thread, %entry ], [ %rank.next, %advance ]
  %more = icmp slt i64 %number, %end.call
  br i1 %more, label %divide, label %done
divide:
  %call.at = getelementptr %Call, ptr @calls, i64 %number
  %call = load %Call, ptr %call.at
  %tasks.place = extractvalue %Call %call, 2
  %cycles.place = extractvalue %Call %call, 3
  %signed.tasks = call i64 @at(ptr %values, i64 %tasks.place)
  %signed.cycles = call i64 @at(ptr %values, i64 %cycles.place)
  %tasks = call i64 @llvm.smax.i64(i64 %signed.tasks, i64 0)
  %cycles = call i64 @llvm.smax.i64(i64 %signed.cycles, i64 1)
  %worth = udiv i64 %cycles, $cycles_for_a_thread
  %wanted = call i64 @llvm.smax.i64(i64 %worth, i64 1)
  %possible = call i64 @llvm.smin.i64(i64 %threads, i64 %tasks)
  %parts = call i64 @llvm.smin.i64(i64 %wanted, i64 %possible)
  %takes.part = icmp slt i64 %rank, %parts
  br i1 %takes.part, label %take, label %advance
take:
  %each = udiv i64 %tasks, %parts
  %extra = urem i64 %tasks, %parts
  %even = mul i64 %each, %rank
  %earlier.extra = call i64 @llvm.smin.i64(i64 %rank, i64 %extra)
  %start = add i64 %even, %earlier.extra
  %has.extra = icmp slt i64 %rank, %extra
  %own.extra = zext i1 %has.extra to i64
  %own = add i64 %each, %own.extra
  %end = add i64 %start, %own
  ; The grain is the most tasks that are not worth halving.
  %cost.or.zero = udiv i64 %cycles, %tasks
  %cost = call i64 @llvm.smax.i64(i64 %cost.or.zero, i64 1)
  %two.chunks = mul i64 $cycles_for_a_chunk, 2
  %grain.or.zero = udiv i64 %two.chunks, %cost
  %grain = call i64 @llvm.smax.i64(i64 %grain.or.zero, i64 1)
  %appended = call i64 @cut(ptr %chunks, i64 %count, %Call %call, i64 %start, i64 %end, i64 %grain, i64 %most)
  br label %advance
advance:
  %count.next = phi i64 [ %count, %divide ], [ %appended, %take ]
  %idle = sub i64 %threads, %parts
  %turned = add i64 %rank, %idle
  %rank.next = urem i64 %turned, %threads
  %number.next = add i64 %number, 1
  br label %next
done:
  ret i64 %count
}

; Fill in the chunks and the bounds of a job.
define internal void @share(ptr %job, ptr %values, i64 %available) #0 {
entry:
  %fields = load %Job, ptr %job
  %chunks = extractvalue %Job %fields, 0
  %bounds = extractvalue %Job %fields, 1
  %cycles = call i64 @at(ptr %values, i64 $cycles)
  %is.short = icmp slt i64 %cycles, $cycles_to_wake
  %threads = select i1 %is.short, i64 1, i64 %available
  %threads.at = getelementptr %Job, ptr %job, i64 0, i32 3
  store i64 %threads, ptr %threads.at
  %queues = mul i64 %threads, $phases
  br label %next
next:
  %queue = phi i64 [ 0, %entry ], [ %queue.next, %fill ]
  %count = phi i64 [ 0, %entry ], [ %count.next, %fill ]
  %bound.at = getelementptr i64, ptr %bounds, i64 %queue
  store i64 %count, ptr %bound.at
  %more = icmp slt i64 %queue, %queues
  br i1 %more, label %fill, label %done
fill:
  %phase = udiv i64 %queue, %threads
  %thread = urem i64 %queue, %threads
  %count.next = call i64 @queue(ptr %chunks, i64 %count, ptr %values, i64 %phase, i64 %thread, i64 %threads)
  %queue.next = add i64 %queue, 1
  br label %next
done:
  ret void
}

; Make the session's job suit these sizes.
define internal i32 @prepare(ptr %session, ptr %sizes) #0 {
entry:
  %job = getelementptr %Session, ptr %session, i64 0, i32 2
  %threads.at = getelementptr %Session, ptr %session, i64 0, i32 3
  %memory.at = getelementptr %Session, ptr %session, i64 0, i32 7
  %capacity.at = getelementptr %Session, ptr %session, i64 0, i32 8
  %prepared.at = getelementptr %Session, ptr %session, i64 0, i32 9
  %table = getelementptr %Session, ptr %session, i64 0, i32 10
  %values = getelementptr %Session, ptr %session, i64 0, i32 11
  %known.sizes = getelementptr %Table, ptr %table, i64 0, i32 4
  %size.bytes = mul i64 $sizes, 8
  %difference = call i32 @memcmp(ptr %sizes, ptr %known.sizes, i64 %size.bytes)
  %same = icmp eq i32 %difference, 0
  %prepared = load i1, ptr %prepared.at
  %ready = and i1 %same, %prepared
  br i1 %ready, label %done, label %measure
measure:
  store i1 false, ptr %prepared.at
  %checked = call i32 @check(ptr %sizes, ptr %values)
  %sound = icmp eq i32 %checked, $OK
  br i1 %sound, label %evaluate, label %done
evaluate:
  %fits = call i1 @evaluate(ptr %sizes, ptr %values, i64 $steps)
  br i1 %fits, label %count, label %done
count:
  %threads = load i64, ptr %threads.at
  %arena.bytes = call i64 @at(ptr %values, i64 $arena_bytes)
  %stride = call i64 @at(ptr %values, i64 $scratch_bytes)
  %counter.count = add i64 %threads, 1
  %counter.end = getelementptr %Counter, ptr null, i64 %counter.count
  %counter.bytes = ptrtoint ptr %counter.end to i64
  %scratch.offset = add i64 %arena.bytes, %counter.bytes
  %all.scratch = call { i64, i1 } @llvm.smul.with.overflow.i64(i64 %stride, i64 %threads)
  %scratch.bytes = extractvalue { i64, i1 } %all.scratch, 0
  %overflows = extractvalue { i64, i1 } %all.scratch, 1
  %needed = call i64 @llvm.uadd.sat.i64(i64 %scratch.offset, i64 %scratch.bytes)
  br i1 %overflows, label %done, label %compare
compare:
  %old = load ptr, ptr %memory.at
  %capacity = load i64, ptr %capacity.at
  %enough = icmp ule i64 %needed, %capacity
  br i1 %enough, label %place, label %grow
grow:
  call void @free(ptr %old)
  %new = call ptr @allocate(i64 %needed)
  store ptr %new, ptr %memory.at
  %got = icmp ne ptr %new, null
  %new.capacity = select i1 %got, i64 %needed, i64 0
  store i64 %new.capacity, ptr %capacity.at
  br i1 %got, label %place, label %done
place:
  %memory = phi ptr [ %old, %compare ], [ %new, %grow ]
  %temporaries = getelementptr %Table, ptr %table, i64 0, i32 3
  call void @address(ptr %temporaries, i64 $temporaries, ptr %memory, ptr @offsets, ptr %values)
  call ptr @memcpy(ptr %known.sizes, ptr %sizes, i64 %size.bytes)
  %scratch = getelementptr i8, ptr %memory, i64 %scratch.offset
  %counters = getelementptr i8, ptr %memory, i64 %arena.bytes
  %before = load %Job, ptr %job
  %with.scratch = insertvalue %Job %before, ptr %scratch, 5
  %with.stride = insertvalue %Job %with.scratch, i64 %stride, 6
  %after = insertvalue %Job %with.stride, ptr %counters, 7
  store %Job %after, ptr %job
  call void @share(ptr %job, ptr %values, i64 %threads)
  store i1 true, ptr %prepared.at
  br label %done
done:
  %status = phi i32 [ $OK, %entry ], [ %checked, %measure ], [ $BAD_SIZES, %evaluate ], [ $BAD_SIZES, %count ],
                    [ $NO_MEMORY, %grow ], [ $OK, %place ]
  ret i32 %status
}

define i32 @${name}_run(ptr %session, ptr %sizes, ptr %inputs, ptr %outputs) #0 {
entry:
  %mutex = getelementptr %Session, ptr %session, i64 0, i32 1
  call i32 @pthread_mutex_lock(ptr %mutex)
  %prepared = call i32 @prepare(ptr %session, ptr %sizes)
  %ready = icmp eq i32 %prepared, $OK
  br i1 %ready, label %launch, label %done
launch:
  %job = getelementptr %Session, ptr %session, i64 0, i32 2
  %table = getelementptr %Session, ptr %session, i64 0, i32 10
  %output.entries = getelementptr %Table, ptr %table, i64 0, i32 1
  %input.bytes = mul i64 $inputs, 8
  %output.bytes = mul i64 $outputs, 8
  call ptr @memcpy(ptr %table, ptr %inputs, i64 %input.bytes)
  call ptr @memcpy(ptr %output.entries, ptr %outputs, i64 %output.bytes)
  %failed = call i64 @run(ptr %session, ptr %job, ptr null)
  %sound = icmp slt i64 %failed, 0
  %ran = select i1 %sound, i32 $OK, i32 $BAD_INDEX
  br label %done
done:
  %status = phi i32 [ %prepared, %entry ], [ %ran, %launch ]
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret i32 %status
}

; Each word is folded and given an odd weight, so a change to any one of them changes the sum.
define internal i64 @checksum(ptr %weights) #0 {
entry:
  %words = udiv i64 $weight_bytes, 8
  br label %next
next:
  %place = phi i64 [ 0, %entry ], [ %place.next, %add ]
  %sum = phi i64 [ 0, %entry ], [ %sum.next, %add ]
  %more = icmp slt i64 %place, %words
  br i1 %more, label %add, label %done
add:
  %word.at = getelementptr i64, ptr %weights, i64 %place
  %word = load i64, ptr %word.at
  %high = lshr i64 %word, 32
  %folded = xor i64 %word, %high
  %place.next = add i64 %place, 1
  %odd = add i64 %place, %place.next
  %term = mul i64 %folded, %odd
  %sum.next = add i64 %sum, %term
  br label %next
done:
  ret i64 %sum
}

define internal i32 @read_weights(ptr %path, ptr %weights) #0 {
entry:
  %file = call ptr @fopen(ptr %path, ptr @read.mode)
  %missing = icmp eq ptr %file, null
  br i1 %missing, label %done, label %read
read:
  ; Asking for one byte too many finds a file that is too long.
  %asked = add i64 $weight_bytes, 1
  %got = call i64 @fread(ptr %weights, i64 1, i64 %asked, ptr %file)
  call i32 @fclose(ptr %file)
  %whole = icmp eq i64 %got, $weight_bytes
  br i1 %whole, label %verify, label %done
verify:
  %sum = call i64 @checksum(ptr %weights)
  %matches = icmp eq i64 %sum, $checksum
  %verdict = select i1 %matches, i32 $OK, i32 $BAD_WEIGHTS
  br label %done
done:
  %status = phi i32 [ $NO_WEIGHTS, %entry ], [ $BAD_WEIGHTS, %read ], [ %verdict, %verify ]
  ret i32 %status
}

; Start the workers. If one cannot start, the others do its share.
define internal void @start(ptr %session, ptr %workers, i64 %threads) #0 {
entry:
  %started.at = getelementptr %Session, ptr %session, i64 0, i32 5
  br label %next
next:
  %started = phi i64 [ 0, %entry ], [ %id, %create ]
  store i64 %started, ptr %started.at
  %id = add i64 %started, 1
  %more = icmp slt i64 %id, %threads
  br i1 %more, label %create, label %done
create:
  %worker = getelementptr %Worker, ptr %workers, i64 %started
  %id.at = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %handle.at = getelementptr %Worker, ptr %worker, i64 0, i32 2
  store ptr %session, ptr %worker
  store i64 %id, ptr %id.at
  %error = call i32 @pthread_create(ptr %handle.at, ptr null, ptr @serve, ptr %worker)
  %runs = icmp eq i32 %error, 0
  br i1 %runs, label %next, label %done
done:
  ret void
}

; Give a zeroed session its memory, its weights and its threads. Closing it frees whatever it got.
define internal i32 @fill(ptr %session, ptr %path, i64 %threads) #0 {
entry:
  %condition = getelementptr %Pool, ptr %session, i64 0, i32 1
  %mutex = getelementptr %Session, ptr %session, i64 0, i32 1
  %job = getelementptr %Session, ptr %session, i64 0, i32 2
  %threads.at = getelementptr %Session, ptr %session, i64 0, i32 3
  %workers.at = getelementptr %Session, ptr %session, i64 0, i32 4
  %weights.at = getelementptr %Session, ptr %session, i64 0, i32 6
  %table = getelementptr %Session, ptr %session, i64 0, i32 10
  call i32 @pthread_mutex_init(ptr %session, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  ; One more of each keeps the request from being for nothing, which may be answered with null.
  %chunks.a.thread = add i64 $chunks_a_thread, 1
  %chunk.count = mul i64 %threads, %chunks.a.thread
  %queues = mul i64 %threads, $phases
  %bound.count = add i64 %queues, 1
  %chunks = call ptr @calloc(i64 %chunk.count, i64 32)
  %bounds = call ptr @calloc(i64 %bound.count, i64 8)
  %workers = call ptr @calloc(i64 %threads, i64 24)
  %weights = call ptr @allocate(i64 $weight_bytes)
  %with.chunks = insertvalue %Job zeroinitializer, ptr %chunks, 0
  %with.bounds = insertvalue %Job %with.chunks, ptr %bounds, 1
  %with.phases = insertvalue %Job %with.bounds, i64 $phases, 2
  %with.table = insertvalue %Job %with.phases, ptr %table, 4
  store %Job %with.table, ptr %job
  store i64 %threads, ptr %threads.at
  store ptr %workers, ptr %workers.at
  store ptr %weights, ptr %weights.at
  %no.chunks = icmp eq ptr %chunks, null
  %no.bounds = icmp eq ptr %bounds, null
  %no.workers = icmp eq ptr %workers, null
  %no.weights = icmp eq ptr %weights, null
  %no.job = or i1 %no.chunks, %no.bounds
  %no.rest = or i1 %no.workers, %no.weights
  %lacking = or i1 %no.job, %no.rest
  br i1 %lacking, label %done, label %read
read:
  %verdict = call i32 @read_weights(ptr %path, ptr %weights)
  %sound = icmp eq i32 %verdict, $OK
  br i1 %sound, label %finish, label %done
finish:
  %constants = getelementptr %Table, ptr %table, i64 0, i32 2
  call void @address(ptr %constants, i64 $constants, ptr %weights, ptr @constants, ptr null)
  call void @start(ptr %session, ptr %workers, i64 %threads)
  br label %done
done:
  %status = phi i32 [ $NO_MEMORY, %entry ], [ %verdict, %read ], [ $OK, %finish ]
  ret i32 %status
}

define i32 @${name}_open(ptr %path, i32 %asked, ptr %result) #0 {
entry:
  store ptr null, ptr %result
  %in.range = icmp ule i32 %asked, $most_threads
  br i1 %in.range, label %ask.processor, label %done
ask.processor:
  %supported = call i1 @is_supported()
  br i1 %supported, label %create, label %done
create:
  %session.end = getelementptr %Session, ptr null, i64 1
  %session.bytes = ptrtoint ptr %session.end to i64
  %session = call ptr @calloc(i64 1, i64 %session.bytes)
  %got = icmp ne ptr %session, null
  br i1 %got, label %fill, label %done
fill:
  %is.default = icmp eq i32 %asked, 0
  %narrow = select i1 %is.default, i32 $threads, i32 %asked
  %threads = zext i32 %narrow to i64
  %filled = call i32 @fill(ptr %session, ptr %path, i64 %threads)
  %sound = icmp eq i32 %filled, $OK
  br i1 %sound, label %hand.over, label %give.up
hand.over:
  store ptr %session, ptr %result
  br label %done
give.up:
  call void @release(ptr %session)
  br label %done
done:
  %status = phi i32 [ $BAD_ARGUMENT, %entry ], [ $BAD_PROCESSOR, %ask.processor ], [ $NO_MEMORY, %create ],
                    [ $OK, %hand.over ], [ %filled, %give.up ]
  ret i32 %status
}

define internal void @free_field(ptr %field) #0 {
  %block = load ptr, ptr %field
  call void @free(ptr %block)
  ret void
}

define internal void @release(ptr %session) #0 {
entry:
  %chunks.at = getelementptr %Session, ptr %session, i64 0, i32 2, i32 0
  %bounds.at = getelementptr %Session, ptr %session, i64 0, i32 2, i32 1
  %workers.at = getelementptr %Session, ptr %session, i64 0, i32 4
  %started.at = getelementptr %Session, ptr %session, i64 0, i32 5
  %weights.at = getelementptr %Session, ptr %session, i64 0, i32 6
  %memory.at = getelementptr %Session, ptr %session, i64 0, i32 7
  %workers = load ptr, ptr %workers.at
  %started = load i64, ptr %started.at
  call void @dismiss(ptr %session)
  br label %next
next:
  %number = phi i64 [ 0, %entry ], [ %number.next, %join ]
  %more = icmp slt i64 %number, %started
  br i1 %more, label %join, label %free
join:
  %handle.at = getelementptr %Worker, ptr %workers, i64 %number, i32 2
  %handle = load i64, ptr %handle.at
  call i32 @pthread_join(i64 %handle, ptr null)
  %number.next = add i64 %number, 1
  br label %next
free:
  call void @free_field(ptr %chunks.at)
  call void @free_field(ptr %bounds.at)
  call void @free_field(ptr %workers.at)
  call void @free_field(ptr %weights.at)
  call void @free_field(ptr %memory.at)
  call void @free(ptr %session)
  ret void
}

define void @${name}_close(ptr %session) #0 {
entry:
  %exists = icmp ne ptr %session, null
  br i1 %exists, label %release, label %done
release:
  call void @release(ptr %session)
  br label %done
done:
  ret void
}
