# Threads of our own, for a compiler without OpenMP. As in OpenMP, each calling thread has its own team.
# Unlike there, the caller does not wait for a member that has not begun by the time that all tasks are taken.

cdef double SPIN_SECONDS = 0.001  # bridges the Python between two calls
cdef size_t LEAST_STACK_BYTES = 8 << 20  # as on Linux; macOS would give half a megabyte

# The caller sets INVITED and DISMISSED, and takes an invitation back. The member makes every other change.
cdef enum:
    IDLE, ASLEEP, INVITED, WORKING, DISMISSED

ctypedef struct Member:
    Py_ssize_t state
    Loop* loop
    int number
    void* team
    Bell bell
    Thread thread

ctypedef struct Team:
    int size  # without the caller
    bint is_busy
    Member* members[MOST_THREADS]

cdef ThreadKey team_key


cdef void* serve(void* argument) noexcept nogil:
    cdef Member* member = <Member*>argument
    cdef Py_ssize_t state, spins = 0
    cdef double bedtime = 0
    # A task that starts a loop finds the team busy.
    set_thread_value(team_key, member.team)
    while True:
        state = load_acquire(&member.state)
        if state == DISMISSED:
            set_thread_value(team_key, NULL)
            destroy_bell(&member.bell)
            free_aligned(member)
            return NULL
        if state == INVITED and replace_if_equal(&member.state, INVITED, WORKING):
            work(member.loop, member.number, False)
            exchange(&member.state, IDLE)
            spins = 0
        spins += 1
        spin_once()
        if spins == MOST_SPINS:
            bedtime = seconds() + SPIN_SECONDS
        elif spins > MOST_SPINS:
            yield_core()
            if seconds() > bedtime and replace_if_equal(&member.state, IDLE, ASLEEP):
                wait_for_bell(&member.bell)
                spins = 0


cdef void tell(Member* member, Py_ssize_t state) noexcept nogil:
    if exchange(&member.state, state) == ASLEEP:
        ring_bell(&member.bell)


cdef bint add_member(Team* team) noexcept nogil:
    """False if the system's limits have no room for it."""
    cdef Member* member = NULL
    if allocate_aligned(<void**>&member, 2 * CACHE_LINE, sizeof(Member) + 2 * CACHE_LINE):
        return False
    member.state, member.number, member.team = IDLE, team.size + 1, team
    if not create_bell(&member.bell):
        if not start_thread(&member.thread, serve, member, NULL, max(stack_bytes, LEAST_STACK_BYTES)):
            team.members[team.size] = member
            team.size += 1
            return True
        destroy_bell(&member.bell)
    free_aligned(member)
    return False


cdef void dismiss(Team* team, bint waits) noexcept nogil:
    """Each member frees itself."""
    cdef Member* member
    cdef Thread thread
    for member in team.members[:team.size]:
        thread = member.thread
        tell(member, DISMISSED)
        if waits:
            join_thread(thread)
        else:
            detach_thread(thread)
    free(team)


cdef void abandon_team(void* team) noexcept nogil:
    """When its caller ends. On Windows that thread then holds a lock, which the members need in order to end."""
    if team != NULL and not (<Team*>team).is_busy:
        dismiss(<Team*>team, False)


cdef void end_team() noexcept nogil:
    cdef Team* team = <Team*>thread_value(team_key)
    if team != NULL and not team.is_busy:
        set_thread_value(team_key, NULL)
        dismiss(team, True)


cdef void work_in_own_team(Loop* loop, int size) noexcept nogil:
    cdef Team* team = <Team*>thread_value(team_key)
    cdef Member* member
    cdef Py_ssize_t spins = 0
    if team == NULL:
        team = <Team*>calloc(1, sizeof(Team))
        if team != NULL and set_thread_value(team_key, team):
            free(team)
            team = NULL
    if team == NULL or team.is_busy:
        work(loop, 0, True)
        return
    team.is_busy = True
    while team.size < size - 1 and add_member(team):
        pass
    cdef int invited = min(team.size, size - 1, loop.threads - 1)
    for member in team.members[:invited]:
        member.loop = loop
        tell(member, INVITED)
    work(loop, 0, True)
    for member in team.members[:invited]:
        if not replace_if_equal(&member.state, INVITED, IDLE):
            while load_acquire(&member.state) == WORKING:
                spins += 1
                if spins > MOST_SPINS:
                    yield_core()
                spin_once()
    team.is_busy = False


if create_key(&team_key, abandon_team):
    raise MemoryError("no thread-local storage is left for fastconv")
