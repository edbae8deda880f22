"""The one parallel loop that every kernel runs on, with its scratch memory, and what the CPU offers."""

from cpython.object cimport Py_TYPE
from cython.parallel cimport prange
from libc.stdlib cimport calloc, free
from libc.string cimport memset

from fastconv._core.shared cimport CACHE_LINE, HUGE_PAGE_BYTES, MOST_THREADS

import os as _os
import re as _re


cdef extern from "platform.h" nogil:
    bint CPU_HAS_AVX2, CPU_HAS_AVX512, CPU_HAS_AVX512_VNNI, HAS_OPENMP
    bint has_avx_vnni()
    Py_ssize_t load_acquire(Py_ssize_t* counter)
    void add_release(Py_ssize_t* counter, Py_ssize_t amount)
    Py_ssize_t exchange(Py_ssize_t* counter, Py_ssize_t new)
    bint replace_if_equal(Py_ssize_t* counter, Py_ssize_t old, Py_ssize_t new)
    void spin_once()
    long second_level_bytes()
    int omp_get_max_threads()
    int omp_get_num_procs()
    int release_openmp_threads()
    int prefer_huge_pages(void* memory, size_t size)
    int allocate_aligned(void** block, size_t alignment, size_t size)
    void free_aligned(void* block)
    double seconds()
    double busy_seconds()
    ctypedef unsigned ThreadKey
    int create_key(ThreadKey* key, void (*destructor)(void*) noexcept nogil)
    void* thread_value(ThreadKey key)
    int set_thread_value(ThreadKey key, void* value)
    ctypedef void* Thread
    size_t default_stack_bytes()
    void* map_stacks(size_t size)
    void unmap_stacks(void* stacks, size_t size)
    int start_thread(Thread* thread, void* (*body)(void*) noexcept nogil, void* value, void* stack, size_t size)
    void join_thread(Thread thread)
    void detach_thread(Thread thread)
    void yield_core()
    ctypedef struct Bell:
        pass
    int create_bell(Bell* bell)
    void ring_bell(Bell* bell)
    void wait_for_bell(Bell* bell)
    void destroy_bell(Bell* bell)

cdef extern from "Python.h":
    # Declared without `except`, so that an error waits until the threads have stopped.
    int PyErr_CheckSignals()

cdef enum:
    MOST_KEPT_BYTES = 48 << 20
    SOFT_PAUSE = 1
    MOST_SPINS = 2000  # after so many, the awaited thread may be waiting for this core

cdef double SECONDS_BETWEEN_SIGNAL_CHECKS = 0.2
cdef double LONG_LOOP_SECONDS = 0.05  # so that another thread's last task may outlast the time between checks

# On cores that other processes use too, threads spend their time waiting for one that was pushed off its core. So some
# loops are watched. If their threads lose much of two periods in a row, the team is halved for a pause, which grows
# for as long as that keeps happening.
cdef double SECONDS_BETWEEN_WATCHES = 0.0002, PERIOD_SECONDS = 0.008, SHORTEST_LOSS = 0.0005, MOST_LOST_SHARE = 0.25
cdef double SHORTEST_PAUSE = 0.1, LONGEST_PAUSE = 1.6
cdef double LONG_ROUND_SECONDS = 0.02  # beside which a wait hardly counts

ctypedef struct Crowding:
    double next_watch, watched, lost, pause, pause_end
    int bad_periods
    int halvings

cdef Crowding crowding

cdef enum LoopState:
    RUNNING, OUT_OF_MEMORY, INTERRUPTED

# Tasks are numbered through all rounds, so no counter is ever reset.
ctypedef struct Counter:
    Py_ssize_t value
    char own_cache_line[2 * CACHE_LINE - 8]

