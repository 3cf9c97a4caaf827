"""SIMD types and operations. Everything that differs between instruction sets is in this file."""

cdef extern from * nogil:
    """
    #include <stdint.h>
    #include <string.h>
    #if defined(__x86_64__)
    #include <immintrin.h>
    #endif

    #if defined(__AVX512F__)
    #define LANES 16
    #define MAP_LANES(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), \\
                         f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
    #elif defined(__AVX2__)
    #define LANES 8
    #define MAP_LANES(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
    #else
    #define LANES 4
    #define MAP_LANES(f) f(0), f(1), f(2), f(3)
    #endif
    #if defined(__AVX512F__) || defined(__aarch64__)
    #define REGISTER_COUNT 32
    #else
    #define REGISTER_COUNT 16
    #endif

    typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
    typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
    typedef int32_t ivec __attribute__((vector_size(4 * LANES)));

    #define EVEN_LANE(i) (i / 4 * 4 + i % 2 * 2 + i % 4 / 2 * LANES)
    #define ODD_LANE(i) (EVEN_LANE(i) + 1)
    #define EVEN_QUAD(i) (i / 4 * 8 + i % 4)
    #define ODD_QUAD(i) ((EVEN_QUAD(i) + 4) % (2 * LANES))
    #if defined(__clang__)
    #define SHUFFLE(a, b, f) __builtin_shufflevector(a, b, MAP_LANES(f))
    #else
    #define SHUFFLE(a, b, f) __builtin_shuffle(a, b, (ivec){MAP_LANES(f)})
    #endif
    #define unzip_even(a, b, stage) \\
        ((stage) < 2 ? SHUFFLE(a, b, EVEN_LANE) : SHUFFLE(a, b, EVEN_QUAD))
    #define unzip_odd(a, b, stage) \\
        ((stage) < 2 ? SHUFFLE(a, b, ODD_LANE) : SHUFFLE(a, b, ODD_QUAD))
    #define get_lane_indices() ((uvec){MAP_LANES()})
    #define prefetch_for_read(address) __builtin_prefetch(address, 0, 2)
    #define prefetch_for_write(address) __builtin_prefetch(address, 1, 3)
    #define splat(x) ((float)(x) - (vec){0})
    #define bitcast_to_uint(v) ((uvec)(v))
    #define bitcast_to_float(v) ((vec)(v))
    #define convert_to_float(v) __builtin_convertvector((ivec)(v), vec)
    static inline vec select_less(vec a, vec b, vec if_true, vec if_false) {
        ivec mask = a < b;
        return (vec)((mask & (ivec)if_true) | (~mask & (ivec)if_false));
    }
    #define select_clamped(clamp, if_clamped, if_free) \\
        select_less(clamp, splat(__builtin_inff()), if_clamped, if_free)

    #if defined(__AVX512F__)
    #define vector_fma _mm512_fmadd_ps
    #define vector_sqrt _mm512_sqrt_ps
    #define vector_rsqrt _mm512_rsqrt14_ps
    /* An integer test, because a bfloat16 pair can look like a denormal, which equals 0. */
    #define get_nonzero_mask(v) _mm512_test_epi32_mask((__m512i)(v), _mm512_set1_epi32(0x7FFFFFFF))
    #define load_partial(source, count) _mm512_maskz_loadu_ps((1u << (count)) - 1, source)
    #define store_partial(out, v, count) _mm512_mask_storeu_ps(out, (1u << (count)) - 1, v)
    #elif defined(__AVX2__)
    #define vector_fma _mm256_fmadd_ps
    #define vector_sqrt _mm256_sqrt_ps
    static inline vec vector_rsqrt(vec v) {
        vec estimate = _mm256_rsqrt_ps(v);  /* 12 bits, which one Newton step doubles */
        return estimate * vector_fma(v * estimate, estimate * -0.5f, splat(1.5f));
    }
    #define get_nonzero_mask(v) _mm256_movemask_ps((vec)((v) != 0))
    #define PREFIX_MASK(count) ((__m256i)((ivec)get_lane_indices() < (int)(count)))
    #define load_partial(source, count) _mm256_maskload_ps(source, PREFIX_MASK(count))
    /* A masked store takes over 20 cycles on Zen 1 to 3. */
    static inline void store_partial(float *out, vec v, int count) {
        __m128 part = _mm256_castps256_ps128(v);
        if (count & 4) {
            _mm_storeu_ps(out, part);
            part = _mm256_extractf128_ps(v, 1);
            out += 4;
        }
        if (count & 2) {
            _mm_storel_pi((__m64 *)out, part);
            part = _mm_movehl_ps(part, part);
            out += 2;
        }
        if (count & 1) _mm_store_ss(out, part);
    }
    #else
    #define vector_fma(a, b, c) ((a) * (b) + (c))
    #define LANE_SQRT(i) __builtin_sqrtf(v[i])
    static inline vec vector_sqrt(vec v) { return (vec){MAP_LANES(LANE_SQRT)}; }
    #define vector_rsqrt(v) (1 / vector_sqrt(v))
    static inline int get_nonzero_mask(vec v) {
        ivec lane_bits = (v != 0) & (ivec){1, 2, 4, 8};
        return lane_bits[0] | lane_bits[1] | lane_bits[2] | lane_bits[3];
    }
    static inline vec load_partial(const float *source, int count) {
        vec v = {0};
        memcpy(&v, source, 4 * count);
        return v;
    }
    static inline void store_partial(float *out, vec v, int count) { memcpy(out, &v, 4 * count); }
    #endif

    /* An AVX2 tile needs all 16 registers. Without these constraints, GCC uses one for a copy or
       a constant and spills an accumulator, which halves the speed. */
    #if defined(__AVX2__) && REGISTER_COUNT == 16
    #define XMM(i) "xmm" #i
    #define clobber_registers() __asm__ volatile("" ::: MAP_LANES(XMM), XMM(8), XMM(9), XMM(10), \\
                                                 XMM(11), XMM(12), XMM(13), XMM(14), XMM(15))
    static inline vec fma_in_place(vec a, vec b, vec c) {
        __asm__("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
        return c;
    }
    #else
    #define clobber_registers()
    #define fma_in_place vector_fma
    #endif

    /* Inline assembly instead of -mavx512bf16, so that this build also runs without bfloat16. */
    #if defined(__AVX512F__)
    #define BUILD_HAS_BFLOAT16 1
    #define cpu_has_bfloat16() (__builtin_cpu_supports("avx512bf16") != 0)
    static inline vec fma_bfloat16(vec a, vec b, vec c) {
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
        return c;
    }
    #else
    #define BUILD_HAS_BFLOAT16 0
    #define cpu_has_bfloat16() 0
    #define fma_bfloat16(a, b, c) (c)
    #endif

    /* AVX-512 processors add integers on the ports that multiply, so int16 would gain nothing. */
    #if defined(__AVX2__) && !defined(__AVX512F__)
    #define BUILD_HAS_INT16 1
    static inline vec multiply_add_int16(vec a, vec b, vec c) {
        vec products;
        __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(c), "=&x"(products)
                : "x"(a), "x"(b));
        return c;
    }
    /* These have half as many integer multipliers as FMA units, which cancels the gain. */
    #define cpu_has_fast_int16() !(__builtin_cpu_is("amdfam15h") || __builtin_cpu_is("amdfam17h") \\
                                   || __builtin_cpu_is("haswell") || __builtin_cpu_is("broadwell"))
    #define max_magnitude(a, b) \\
        ((vec)_mm256_max_epi32((__m256i)(a), (__m256i)((uvec)(b) & 0x7FFFFFFF)))
    #else
    #define BUILD_HAS_INT16 0
    #define multiply_add_int16(a, b, c) (c)
    #define cpu_has_fast_int16() 0
    #define max_magnitude(a, b) (a)
    #endif

    #if defined(__x86_64__)
    #define keep_in_register(v) __asm__("" : "+v"(v))
    #define get_float_mode _mm_getcsr
    #define set_float_mode _mm_setcsr
    #define FLUSH_DENORMALS_MODE 0x9FC0
    #else
    #define keep_in_register(v)
    #if defined(__aarch64__)
    static inline unsigned int get_float_mode(void) {
        unsigned long long mode;
        __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
        return mode;
    }
    static inline void set_float_mode(unsigned long long mode) {
        __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
    }
    #define FLUSH_DENORMALS_MODE (1 << 24)
    #else
    #define get_float_mode() 0
    #define set_float_mode(mode) (void)(mode)
    #define FLUSH_DENORMALS_MODE 0
    #endif
    #endif
    """
    enum:
        LANES  # floats per vector
        REGISTER_COUNT
        FLUSH_DENORMALS_MODE
        BUILD_HAS_BFLOAT16
        BUILD_HAS_INT16

    # Cython treats these as scalars, and the C compiler applies the operators to every lane.
    ctypedef float vec
    ctypedef unsigned int uvec

    vec splat(float x)  # x in every lane
    vec fma "vector_fma"(vec a, vec b, vec c)  # a * b + c
    vec fma_bfloat16(vec a, vec b, vec c)  # adds both products of lanes from `pack_bfloat16` to c
    vec multiply_add_int16(vec a, vec b, vec c)  # likewise for `pack_int16`, to the int32 in c
    vec max_magnitude(vec a, vec b)  # max(a, abs(b)) for a >= 0, propagating NaN; int16 builds only
    vec fma_in_place(vec a, vec b, vec c)  # `fma` with register operands, into the register of c
    vec vector_sqrt(vec v)
    vec vector_rsqrt(vec v)  # 1 / sqrt(v), accurate to at least 14 bits
    vec select_less(vec a, vec b, vec if_true, vec if_false)  # per lane, by a < b
    vec select_clamped(vec clamp, vec if_clamped, vec if_free)  # NaN in `clamp` means free
    # Every other element of a, then of b. The elements are lanes within each 128-bit block in
    # stages 0 and 1, and whole blocks later, because those shuffles are fast on every CPU.
    vec unzip_even(vec a, vec b, int stage)
    vec unzip_odd(vec a, vec b, int stage)
    unsigned int get_nonzero_mask(vec v)  # one bit per lane
    void keep_in_register(vec v)  # keeps the compiler from reloading v for every use
    void clobber_registers()
    uvec get_lane_indices()
    uvec bitcast_to_uint(vec v)
    vec bitcast_to_float(uvec v)
    vec convert_to_float(uvec v)
    vec load_partial(const float* source, int count)
    void store_partial(float* out, vec v, int count)

    bint cpu_has_bfloat16()
    bint cpu_has_fast_int16()
    unsigned int get_float_mode()
    void set_float_mode(unsigned int mode)

    int count_trailing_zeros "__builtin_ctzll"(unsigned long long mask)
    int count_set_bits "__builtin_popcountll"(unsigned long long mask)
    # A prefetch never faults, so the address may be out of bounds.
    void prefetch_for_read(const void* address)  # into the L2 cache
    void prefetch_for_write(const void* address)

