"""`SparseTensor` against SciPy."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import partita
from partita import SparseTensor

coo, csr = SparseTensor.sparse_coo_from_numpy, SparseTensor.sparse_csr_from_numpy
make_block_sparse = SparseTensor.blocksparse_from_numpy
deterministic_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@st.composite
def draw_matrices(draw):
    """Draw an unsorted, possibly empty matrix with duplicates, and a block shape that divides its shape."""
    block = draw(st.tuples(st.integers(1, 3), st.integers(1, 3)))
    rows, columns = (side * draw(st.integers(1, 4)) for side in block)
    entry = st.tuples(st.integers(0, rows - 1), st.integers(0, columns - 1), st.integers(0, 9))
    i, j, values = np.array(draw(st.lists(entry, max_size=12)), int).reshape(-1, 3).T
    dtype = draw(st.sampled_from(["float32", "float64", "int8", "int64", "uint32", "bool"]))
    return sparse.coo_array((values.astype(dtype), (i, j)), (rows, columns)), block


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@deterministic_settings
@given(draw_matrices(), st.sampled_from(["coo", "csr", "csc", "bsr", "lil", "dok"]))
def test_every_format_round_trips(case, source):
    matrix, block = case
    expected = matrix.toarray()
    start = SparseTensor.from_scipy(matrix.tobsr(block) if source == "bsr" else matrix.asformat(source))
    forms = [start.to_coo(), start.to_coo(linear=True), start.to_csr(), start.to_blocksparse(block)]
    for tensor in start, start.copy(), SparseTensor.from_dense(expected), *forms:
        assert_equal(tensor.to_dense(), expected)
        assert_equal(tensor.to_scipy().toarray(), expected)
        assert_equal(SparseTensor.from_scipy(tensor.to_scipy()).to_dense(), expected)
        onnx.checker.check_sparse_tensor(proto := tensor.to_proto("w"))
        assert_equal(SparseTensor.from_proto(proto).to_dense(), expected)
    assert [tensor.to_scipy().format for tensor in forms] == ["coo", "coo", "csr", "bsr"]
    expected_csr = matrix.tocsr()
    actual_csr = SparseTensor.from_scipy(matrix).to_csr().as_csrc_view()
    assert actual_csr.inner().tolist() == expected_csr.indices.tolist()
    assert actual_csr.outer().tolist() == expected_csr.indptr.tolist()


@deterministic_settings
@given(st.lists(st.integers(0, 3), max_size=4), st.sampled_from(["float16", "int32", "U1"]))
def test_any_rank_and_element_type(shape, dtype):
    dense = np.asarray(np.random.default_rng(0).integers(0, 3, shape)).astype(dtype)
    if dtype == "U1":
        dense = np.where(dense == "0", "", dense).astype(object)
    tensor = SparseTensor.from_dense(dense)
    for form in tensor, tensor.to_coo(), SparseTensor.from_proto(tensor.to_proto()):
        assert_equal(form.to_dense(), dense)


@deterministic_settings
@given(draw_matrices(), st.sampled_from(["coo", "linear", "csr", "block"]), st.booleans())
def test_borrowed_buffers_are_shared_and_retained(case, form, copy):
    matrix, block = case
    model = SparseTensor.from_dense(matrix.toarray() + np.eye(*matrix.shape))
    build, model = {
        "coo": (coo, model.to_coo()),
        "linear": (coo, model),
        "csr": (csr, model.to_csr()),
        "block": (make_block_sparse, model.to_blocksparse(block)),
    }[form]
    arrays = [array.copy() for array in (model.values(), *model.layout.arrays)]
    tensor = build(model.shape, *arrays, copy=copy)
    stored = tensor.values(), *tensor.layout.arrays
    assert list(map(np.shares_memory, stored, arrays)) == [not copy] * len(stored)
    assert not any(array.flags.writeable for array in stored)
    arrays[0] *= 2
    references = list(map(weakref.ref, arrays))
    del arrays, stored
    assert [reference() is None for reference in references] == [copy] * len(references)
    assert_equal(tensor.to_dense(), model.to_dense() * (1 if copy else 2))
    del tensor
    assert all(reference() is None for reference in references)


def test_view_keeps_scipys_buffers_alive():
    matrix = sparse.csr_array(np.eye(3))
    view = SparseTensor.from_scipy(matrix).as_csrc_view()
    assert np.shares_memory(view.inner(), matrix.indices)
    del matrix
    gc.collect()
    assert view.inner().tolist() == [0, 1, 2]


def test_fully_sparse_tensors():
    none = np.zeros(0, np.float32)
    forms = coo([2, 2], none, []), csr([2, 2], none, [], []), csr([2, 2], none, [], [0, 0, 0])
    for tensor in (*forms, make_block_sparse([2, 2], none, [])):
        assert_equal(tensor.to_dense(), np.zeros((2, 2), np.float32))
        assert tensor.to_scipy().nnz == tensor.to_csr().values().size == 0


def test_shape_beyond_int64_element_count():
    tensor = coo([2**40] * 3, [1.0, 2.0], [[5, 2**39, 7]] * 2)
    again = SparseTensor.from_proto(tensor.to_proto())
    assert again.as_coo_view().indices().tolist() == [[5, 2**39, 7]]
    assert again.values().tolist() == [3]


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (coo, ([2, 2], [1, 2, 3], [0, 4, 9]), r"index 1 is 4, outside \[0, 4\)"),
        (coo, ([2, 2], [1, 2], [[0, -1], [5, 0]]), r"index 0 is \[0, -1\], outside \[2, 2\]"),
        (coo, ([2, 2], [1, 2], [0]), r"indices has shape \[1\]; expected \[2\]"),
        (coo, ([2, 2], [1], [0.5]), "indices has dtype float64; expected an integer"),
        (coo, ([2, -2], [1], [0]), "expected non-negative"),
        (coo, ([2], ["a", "b", "c"], [1, 0, 1]), "index 2 is a duplicate"),
        (coo, ([2], [1], [0], "cuda"), "ort_device is 'cuda'; expected 'cpu'"),
        (csr, ([2], [1], [0], [0, 1]), "expected rank 2"),
        (csr, ([2, 2], [1, 2], [0], [0, 1, 2]), r"inner_indices .* expected \[2\]"),
        (csr, ([2, 2], [1, 2], [0, 1], [0, 2]), r"outer_indices .* expected \[3\]"),
        (csr, ([2, 2], [1, 2], [0, 1], [1, 1, 2]), "row offset 0 is 1"),
        (csr, ([3, 2], [1, 2], [0, 1], [0, 2, 1, 2]), "row offset 2 is 1; expected 2 to 2"),
        (csr, ([2, 2], [1, 2], [0, 1], [0, 1, 1]), "row offset 2 is 1; expected 2, the number"),
        (csr, ([2, 2], [1, 2], [0, 2], [0, 1, 2]), "column index 1 is 2"),
        (make_block_sparse, ([4, 4], np.ones((3, 2, 1)), [[0], [0]]), "expected divisors of dense_shape"),
        (
            make_block_sparse,
            ([4, 4], np.ones((2, 2, 2)), [[0, 1], [0, 2]]),
            r"block index 1 is \[1, 2\]",
        ),
    ],
)
def test_errors_name_the_first_bad_index(build, arguments, message):
    with pytest.raises(partita.InvalidArgument, match=message):
        build(*arguments)


def test_onnxruntimes_accessors():
    tensor = coo([2, 2], np.array([1, 2], np.float32), np.array([0, 1, 1, 0]), "cpu")
    assert tensor.as_coo_view().indices().tolist() == [[0, 1], [1, 0]]
    assert tensor.format() == partita.OrtSparseFormat.ORT_SPARSE_COO
    assert (tensor.dense_shape(), tensor.device_name()) == ([2, 2], "cpu")
    value = partita.OrtValue.ort_value_from_sparse_tensor(tensor)
    assert value.is_sparse_tensor() and not value.is_tensor()
    assert value.as_sparse_tensor() is tensor
    assert value.data_type() == "sparse_tensor(float)"
    for wrong in value.numpy, tensor.as_csrc_view, tensor.as_blocksparse_view:
        with pytest.raises(partita.InvalidArgument):
            wrong()


def test_import_does_not_load_scipy():
    code = "import partita, sys; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