ctypedef struct Loop:
    const Round* rounds
    Py_ssize_t count
    size_t scratch_bytes
    int threads
    LoopState outcome
    Counter* ended
    Counter* shares  # the first task of each thread's share that no one has taken
    double watched_since  # or 0
    double lost  # the most seconds for which one thread had no core
    double start, next_signal_check

ctypedef void (*Parallel)(void (*body)(void*) noexcept nogil, void* loop, unsigned size, unsigned flags) noexcept nogil
ctypedef int (*ThreadNumber)() noexcept nogil
ctypedef int (*Pause)(int kind) noexcept nogil

# Another library's OpenMP runtime, whose threads run our loops.
ctypedef struct Host:
    Parallel parallel
    ThreadNumber thread_number
    Pause pause

cdef Host host
cdef ThreadKey private_key, shared_key
cdef ThreadKey workers_key  # how many workers OpenMP keeps for this thread
cdef ThreadKey period_key  # the period in which this thread last checked for signals outside a loop
cdef bint poisoning = False
if (
    create_key(&private_key, free_aligned) or create_key(&shared_key, free_aligned)
    or create_key(&workers_key, NULL) or create_key(&period_key, NULL)
):
    raise MemoryError("no thread-local storage is left for fastconv")


cdef size_t worker_stack_bytes() except 0:
    """At least what OpenMP gives each worker, in whole megabytes."""
    size = default_stack_bytes()
    for name in ("OMP_STACKSIZE", "GOMP_STACKSIZE", "KMP_STACKSIZE"):
        found = _re.fullmatch(r"\s*(\d+)\s*([bkmg]?)\s*", _os.environ.get(name, "").lower())
        if found:
            size = max(size, min(int(found[1]) << 10 * "bkmg".index(found[2] or "k"), 1 << 48))
    return ((size >> 20) + 1) << 20


cdef size_t stack_bytes = worker_stack_bytes()


cdef char* borrow(ThreadKey key, size_t size) noexcept nogil:
    """Take the block that this thread kept, or a larger one. Its size stands in the cache line before it."""
    cdef void* block = thread_value(key)
    set_thread_value(key, NULL)
    if block == NULL or (<size_t*>block)[0] < size or poisoning:
        free_aligned(block)
        if size >= HUGE_PAGE_BYTES // 8 and not poisoning:
            # Kernels walk many distant planes at once, which on small pages miss the TLB and clash in the cache.
            size += -(size + CACHE_LINE) % HUGE_PAGE_BYTES
            if allocate_aligned(&block, HUGE_PAGE_BYTES, size + CACHE_LINE):
                return NULL
            prefer_huge_pages(block, size + CACHE_LINE)
        elif allocate_aligned(&block, CACHE_LINE, size + CACHE_LINE):
            return NULL
        (<size_t*>block)[0] = size
    if poisoning:
        memset(<char*>block + CACHE_LINE, 0xFF, size)
    return <char*>block + CACHE_LINE


cdef void give_back(ThreadKey key, char* memory) noexcept nogil:
    cdef void* block = memory - CACHE_LINE
    if (<size_t*>block)[0] > MOST_KEPT_BYTES or thread_value(key) or set_thread_value(key, block):
        free_aligned(block)


cdef char* borrow_shared(size_t size) except NULL nogil:
    """Memory for all the threads of one call, such as packed weights. Kept between calls to spare page faults."""
    cdef char* memory = borrow(shared_key, size)
    if memory == NULL:
        with gil:
            raise MemoryError(f"cannot allocate {size} bytes of working memory")
    return memory


cdef void return_shared(char* memory) noexcept nogil:
    give_back(shared_key, memory)


cdef bint is_interrupted() noexcept with gil:
    return PyErr_CheckSignals() < 0


cdef int check_signals() except -1 nogil:
    """For long work without the GIL that is not one loop. It takes the GIL no more often than a loop does."""
    cdef void* period = <void*><size_t>(seconds() / SECONDS_BETWEEN_SIGNAL_CHECKS)
    if period == thread_value(period_key):
        return 0
    set_thread_value(period_key, period)
    return -1 if is_interrupted() else 0


