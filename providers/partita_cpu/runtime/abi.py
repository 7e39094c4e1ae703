"""The memory layouts that generated code and the runtime share. Field indices count 64-bit words.

A kernel is `kernel(block, task, scratch)`. It runs one task and returns nonzero if a run-time check failed; for a
negative `task` it returns the task count. `scratch` is thread-local memory.
"""

import ctypes

ENTRY_POINT = "kernel"
JUMP = -(1 << 32)  # A kernel branches by returning `JUMP + distance` as its task count.

# The argument block. The kernel's buffers start at FIRST_ARGUMENT, and its sizes follow them.
# NEXT_WEIGHTS is the address of the first weights that a later kernel streams, for prefetching.
THREADS, TILES, ZEROS, NEXT_WEIGHTS, NEXT_WEIGHT_BYTES, FIRST_ARGUMENT = range(6)
ZERO_COUNT = 2048  # float32 zeros at ZEROS, which kernels read for rows in the padding.

# A workspace holds the calling thread's scratch, the argument block, the frame and the arena, in that order.
SCRATCH_BYTES = 3 << 20
L2_SCRATCH_BYTES = 1 << 19  # The part of the scratch that fits the L2 cache.
SCRATCH_TAG = SCRATCH_BYTES // 8 - 1  # 0, unless an earlier task of the same kernel call has set it on this thread.
BLOCK_BYTES = 1 << 12
FRAME_START = SCRATCH_BYTES + BLOCK_BYTES

# The call descriptor. The offsets of the arena's slots start at HEADER_WORDS, and the sizes follow them.
CALL_TABLE, CALL_COUNT, THREAD_COUNT, CALL_POOL, CALL_TILES, CALL_ZEROS = range(6)
SLOT_COUNT, SIZE_COUNT, ARRAY_COUNT, HEADER_WORDS = range(6, 10)

# The thread pool's state. Fields that different threads write are 128 bytes apart.
BUSY, ACQUIRE, RELEASE, BACKOFF_LOCK, OBSERVER, CANCEL_CALLBACK = range(6)
CLOCK, ACQUIRE_GIL, CHECK_SIGNALS, RELEASE_GIL, YIELD = range(6, 11)
KERNEL, BLOCK, ACTIVE_THREADS = range(16, 19)
FINISHED_TASKS, FAILED = 32, 33
FIRST_WORKER_STATE, WORKER_STATE_WORDS = 48, 32
# The state of one worker.
REMAINING_TASKS, END_TASK = 0, 1
ASLEEP, WAKE_LOCK, WORKER_SCRATCH, WORKER_POOL, WORKER_INDEX = range(16, 21)

# Fields of a CPython tuple and of a NumPy array. Reading them in native code saves a microsecond per array.
TUPLE_ITEMS = tuple.__basicsize__ // 8
ARRAY_DATA = object.__basicsize__ // 8
PYTHON_ABI = f"{TUPLE_ITEMS} {ARRAY_DATA}"  # Part of the cache key of code that reads them.

# run(call descriptor, tuple of input and output arrays, workspace)
RUN_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
# observer(call table entry, frame, is_after), called before and after each kernel.
OBSERVER_TYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
# Polled at each taken jump. A nonzero result fails the call.
CANCEL_CALLBACK_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64)
