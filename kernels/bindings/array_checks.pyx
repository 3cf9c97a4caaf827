"""Converts Python arguments to raw pointers. Every array is validated here before a kernel runs.

`name` is the argument's name, for error messages. The results do not own their memory.
These functions are not inline: a copy at each call would triple the compilation time.
"""

from cpython.object cimport PyObject

cdef extern from *:
    """
    static _Thread_local PyObject* retained_arrays;
    """
    PyObject* retained_arrays  # a borrowed list that receives each validated array, or NULL

cdef enum:
    ANY_SIZE = -1

cdef enum Access:
    READ, WRITE


cdef void set_retained_arrays(PyObject* arrays) noexcept:
    global retained_arrays
    retained_arrays = arrays


cdef tuple check_tuple(object value, str name, Py_ssize_t length):
    """Type a tuple or NamedTuple as a tuple, whose items are then read without method calls."""
    if not isinstance(value, tuple) or len(<tuple>value) != length:
        raise TypeError(f"{name} must be a tuple of {length} items, got {value!r}")
    return <tuple>value


cdef int raise_dtype_error(object value, str name, int type_number) except -1:
    actual = f"dtype {value.dtype}" if cnp.PyArray_Check(value) else type(value).__name__
    expected = cnp.PyArray_DescrFromType(type_number)
    raise TypeError(f"{name} must be an array of {expected}, got {actual}")


cdef cnp.ndarray check_array(object value, str name, int type_number, Access access):
    if not cnp.PyArray_Check(value) or cnp.PyArray_TYPE(value) != type_number:
        raise_dtype_error(value, name, type_number)
    if not cnp.PyArray_ISBEHAVED_RO(value):
        raise ValueError(f"{name} must be aligned and in native byte order")
    if access == WRITE and not cnp.PyArray_ISWRITEABLE(value):
        raise ValueError(f"{name} must be writable, but is read-only")
    if retained_arrays != NULL:
        (<list>retained_arrays).append(value)
    return <cnp.ndarray>value


cdef MatrixView view_matrix(
    object value, str name, Py_ssize_t row_count, Py_ssize_t column_count, Access access
) except *:
    """View a 2-D float32 array with contiguous rows. Either count may be ANY_SIZE."""
    cdef cnp.ndarray array = check_array(value, name, cnp.NPY_FLOAT32, access)
    if (
        cnp.PyArray_NDIM(array) != 2
        or row_count not in (ANY_SIZE, cnp.PyArray_DIM(array, 0))
        or column_count not in (ANY_SIZE, cnp.PyArray_DIM(array, 1))
    ):
        rows = "any" if row_count == ANY_SIZE else row_count
        columns = "any" if column_count == ANY_SIZE else column_count
        raise ValueError(f"{name} has shape {value.shape}, expected ({rows}, {columns})")
    cdef MatrixView view = MatrixView(
        data=<float*>cnp.PyArray_DATA(array),
        row_count=cnp.PyArray_DIM(array, 0),
        column_count=cnp.PyArray_DIM(array, 1),
        row_stride=cnp.PyArray_STRIDE(array, 0) // 4,
    )
    if view.row_count and view.column_count > 1 and cnp.PyArray_STRIDE(array, 1) != 4:
        raise ValueError(f"{name} must have contiguous rows, got strides {value.strides}")
    return view


cdef MatrixView view_optional_matrix(
    object value, str name, Py_ssize_t row_count, Py_ssize_t column_count, Access access
) except *:
    """Like `view_matrix`, but None gives a view whose data is NULL."""
    if value is None:
        return MatrixView(NULL, row_count, column_count, 0)
    return view_matrix(value, name, row_count, column_count, access)


cdef void* view_vector(
    object value, str name, int type_number, Py_ssize_t length, Access access
) except? NULL:
    """Return the data of a contiguous 1-D array, or NULL for None."""
    if value is None:
        return NULL
    cdef cnp.ndarray array = check_array(value, name, type_number, access)
    if cnp.PyArray_NDIM(array) != 1 or cnp.PyArray_DIM(array, 0) != length:
        raise ValueError(f"{name} has shape {value.shape}, expected ({length},)")
    if not cnp.PyArray_IS_C_CONTIGUOUS(array):
        raise ValueError(f"{name} must be contiguous, got strides {value.strides}")
    return cnp.PyArray_DATA(array)


cdef float* view_floats(
    object value, str name, Py_ssize_t length, Access access
) except? NULL:
    return <float*>view_vector(value, name, cnp.NPY_FLOAT32, length, access)


cdef double* view_doubles(
    object value, str name, Py_ssize_t length, Access access
) except? NULL:
    return <double*>view_vector(value, name, cnp.NPY_FLOAT64, length, access)


cdef const Py_ssize_t* view_indices(
    object value, str name, Py_ssize_t length, Py_ssize_t limit
) except? NULL:
    """Return the data of an intp vector whose values are in range(limit), or NULL for None."""
    cdef Py_ssize_t* indices = <Py_ssize_t*>view_vector(value, name, cnp.NPY_INTP, length, READ)
    cdef Py_ssize_t i
    if indices != NULL:
        for i in range(length):
            if not 0 <= indices[i] < limit:
                raise IndexError(f"{name}[{i}] is {indices[i]}, outside the range [0, {limit})")
    return indices