cdef inline void watch_signals(Loop* loop) noexcept nogil:
    """On the calling thread."""
    if loop.outcome == RUNNING and seconds() > loop.next_signal_check:
        if is_interrupted():
            loop.outcome = INTERRUPTED
        loop.next_signal_check = seconds() + SECONDS_BETWEEN_SIGNAL_CHECKS


cdef bint poll_loop(Worker* worker) noexcept nogil:
    cdef Loop* loop = <Loop*>worker.loop
    if worker.is_caller:
        watch_signals(loop)
    if loop.outcome != RUNNING:
        return True
    worker.unpolled = 0
    return False


cdef inline Py_ssize_t take_task(Counter* share, Py_ssize_t first, Py_ssize_t stop) noexcept nogil:
    """The number of a task from `first` on, or at least `stop` if none is left."""
    cdef Py_ssize_t seen
    while True:
        seen = load_acquire(&share.value)
        if max(seen, first) >= stop or replace_if_equal(&share.value, seen, max(seen, first) + 1):
            return max(seen, first)


cdef int uncrowded_team(int team, double now) noexcept nogil:
    if crowding.halvings and now > crowding.pause_end:
        crowding.halvings, crowding.pause_end = crowding.halvings - 1, now + crowding.pause
        crowding.watched = crowding.lost = crowding.bad_periods = 0
    return max(team >> min(max(crowding.halvings, 0), 30), 1)


cdef void note_crowding(const Loop* loop) noexcept nogil:
    """Callers on other threads may race here, which only blurs an estimate."""
    cdef double now = seconds()
    crowding.next_watch = now + SECONDS_BETWEEN_WATCHES
    crowding.watched += now - loop.watched_since
    if loop.lost > SHORTEST_LOSS and now - loop.watched_since < LONG_ROUND_SECONDS * loop.count:
        crowding.lost += loop.lost
    if crowding.watched < PERIOD_SECONDS:
        return
    crowding.bad_periods = crowding.bad_periods + 1 if crowding.lost > MOST_LOST_SHARE * crowding.watched else 0
    crowding.watched = crowding.lost = 0
    if crowding.bad_periods >= 2:
        # The last pause was too short if the trouble is back before another has passed.
        crowding.pause = min(2 * crowding.pause, LONGEST_PAUSE) if now < crowding.pause_end else SHORTEST_PAUSE
        crowding.halvings, crowding.bad_periods, crowding.pause_end = crowding.halvings + 1, 0, now + crowding.pause


cdef bint wait_for_tasks(Loop* loop, Py_ssize_t count, bint is_caller) noexcept nogil:
    """Unlike a barrier, this does not wait for a thread that has no task. False if the loop was stopped."""
    cdef Py_ssize_t spins = 0
    while load_acquire(&loop.ended.value) < count and loop.outcome == RUNNING:
        spins += 1
        if spins > MOST_SPINS:
            yield_core()
            if is_caller:
                watch_signals(loop)
        spin_once()
    return loop.outcome == RUNNING


