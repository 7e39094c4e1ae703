"""Generate the builtin function behind every fast call. `runtime/fast_path.py` defines its record."""

from partita.ir.dtypes import INT32, INT64
from partita_cpu.codegen.builder import BYTE, FunctionBuilder, ModuleBuilder, Operand, Pointer, Value
from partita_cpu.codegen.target import Target
from partita_cpu.runtime import fast_path as layout
from partita_cpu.runtime.abi import ARRAY_DATA, TUPLE_ITEMS


def build_fast_path_module(target: Target) -> ModuleBuilder:
    builder = FunctionBuilder(ModuleBuilder(target), "fast_path", 2)
    bound_object, inputs = map(builder.to_pointer, builder.parameters)
    record = builder.to_pointer(builder.to_pointer(bound_object[TUPLE_ITEMS])[ARRAY_DATA])
    state, cursor = builder.to_pointer(record[layout.STATE]), builder.new_variable(layout.HEADER_WORDS)

    def read_words(count: Operand = 1) -> Pointer:
        words = record + cursor.value
        cursor.value += count
        return words

    def call_function(field: int, *arguments: Operand | Pointer) -> Value:
        return builder.emit_call(record[field], *arguments)

    def decline_if(condition: Value) -> None:
        with builder.emit_if(condition):
            call_function(layout.INCREF, record[layout.NONE])
            builder.emit_return(record[layout.NONE])

    def check_equal(actual: Value, expected: Value) -> None:
        decline_if(actual.to(INT64).compare("ne", expected))

    decline_if(state[layout.PAUSED] > 0)
    decline_if(inputs[layout.TUPLE_SIZE] < record[layout.INPUT_COUNT])
    with builder.emit_for(0, record[layout.INPUT_COUNT]) as index:
        array = builder.to_pointer(inputs[TUPLE_ITEMS + index])
        check_equal(array[layout.OBJECT_TYPE], record[layout.NDARRAY])
        check_equal(array[layout.ARRAY_DTYPE], read_words()[0])
        check_equal((array + layout.ARRAY_RANK).cast(INT32)[0], rank := read_words()[0])
        decline_if(((array + layout.ARRAY_FLAGS).cast(INT32)[0] & layout.C_CONTIGUOUS) < 1)
        with builder.emit_for(0, rank) as axis:
            check_equal(builder.to_pointer(array[layout.ARRAY_SHAPE])[axis], read_words()[0])
        with builder.emit_for(0, read_words()[0]) as offset:
            check_equal(builder.to_pointer(array[ARRAY_DATA], BYTE)[offset], read_words()[0])

    decline_if(state.update_atomic("xchg", layout.BUSY, 1) > 0)
    results = call_function(layout.NEW_LIST, record[layout.OUTPUT_COUNT])

    def check_allocation(address: Value) -> None:
        with builder.emit_if(address.compare("eq", 0)):  # Python has set the exception.
            state.store_release(layout.BUSY, 0)
            call_function(layout.DECREF, results)
            builder.emit_return(0)

    check_allocation(results)
    with builder.emit_for(0, record[layout.INPUT_COUNT]) as index:
        state[TUPLE_ITEMS + index] = inputs[TUPLE_ITEMS + index]
    with builder.emit_for(0, record[layout.OUTPUT_COUNT]) as index:
        dtype, rank = read_words()[0], read_words()[0]
        call_function(layout.INCREF, dtype)  # The array steals this reference.
        result = call_function(layout.NEW_ARRAY, record[layout.NDARRAY], dtype, rank, read_words(rank), 0, 0, 0, 0)
        check_allocation(result)
        call_function(layout.SET_ITEM, results, index, result)
        state[TUPLE_ITEMS + record[layout.INPUT_COUNT] + index] = result

    thread_state = call_function(layout.SAVE_THREAD)
    failed = call_function(layout.RUN, record[layout.DESCRIPTOR], state, record[layout.WORKSPACE]) > 0
    state.store_release(layout.BUSY, 0)
    call_function(layout.RESTORE_THREAD, thread_state)
    with builder.emit_if(failed):
        call_function(layout.DECREF, results)
        with builder.emit_if(call_function(layout.GET_ERROR).compare("ne", 0)):  # A signal handler has raised.
            builder.emit_return(0)
    decline_if(failed)
    builder.emit_return(results)
    return builder.module
