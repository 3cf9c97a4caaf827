"""Counter-based random numbers: a draw is a hash of (seed, counter, row, unit), without state."""

from libc.stdint cimport uint32_t, uint64_t

from runtime.simd cimport convert_to_float, fma, get_lane_indices, splat, uvec, vec, vector_sqrt
from runtime.vector_math cimport vector_abs, vector_log, vector_sin


cdef inline uint64_t split_key(uint64_t key, uint64_t index) noexcept nogil:
    """Return subkey `index` of `key`. The constants are those of Vigna's SplitMix64."""
    key += (index + 1) * 0x9E3779B97F4A7C15ULL
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9ULL
    key = (key ^ (key >> 27)) * 0x94D049BB133111EBULL
    return key ^ (key >> 31)


cdef inline uint64_t derive_call_key(uint64_t seed, uint64_t counter) noexcept nogil:
    """Return the key for all draws of one kernel call."""
    return split_key(split_key(seed, 0), counter)


cdef inline vec draw_uniform(uint64_t key, Py_ssize_t first_unit) noexcept nogil:
    """Return 24-bit draws in [0, 1) for LANES units. The multipliers are Wellons's lowbias32."""
    cdef uint32_t offset = <uint32_t>first_unit * 0x9E3779B9U + <uint32_t>key
    cdef uint32_t upper_key = key >> 32
    cdef uvec hashes = get_lane_indices() * 0x9E3779B9U + offset
    hashes = (hashes ^ (hashes >> 16)) * 0x7FEB352DU
    # Mixing in half of the key here keeps one row's draws from being a shifted copy of another's.
    hashes = (hashes ^ (hashes >> 15) ^ upper_key) * 0x846CA68BU
    return convert_to_float((hashes ^ (hashes >> 16)) >> 8) * splat(1.0 / 16777216)


cdef inline vec draw_normal(uint64_t key, Py_ssize_t first_unit) noexcept nogil:
    """Return standard normal draws for LANES units, by the Box-Muller transform."""
    cdef vec log_uniform = vector_log(splat(1) - draw_uniform(key, first_unit))
    cdef vec radius = vector_sqrt(vector_abs(splat(2) * log_uniform))
    cdef vec uniform = draw_uniform(split_key(key, 0), first_unit)
    cdef vec angle = fma(uniform, splat(3.141592653589793), splat(-1.5707963267948966))
    return radius * vector_sin(angle)