cdef void work(Loop* loop, int first_share, bint is_caller) noexcept nogil:
    """In each round, run one share of the tasks in order, so that neighbours meet in one cache. Then help others."""
    cdef Worker worker = Worker(NULL, -1, 0, loop, is_caller)
    cdef double busy_since = busy_seconds() if loop.watched_since else 0
    cdef const Round* round
    cdef Py_ssize_t number, index, first, last, ended, earlier = 0
    cdef int turn, share, threads = loop.threads
    if first_share >= threads:
        return
    worker.scratch = borrow(private_key, loop.scratch_bytes)
    if worker.scratch == NULL:
        loop.outcome = OUT_OF_MEMORY
        return
    for number in range(loop.count):
        round, worker.holds, ended = &loop.rounds[number], -1, 0
        for turn in range(threads):
            share = (first_share + turn) % threads
            first = earlier + (round.count * share + threads - 1) // threads
            last = earlier + (round.count * (share + 1) + threads - 1) // threads
            while loop.outcome == RUNNING:
                index = take_task(&loop.shares[share], first, last)
                if index >= last:
                    break
                round.task(round.job, index - earlier, &worker)
                ended += 1
                if is_caller:
                    watch_signals(loop)
        add_release(&loop.ended.value, ended)
        earlier += round.count
        if number == loop.count - 1 or not wait_for_tasks(loop, earlier, is_caller) or (round.halts and round.halts[0]):
            break
    give_back(private_key, worker.scratch)
    if loop.watched_since:
        loop.lost = max(loop.lost, seconds() - loop.watched_since - (busy_seconds() - busy_since))
    # The barrier that follows is deaf to signals. It is the quicker way to wait, though, on cores that others use too.
    if is_caller and threads > 1 and (round.count < threads or seconds() - loop.start > LONG_LOOP_SECONDS):
        wait_for_tasks(loop, earlier, True)


include "team.pxi"


cdef void work_on_host(void* loop) noexcept nogil:
    cdef int number = host.thread_number()
    work(<Loop*>loop, number, number == 0)


cdef void* wait_and_ring(void* bell) noexcept nogil:
    wait_for_bell(<Bell*>bell)
    ring_bell(<Bell*>bell)
    return NULL


cdef bint can_start_threads(int count) noexcept nogil:
    """Try it, with one thread and its stack to spare for whatever else OpenMP allocates."""
    cdef Thread threads[MOST_THREADS]
    cdef Bell may_end
    cdef int index, started = 0
    # The stacks are our own, because the C library would keep its stacks mapped afterwards.
    cdef size_t size = (count + 1) * stack_bytes
    cdef char* stacks = <char*>map_stacks(size)
    if stacks == NULL:
        return False
    create_bell(&may_end)
    while started <= count:
        if start_thread(&threads[started], wait_and_ring, &may_end, stacks + started * stack_bytes, stack_bytes):
            break
        started += 1
    ring_bell(&may_end)
    for index in range(started):
        join_thread(threads[index])
    destroy_bell(&may_end)
    unmap_stacks(stacks, size)
    return started > count


cdef int possible_team(int team) noexcept nogil:
    """OpenMP ends the process if it cannot start a thread, so a team grows only where the limits have room."""
    cdef int workers = <size_t>thread_value(workers_key)
    if team - 1 == workers or (team - 1 > workers and not can_start_threads(team - 1 - workers)):
        return workers + 1
    set_thread_value(workers_key, <void*><size_t>(team - 1))
    return team


cdef void work_together(Loop* loop, int team) noexcept nogil:
    """The team may outnumber the shares: GNU OpenMP would end the threads that a smaller one leaves out."""
    cdef int member
    cdef double now = seconds()
    team = uncrowded_team(team, now)
    if HAS_OPENMP and team > 1:
        team = possible_team(team)
    if team == 1:
        work(loop, 0, True)
        return
    loop.watched_since = now if now > crowding.next_watch else 0
    if not HAS_OPENMP:
        work_in_own_team(loop, team)
    elif host.parallel:
        host.parallel(work_on_host, loop, team, 0)
    else:
        for member in prange(team, num_threads=team, schedule="static", chunksize=1):
            work(loop, member, member == 0)
    if loop.watched_since:
        note_crowding(loop)


cdef int run_tasks(Task task, const void* job, Py_ssize_t count, size_t scratch_bytes, int threads) except -1 nogil:
    """Call `task(job, index, worker)` for every index below `count`, on up to `threads` threads."""
    cdef Round round = Round(task, job, count, NULL)
    return run_rounds(&round, 1, scratch_bytes, threads)


