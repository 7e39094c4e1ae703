"""Generate the driver, which runs a program's kernels and distributes their tasks among threads.

Each thread is assigned a contiguous range of tasks, which keeps neighbouring data in one cache, and then steals from
the other ranges, so a descheduled worker delays one task at most. Workers spin briefly between kernels and then sleep
on a CPython lock, which is portable and does not need the GIL.
"""

from partita.ir.dtypes import BOOL
from partita_cpu.codegen.builder import FunctionBuilder, ModuleBuilder, Pointer, Value, Variable
from partita_cpu.codegen.target import Target
from partita_cpu.runtime import abi

_SPINS = 20_000  # About half a millisecond.
_SPINS_PER_YIELD = 1024
_BACKOFF_MICROSECONDS = 30


def build_driver_module(target: Target) -> ModuleBuilder:
    module = ModuleBuilder(target)
    run_tasks, run_parallel = FunctionBuilder(module, "run_tasks", 3), FunctionBuilder(module, "run_parallel", 6)
    _emit_run_tasks(run_tasks)
    _emit_run_parallel(run_parallel, run_tasks)
    _emit_worker_main(FunctionBuilder(module, "worker_main", 1), run_tasks)
    _emit_run_program(FunctionBuilder(module, "run", 3), run_parallel)
    return module


def _get_worker_state(pool: Pointer, worker_index: Value) -> Pointer:
    return pool + (worker_index * abi.WORKER_STATE_WORDS + abi.FIRST_WORKER_STATE)


def emit_pause(builder: FunctionBuilder) -> None:
    if builder.target.is_x86:
        builder.call_external("llvm.x86.sse2.pause", "void")
    else:
        builder.call_external("llvm.aarch64.isb", "void", "i32 15")


def _emit_spin(builder: FunctionBuilder, pool: Pointer, spin_count: Variable) -> None:
    """Spin once, yielding periodically: on an oversubscribed machine the awaited thread may need this processor."""
    emit_pause(builder)
    spin_count.value += 1
    with builder.emit_if(spin_count.value % _SPINS_PER_YIELD < 1):
        builder.emit_call(pool[abi.YIELD])


def _emit_run_tasks(builder: FunctionBuilder) -> None:
    """Run tasks until none is left.

    A kernel call cannot end while a claimed task is unreported, so fields read after a claim belong to that call.
    """
    address, own_index, scratch = builder.parameters
    pool, finished_count, thread_count = builder.to_pointer(address), builder.new_variable(0), builder.new_variable(1)
    visited_count = builder.new_variable(0)
    builder.to_pointer(scratch)[abi.SCRATCH_TAG] = 0
    with builder.emit_loop() as break_unless:
        break_unless(visited_count.value < thread_count.value)
        worker_index = own_index + visited_count.value
        wraps = (visited_count.value > 0) & (worker_index >= thread_count.value)
        worker_state = _get_worker_state(pool, builder.select(wraps, worker_index - thread_count.value, worker_index))
        with builder.emit_loop() as retry_while:
            retry_while(worker_state.load_acquire(abi.REMAINING_TASKS) > 0)
            remaining = worker_state.update_atomic("sub", abi.REMAINING_TASKS, 1)
            retry_while(remaining > 0)
            thread_count.value = pool[abi.ACTIVE_THREADS]
            kernel, block, task = pool[abi.KERNEL], pool[abi.BLOCK], worker_state[abi.END_TASK] - remaining
            with builder.emit_if(builder.emit_call(kernel, block, task, scratch) > 0):
                pool.store_release(abi.FAILED, 1)
            finished_count.value += 1
        visited_count.value += 1
    with builder.emit_if(finished_count.value > 0):
        pool.update_atomic("add", abi.FINISHED_TASKS, finished_count.value)


