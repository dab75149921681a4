/* Stands in for hotgrad's thread pool: runs every task on this thread, and logs it. See task_log.py.

   To learn which pages a task touches, all anonymous memory is made inaccessible. Each first access
   then faults, and the handler logs it and opens that page until the task ends. */
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef void (*Task)(void *context, int64_t index, char *scratch);
typedef void (*RunTasks)(Task task, void *context, int64_t count, char *scratch);

/* The start of the struct in src/kernels/_call.pxd. */
typedef struct {
    RunTasks run_tasks;
    int64_t threads, jobs, l1_bytes, l2_bytes;
} Machine;

/* A task, or the caller's work between two jobs. `tasks` is its job's count, or 0 for the latter. */
typedef struct {
    int64_t tasks, start, nanoseconds, end_of_touches;
} Stretch;

enum { MOST_STRETCHES = 1 << 20, MOST_TOUCHES = 1 << 24, MOST_RANGES = 4096, SCRATCH = 1 << 24 };

typedef struct {
    int64_t stretch_count, touch_count;
    Stretch stretches[MOST_STRETCHES];
    int64_t touches[MOST_TOUCHES]; /* addresses, whose lowest bit says whether it was a write */
    int64_t closed_touches, started, last_page, page_bytes, in_job, range_count;
    uintptr_t ranges[MOST_RANGES][2];
    Machine *machine;
    RunTasks usual;
    _Alignas(4096) char scratch[SCRATCH]; /* stands for each worker's own, so it is not watched */
} Log;

static Log *state = (Log *)1; /* not zero, so that it lies in the file's data, which stays open */

static int64_t now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void on_fault(int number, siginfo_t *info, void *context) {
    uintptr_t address = (uintptr_t)info->si_addr, page = address & -state->page_bytes;
    int is_write = (int64_t)page == state->last_page, watched = 0; /* reading was allowed already */
    for (int i = 0; i < state->range_count; i++)
        watched |= state->ranges[i][0] <= page && page < state->ranges[i][1];
    if (!watched || state->touch_count == MOST_TOUCHES) abort();
    if (mprotect((void *)page, state->page_bytes, is_write ? PROT_READ | PROT_WRITE : PROT_READ))
        abort();
    state->touch_count -= is_write;
    state->touches[state->touch_count++] = (address & ~(uintptr_t)1) | is_write;
    state->last_page = is_write ? 0 : page;
}

static void protect(int access) {
    for (int i = 0; i < state->range_count; i++)
        mprotect((void *)state->ranges[i][0], state->ranges[i][1] - state->ranges[i][0], access);
}

/* Ends a stretch, and starts the next. Gives the number that have ended. */
int end_stretch(int tasks) {
    int64_t elapsed = now(CLOCK_MONOTONIC) - state->started;
    if (state->stretch_count == MOST_STRETCHES) abort();
    state->stretches[state->stretch_count++] =
        (Stretch){tasks, state->started, elapsed, state->touch_count};
    while (state->closed_touches < state->touch_count) {
        int64_t first = state->touches[state->closed_touches] & -state->page_bytes, end = first;
        while (state->closed_touches < state->touch_count) { /* neighbours take one call */
            int64_t page = state->touches[state->closed_touches] & -state->page_bytes;
            if (page < first || page > end) break;
            end = page == end ? end + state->page_bytes : end;
            state->closed_touches++;
        }
        mprotect((void *)first, end - first, PROT_NONE);
    }
    state->last_page = 0;
    state->started = now(CLOCK_MONOTONIC);
    return state->stretch_count;
}

static void run_tasks(Task task, void *context, int64_t count, char *scratch) {
    if (state->in_job || count <= 1) {
        for (int64_t i = 0; i < count; i++) task(context, i, scratch);
        return;
    }
    state->in_job = 1;
    state->machine->jobs += state->machine->threads > 1;
    end_stretch(0);
    for (int64_t i = 0; i < count; i++) {
        task(context, i, state->scratch);
        end_stretch(count);
    }
    state->in_job = 0;
}

static void find_anonymous_memory(void) {
    char line[4400], access[5];
    uintptr_t start, end, inode, thread = (uintptr_t)pthread_self() & -state->page_bytes;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps) && state->range_count + 2 <= MOST_RANGES) {
        sscanf(line, "%lx-%lx %4s %*x %*s %lu", &start, &end, access, &inode);
        if (inode || strcmp(access, "rw-p") || strstr(line, "[stack]")) continue;
        if (start <= thread && thread < end) { /* the system writes to the thread's own data */
            uintptr_t margin = 2 * state->page_bytes;
            if (start + margin < thread) {
                state->ranges[state->range_count][0] = start;
                state->ranges[state->range_count++][1] = thread - margin;
            }
            start = thread + margin;
        }
        if (start < end) {
            state->ranges[state->range_count][0] = start;
            state->ranges[state->range_count++][1] = end;
        }
    }
    fclose(maps);
}

Log *start_log(Machine *machine, int watches_memory) {
    if (state == (Log *)1) /* shared memory has an inode, so it is left open */
        state = mmap(0, sizeof(Log), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (state == MAP_FAILED) abort();
    state->stretch_count = state->touch_count = state->closed_touches = state->range_count = 0;
    state->page_bytes = sysconf(_SC_PAGESIZE);
    state->machine = machine;
    state->usual = machine->run_tasks;
    machine->run_tasks = run_tasks;
    if (watches_memory) {
        sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO}, 0);
        find_anonymous_memory();
        protect(PROT_NONE);
    }
    state->started = now(CLOCK_MONOTONIC);
    return state;
}

void stop_log(void) {
    end_stretch(0);
    protect(PROT_READ | PROT_WRITE);
    state->machine->run_tasks = state->usual;
}

const int64_t *logged_touches(void) { return state->touches; }

void set_l2_bytes(Machine *machine, int64_t nbytes) { machine->l2_bytes = nbytes; }