cdef int run_rounds(const Round* rounds, Py_ssize_t count, size_t scratch_bytes, int threads) except -1 nogil:
    """Run several rounds of tasks for the price of waking the threads once."""
    cdef Counter counters[1 + MOST_THREADS]
    cdef Py_ssize_t number, most_tasks = 0
    for number in range(count):
        most_tasks = max(most_tasks, rounds[number].count)
    if not most_tasks:
        return 0
    cdef int team = max(1, min(threads, <int>MOST_THREADS))
    threads = min(team, most_tasks)
    cdef Loop loop = Loop(rounds, count, scratch_bytes, threads, RUNNING, &counters[0], &counters[1], 0, 0, 0, 0)
    loop.start = seconds()
    loop.next_signal_check = loop.start + SECONDS_BETWEEN_SIGNAL_CHECKS
    for number in range(1 + threads):
        counters[number].value = 0
    if threads == 1:
        work(&loop, 0, True)
    else:
        work_together(&loop, team)
    if loop.outcome == INTERRUPTED:
        return -1
    if loop.outcome == OUT_OF_MEMORY:
        with gil:
            raise MemoryError(f"cannot allocate {scratch_bytes} bytes of scratch memory for each of {threads} threads")
    return 0


def instruction_sets():
    """Those that the CPU and the operating system support, best first."""
    return ["avx512"] * (CPU_HAS_AVX512 and CPU_HAS_AVX2) + ["avx2"] * CPU_HAS_AVX2 + ["baseline"]


def vnni_instruction_sets():
    """Those for whose vectors the CPU has integer dot products."""
    return ["avx512"] * (CPU_HAS_AVX512_VNNI != 0) + ["avx2"] * has_avx_vnni()


def core_cache_bytes():
    """The size of a core's second-level cache, or 0 if the C library does not know it."""
    return max(second_level_bytes(), 0)


def has_openmp():
    return HAS_OPENMP


def openmp_limit():
    """What OMP_NUM_THREADS and threadpoolctl allow this thread."""
    return omp_get_max_threads()


def allowed_processors():
    """What this thread's CPU affinity allows."""
    return omp_get_num_procs()


def release_threads():
    """End this thread's workers. The next parallel loop starts new ones."""
    with nogil:
        set_thread_value(workers_key, NULL)
        end_team()
        release_openmp_threads()
        if host.pause:
            host.pause(SOFT_PAUSE)


def use_host(size_t parallel, size_t thread_number, size_t pause):
    """Run on the runtime whose GOMP_parallel, omp_get_thread_num and omp_pause_resource_all have these addresses."""
    host.thread_number, host.pause = <ThreadNumber>thread_number, <Pause>pause
    host.parallel = <Parallel>parallel
    set_thread_value(workers_key, NULL)


def poison_scratch(bint enabled):
    """For tests: hand out scratch memory of the exact size, filled with NaN."""
    global poisoning
    poisoning = enabled


cpdef size_t nested_types(value) noexcept:
    """A number that tells (1, 1) from (1.0, 1.0), which a cache would take for the same key."""
    cdef size_t signature = <size_t>Py_TYPE(value)
    if isinstance(value, tuple):
        for item in <tuple>value:
            signature = (signature ^ signature >> 29) * 0x9E3779B1U + nested_types(item)
    return signature


cdef void python_task(const void* call, Py_ssize_t index, Worker* worker) noexcept with gil:
    function, items, results, errors = <tuple>call
    try:
        if not errors:
            results[index] = function(items[index])
    except BaseException as error:
        errors.append(error)


def map_on_threads(function, list items, int threads):
    """Like `map`, for a function that spends its time without the GIL. Python threads would fight ours for cores."""
    call = (function, items, [None] * len(items), [])
    cdef const void* job = <const void*>call
    cdef Py_ssize_t count = len(items)
    with nogil:
        run_tasks(python_task, job, count, 0, threads)
    if call[3]:
        raise call[3][0]
    return call[2]
