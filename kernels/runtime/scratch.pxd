"""Thread-local scratch buffers, which persist between calls and so stay in their core's cache."""

from libc.stdlib cimport free
from posix.stdlib cimport posix_memalign

from runtime.simd cimport CACHE_LINE_BYTES, vec

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned int pthread_key_t
    int pthread_key_create(pthread_key_t* key, void (*destructor)(void*) noexcept nogil)
    void* pthread_getspecific(pthread_key_t key)
    int pthread_setspecific(pthread_key_t key, const void* value)

cdef extern from * nogil:
    """
    #include <pthread.h>
    static pthread_key_t scratch_keys[2];
    """
    pthread_key_t scratch_keys[2]

cdef enum:
    PRIVATE_SCRATCH = 0  # used by one worker
    SHARED_SCRATCH = 1  # owned by the calling thread, and used by all workers of its launch
    PAGE_BYTES = 4096


cdef inline void initialize_scratch() noexcept nogil:
    pthread_key_create(&scratch_keys[<int>PRIVATE_SCRATCH], free)
    pthread_key_create(&scratch_keys[<int>SHARED_SCRATCH], free)


cdef inline vec* get_scratch(int kind, Py_ssize_t vector_count) noexcept nogil:
    """Return this thread's uninitialized buffer of `kind`, or NULL if it cannot be allocated."""
    cdef Py_ssize_t byte_count = vector_count * sizeof(vec)
    cdef void* block = pthread_getspecific(scratch_keys[kind])
    # The first cache line of a block is a header that holds its capacity.
    if block == NULL or (<Py_ssize_t*>block)[0] < byte_count:
        free(block)
        if posix_memalign(&block, PAGE_BYTES, CACHE_LINE_BYTES + byte_count) == 0:
            (<Py_ssize_t*>block)[0] = byte_count
        else:
            block = NULL
        pthread_setspecific(scratch_keys[kind], block)
    if block == NULL:
        return NULL
    return <vec*>(<char*>block + <int>CACHE_LINE_BYTES)


cdef inline vec* get_shared_scratch(Py_ssize_t vector_count) except NULL nogil:
    cdef vec* buffer = get_scratch(SHARED_SCRATCH, vector_count)
    if buffer == NULL:
        with gil:
            raise MemoryError(f"cannot allocate {vector_count * sizeof(vec)} bytes of scratch")
    return buffer