def _emit_run_parallel(builder: FunctionBuilder, run_tasks: FunctionBuilder) -> None:
    """Run one kernel call on several threads, as thread 0, and return whether it failed."""
    address, thread_count, kernel, block, task_count, scratch = builder.parameters
    pool = builder.to_pointer(address)
    pool[abi.KERNEL], pool[abi.BLOCK], pool[abi.ACTIVE_THREADS] = kernel, block, thread_count
    pool.store_release(abi.FINISHED_TASKS, 0)
    with builder.emit_for(0, thread_count) as position:
        worker_index = thread_count - 1 - position
        worker_state, end = _get_worker_state(pool, worker_index), (worker_index + 1) * task_count // thread_count
        worker_state[abi.END_TASK] = end
        worker_state.store_release(abi.REMAINING_TASKS, end - worker_index * task_count // thread_count)
    with builder.emit_for(1, thread_count) as worker_index:
        worker_state = _get_worker_state(pool, worker_index)
        with (
            builder.emit_if(worker_state.load_acquire(abi.ASLEEP) > 0),
            builder.emit_if(worker_state.update_atomic("xchg", abi.ASLEEP, 0) > 0),
        ):
            builder.emit_call(pool[abi.RELEASE], worker_state[abi.WAKE_LOCK])
    spin_count = builder.new_variable(0)
    builder.emit_call(run_tasks, address, 0, scratch)
    with builder.emit_loop() as break_unless:
        break_unless(pool.load_acquire(abi.FINISHED_TASKS) < task_count)
        # Other threads may have emptied this thread's range before it read the thread count.
        with builder.emit_for(1, builder.select(spin_count.value > 0, 0, thread_count)) as worker_index:
            builder.emit_call(run_tasks, address, worker_index, scratch)
        _emit_spin(builder, pool, spin_count)
        with builder.emit_if(spin_count.value > _SPINS):
            builder.emit_call(pool[abi.ACQUIRE], pool[abi.BACKOFF_LOCK], _BACKOFF_MICROSECONDS, 0)
    failed = pool.load_acquire(abi.FAILED)
    with builder.emit_if(failed > 0):
        pool.store_release(abi.FAILED, 0)
    builder.emit_return(failed)


def _emit_worker_main(builder: FunctionBuilder, run_tasks: FunctionBuilder) -> None:
    worker_state = builder.to_pointer(builder.parameters[0])
    pool, spin_count = builder.to_pointer(worker_state[abi.WORKER_POOL]), builder.new_variable(0)
    with builder.emit_loop():
        with builder.emit_if(worker_state.load_acquire(abi.REMAINING_TASKS) > 0):
            builder.emit_call(run_tasks, pool, worker_state[abi.WORKER_INDEX], worker_state[abi.WORKER_SCRATCH])
            spin_count.value = 0
        _emit_spin(builder, pool, spin_count)
        with builder.emit_if(spin_count.value > _SPINS):
            # Missing a kernel call that starts now is harmless: other threads steal its tasks.
            worker_state.update_atomic("xchg", abi.ASLEEP, 1)
            builder.emit_call(pool[abi.ACQUIRE], worker_state[abi.WAKE_LOCK], -1, 0)  # No timeout.
            spin_count.value = 0


def _emit_signal_check(builder: FunctionBuilder, pool: Pointer) -> Value:
    """Run Python's signal handlers, and return whether one raised. Its exception stays set."""
    state = builder.emit_call(pool[abi.ACQUIRE_GIL])
    status = builder.emit_call(pool[abi.CHECK_SIGNALS])
    builder.emit_call(pool[abi.RELEASE_GIL], state)
    return status & 1


def _emit_run_program(builder: FunctionBuilder, run_parallel: FunctionBuilder) -> None:
    """Run a `LinkedProgram`'s call table, and return whether a check failed or the run was cancelled.

    Each argument word of an entry is an address, or the complement of an index in the frame.
    """
    (descriptor, arrays), scratch = map(builder.to_pointer, builder.parameters[:2]), builder.parameters[2]
    block, frame = builder.to_pointer(scratch + abi.SCRATCH_BYTES), builder.to_pointer(scratch + abi.FRAME_START)
    first_array = descriptor[abi.SLOT_COUNT] + descriptor[abi.SIZE_COUNT]
    with builder.emit_for(0, first_array) as index:
        value, is_slot = descriptor[abi.HEADER_WORDS + index], index < descriptor[abi.SLOT_COUNT]
        frame[index] = value + builder.select(is_slot, scratch, 0)
    with builder.emit_for(0, descriptor[abi.ARRAY_COUNT]) as index:
        frame[first_array + index] = builder.to_pointer(arrays[abi.TUPLE_ITEMS + index])[abi.ARRAY_DATA]
    block[abi.TILES], block[abi.ZEROS] = descriptor[abi.CALL_TILES], descriptor[abi.CALL_ZEROS]
    block[abi.THREADS] = max_threads = descriptor[abi.THREAD_COUNT]

    pool, cursor = builder.to_pointer(descriptor[abi.CALL_POOL]), builder.new_variable(0)
    failed, has_pool = builder.new_variable(0), builder.new_variable(False, BOOL)
    last_poll_time = builder.new_variable(0)
    with builder.emit_loop() as break_unless:
        break_unless((cursor.value < descriptor[abi.CALL_COUNT]) & (failed.value < 1))
        entry = builder.to_pointer(builder.to_pointer(descriptor[abi.CALL_TABLE])[cursor.value])
        kernel, argument_count = entry[0], entry[1]
        with builder.emit_for(0, argument_count) as index:
            word = entry[2 + index]
            block[abi.NEXT_WEIGHTS + index] = builder.select(word < 0, frame[builder.maximum(~word, 0)], word)
        observer = pool[abi.OBSERVER]
        with builder.emit_if(observer > 0):
            builder.emit_call(observer, entry, frame, 0)
        task_count = builder.emit_call(kernel, block, -1, scratch)
        cursor.value += builder.select(task_count < 0, task_count - abi.JUMP, 0) + 1
        with builder.emit_if(task_count < 0):
            cancel_callback = pool.load_acquire(abi.CANCEL_CALLBACK)
            with builder.emit_if(cancel_callback > 0):
                failed.value |= builder.emit_call(cancel_callback)
            # Checking for signals needs the GIL, so a loop does it once a second. An observer is Python code, which
            # must not be called while an exception is set.
            now = builder.emit_call(pool[abi.CLOCK], 0)
            with builder.emit_if((last_poll_time.value > 0) & (now > last_poll_time.value) & (observer < 1)):
                failed.value |= _emit_signal_check(builder, pool)
            last_poll_time.value = now
        thread_count = builder.minimum(max_threads, task_count)
        # The pool serves one run at a time; a concurrent run uses only its calling thread.
        with builder.emit_if((thread_count > 1) & ~has_pool.value), builder.emit_if(pool.load_acquire(abi.BUSY) < 1):
            has_pool.value = pool.update_atomic("xchg", abi.BUSY, 1) < 1
        is_parallel = (thread_count > 1) & has_pool.value
        with builder.emit_if(is_parallel):
            failed.value |= builder.emit_call(run_parallel, pool, thread_count, kernel, block, task_count, scratch)
        builder.to_pointer(scratch)[abi.SCRATCH_TAG] = 0
        with builder.emit_for(0, builder.select(is_parallel, 0, task_count)) as task:
            failed.value |= builder.emit_call(kernel, block, task, scratch)
        with builder.emit_if(observer > 0):
            builder.emit_call(observer, entry, frame, 1)
    with builder.emit_if(has_pool.value):
        pool.store_release(abi.BUSY, 0)
    builder.emit_return(failed.value)
