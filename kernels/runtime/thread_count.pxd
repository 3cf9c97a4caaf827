"""The policy for how many threads a kernel uses. `choose_thread_count` makes the decision.

Results do not depend on the thread count, so two controllers may lower it at any time:

- The step autotuner times short training steps on all threads and on one. Which is faster depends
  on the latency between cores, which the host of a virtual machine can change at any time.
- The contention backoff releases cores while other processes need them. OpenMP threads spin, so
  one that is descheduled stalls the others for a time slice at every launch.
"""

from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #else
    #define omp_set_num_threads(count)
    #define omp_get_max_threads() 1
    #endif

    #define MIN_STALL_SECONDS 0.0005
    #define MAX_SECONDS_PER_STALL 0.004
    #define STALL_BUDGET_SECONDS 0.009
    #define STALL_DECAY_RATE 0.25
    #define MIN_BACKOFF_SECONDS 0.1
    #define MAX_BACKOFF_SECONDS 2.0
    #define BACKOFF_RESET_SECONDS 0.5
    #define MAX_SHORT_STEP_SECONDS 200e-6

    static struct {
        double stall_seconds, last_stall_time, backoff_seconds, backoff_end_time;
        int thread_limit;
    } contention;
    static _Thread_local int autotuned_thread_limit;
    """
    void omp_set_num_threads(int count)
    int omp_get_max_threads()

    const double MIN_STALL_SECONDS  # shorter delays are ignored
    const double MAX_SECONDS_PER_STALL  # so that a single stall cannot exhaust the budget
    const double STALL_BUDGET_SECONDS  # exceeding it starts a backoff
    const double STALL_DECAY_RATE  # per second without a stall: this tolerates a 20% time loss
    const double MIN_BACKOFF_SECONDS
    const double MAX_BACKOFF_SECONDS
    const double BACKOFF_RESET_SECONDS  # contention this soon after a backoff doubles the next one
    const double MAX_SHORT_STEP_SECONDS  # longer steps are always faster on all threads

    ctypedef struct ContentionState:
        double stall_seconds  # a leaky bucket of the time lost in stalls
        double last_stall_time
        double backoff_seconds
        double backoff_end_time
        int thread_limit  # applies until backoff_end_time

    ContentionState contention  # one per process, guarded by the GIL
    int autotuned_thread_limit  # one per calling thread; 0 means no limit

cdef enum:
    TIMED_STEP_COUNT = 7
    STEPS_BETWEEN_TRIALS = 400

cdef enum AutotunePhase:
    RUNNING_UNTIMED, TIMING_PREFERRED, TIMING_ALTERNATIVE


cdef struct AutotuneState:
    AutotunePhase phase
    int remaining_steps  # in this phase
    int preferred_thread_count
    int alternative_thread_count
    double preferred_seconds  # the median step time on preferred_thread_count threads
    double last_step_time
    double step_seconds[TIMED_STEP_COUNT]  # of this phase, in ascending order


cdef inline double read_clock() noexcept nogil:
    """Return monotonic time in seconds."""
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + 1e-9 * time.tv_nsec


cdef inline int get_thread_limit() noexcept:
    """Return the calling thread's OpenMP limit, capped by its step autotuner."""
    if autotuned_thread_limit:
        return min(omp_get_max_threads(), autotuned_thread_limit)
    return omp_get_max_threads()


cdef inline int choose_thread_count(double time) noexcept:
    """Return the number of threads to start for a launch at `time`."""
    if time < contention.backoff_end_time:
        return min(get_thread_limit(), contention.thread_limit)
    return get_thread_limit()


cdef inline void record_launch(
    int thread_count, double start_time, double end_time, double busy_seconds
) noexcept:
    """Update `contention` after a launch in which the calling thread worked for `busy_seconds`."""
    # The factor 2 keeps an uneven partition of the work from counting as a stall.
    cdef double stall_seconds = end_time - start_time - 2 * busy_seconds
    if stall_seconds < MIN_STALL_SECONDS:
        return
    cdef double decay = (start_time - contention.last_stall_time) * STALL_DECAY_RATE
    contention.stall_seconds = max(0, contention.stall_seconds - decay)
    contention.stall_seconds += min(stall_seconds, MAX_SECONDS_PER_STALL)
    contention.last_stall_time = end_time
    if contention.stall_seconds <= STALL_BUDGET_SECONDS:
        return
    if end_time < contention.backoff_end_time + BACKOFF_RESET_SECONDS:
        contention.backoff_seconds = min(2 * contention.backoff_seconds, MAX_BACKOFF_SECONDS)
    else:
        contention.backoff_seconds = MIN_BACKOFF_SECONDS
    contention.backoff_end_time = end_time + contention.backoff_seconds
    contention.thread_limit = thread_count * 3 // 4
    contention.stall_seconds = 0


cdef inline int swap_autotuned_limit(int thread_limit) noexcept:
    """Set the calling thread's autotuned limit, and return the previous one."""
    global autotuned_thread_limit
    cdef int previous_limit = autotuned_thread_limit
    autotuned_thread_limit = thread_limit
    return previous_limit


cdef inline void reset_autotune_state(AutotuneState* state) noexcept:
    """Prefer all threads, and start timing at the next step."""
    state.phase = RUNNING_UNTIMED
    state.remaining_steps = 1
    state.preferred_thread_count = get_thread_limit()
    state.alternative_thread_count = 1
    state.last_step_time = 0


cdef inline void start_phase(AutotuneState* state, AutotunePhase phase) noexcept:
    state.phase = phase
    state.remaining_steps = STEPS_BETWEEN_TRIALS if phase == RUNNING_UNTIMED else TIMED_STEP_COUNT
    if phase == TIMING_ALTERNATIVE:
        swap_autotuned_limit(state.alternative_thread_count)
    else:
        swap_autotuned_limit(state.preferred_thread_count)


cdef inline void insert_sorted(double* values, int count, double value) noexcept:
    """Insert `value` into the `count` ascending `values`."""
    while count > 0 and values[count - 1] > value:
        values[count] = values[count - 1]
        count -= 1
    values[count] = value


cdef inline void advance_autotune_state(AutotuneState* state, double time) noexcept:
    """Record a step boundary at `time`, and set the thread limit for the next step."""
    cdef double seconds = time - state.last_step_time
    state.last_step_time = time
    if state.phase != RUNNING_UNTIMED:
        insert_sorted(state.step_seconds, TIMED_STEP_COUNT - state.remaining_steps, seconds)
    state.remaining_steps -= 1
    if state.remaining_steps > 0:
        return
    if state.phase == RUNNING_UNTIMED:
        start_phase(state, TIMING_PREFERRED)
        return

    # The median ignores the first steps of a phase, which move the weights between caches.
    cdef double median_seconds = state.step_seconds[TIMED_STEP_COUNT // 2]
    cdef int preferred = state.preferred_thread_count
    cdef int alternative = state.alternative_thread_count
    if state.phase == TIMING_PREFERRED:
        state.preferred_seconds = median_seconds
        if alternative != preferred and (preferred == 1 or median_seconds < MAX_SHORT_STEP_SECONDS):
            start_phase(state, TIMING_ALTERNATIVE)
            return
    elif median_seconds < state.preferred_seconds:
        state.preferred_thread_count = alternative
        state.alternative_thread_count = preferred
    start_phase(state, RUNNING_UNTIMED)