cdef enum:
    CACHE_LINE_BYTES = 64
    CACHE_LINE_FLOATS = 16


cdef inline Py_ssize_t ceil_div(Py_ssize_t dividend, Py_ssize_t divisor) noexcept nogil:
    return (dividend + divisor - 1) // divisor


cdef inline void* align_to_cache_line(void* address) noexcept nogil:
    return <void*>((<size_t>address + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES * CACHE_LINE_BYTES)


cdef inline vec load_vector(const float* source, Py_ssize_t remaining) noexcept nogil:
    """Load from a row that has `remaining` more values. Lanes past its end are zero."""
    if remaining >= LANES:
        return (<const vec*>source)[0]
    return load_partial(source, max(remaining, 0))


cdef inline void store_vector(float* out, vec v, Py_ssize_t remaining) noexcept nogil:
    """Store to a row that has `remaining` > 0 more values. Lanes past its end are dropped."""
    if remaining >= LANES:
        (<vec*>out)[0] = v
    else:
        store_partial(out, v, remaining)


cdef inline float get_lane(const vec* v, Py_ssize_t lane) noexcept nogil:
    return (<const float*>v)[lane]


cdef inline vec mask_tail(vec v, Py_ssize_t remaining) noexcept nogil:
    """Zero the lanes from index `remaining` on."""
    return select_less(convert_to_float(get_lane_indices()), splat(remaining), v, splat(0))


cdef inline vec pack_bfloat16(vec low, vec high) noexcept nogil:
    """Round both to bfloat16, the upper half of a float32, and pack one pair into each lane."""
    cdef uvec low_half = (bitcast_to_uint(low) + 0x8000U) >> 16
    cdef uvec high_half = (bitcast_to_uint(high) + 0x8000U) & 0xFFFF0000U
    return bitcast_to_float(low_half | high_half)


cdef inline void transpose_square(vec* square) noexcept nogil:
    """Transpose LANES vectors in place."""
    cdef vec unzipped[LANES]
    cdef int i, stage
    for stage in range(count_trailing_zeros(LANES)):
        for i in range(LANES // 2):
            unzipped[i] = unzip_even(square[2 * i], square[2 * i + 1], stage)
            unzipped[i + LANES // 2] = unzip_odd(square[2 * i], square[2 * i + 1], stage)
        for i in range(LANES):
            square[i] = unzipped[i]


cdef inline vec sum_square_rows(const vec* square) noexcept nogil:
    """Return the vector whose lane i is the sum of the lanes of square[i]."""
    cdef vec tree[2 * LANES]
    cdef int i, stage
    for i in range(LANES):
        tree[i] = square[i]
    for i in range(LANES - 1):
        stage = 0 if i < LANES * 3 // 4 else 2
        tree[LANES + i] = (
            unzip_even(tree[2 * i], tree[2 * i + 1], stage)
            + unzip_odd(tree[2 * i], tree[2 * i + 1], stage)
        )
    return tree[2 * LANES - 2]


cdef inline float sum_lanes(vec v) noexcept nogil:
    cdef int stage
    for stage in range(count_trailing_zeros(LANES)):
        v = unzip_even(v, v, stage) + unzip_odd(v, v, stage)
    return get_lane(&v, 0)
