// A GPU's threads on the CPU, for host_driver.py: blocks run in turn, and their threads as fibres.
// Switching contexts makes a system call, so a context only starts a fibre, and jumps resume it.
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { WARP = 32, MOST = 1024, STACK = 1 << 16 };
enum { READY, AT_BARRIER, AT_SHUFFLE, DONE };

static int thread, block, threads, blocks, states[MOST], lanes[2][MOST], turns[MOST];
static long started[MOST];
static jmp_buf scheduler, fibres[MOST];
static char stacks[MOST][STACK];
static void (*kernel)(void *), *arguments;

_Alignas(16) char launch_shared[1 << 18];

int host_tid(void) { return thread; }
int host_ntid(void) { return threads; }
int host_ctaid(void) { return block; }
int host_nctaid(void) { return blocks; }
void host_nothing(void) {}
int isfinited(double x) { return __builtin_isfinite(x); }
int isnand(double x) { return __builtin_isnan(x); }
int isinfd(double x) { return __builtin_isinf(x); }
int signbitd(double x) { return __builtin_signbit(x); }
int signbitf(float x) { return __builtin_signbit(x); }

static void wait_at(int state) {
    states[thread] = state;
    if (!_setjmp(fibres[thread])) _longjmp(scheduler, 1);
}

void host_barrier(void) { wait_at(AT_BARRIER); }

int host_shuffle(int value, int lane) {
    int *slots = lanes[turns[thread] ^= 1];
    slots[thread] = value;
    wait_at(AT_SHUFFLE);
    return slots[thread / WARP * WARP + lane % WARP];
}

static void run_thread(void) {
    for (;;) {
        kernel(arguments);
        wait_at(DONE);
    }
}

static void resume(void) {
    static ucontext_t start;
    if (_setjmp(scheduler)) return;
    if (started[thread]++) _longjmp(fibres[thread], 1);
    getcontext(&start);
    start.uc_stack = (stack_t){.ss_sp = stacks[thread], .ss_size = STACK};
    makecontext(&start, run_thread, 0);
    setcontext(&start);
}

// Lets a group go on if all of it waits at `state`.
static int release(int first, int count, int state) {
    for (int at = first; at < first + count; at++)
        if (at >= threads || states[at] != state) return 0;
    for (int at = first; at < first + count; at++) states[at] = READY;
    return 1;
}

// Fails if some threads wait for others that never come.
static int run_block(void) {
    for (thread = 0; thread < threads; thread++) states[thread] = READY, turns[thread] = 0;
    for (int moving = 1; moving;) {
        for (thread = threads - 1; thread >= 0; thread--)
            if (states[thread] == READY) resume();
        moving = release(0, threads, AT_BARRIER);
        for (int first = 0; first < threads; first += WARP) moving |= release(first, WARP, AT_SHUFFLE);
    }
    if (release(0, threads, DONE)) return 0;
    memset(started, 0, sizeof started);
    return 1;
}

int launch(void (*entry)(void *), void (*poison_shared)(void), void *packed, int grid, int count,
           int room, int waits) {
    kernel = entry, arguments = packed, blocks = grid, threads = count;
    for (block = grid - 1; block >= 0; block--) {
        poison_shared();
        memset(launch_shared, -1, room);
        if (waits && run_block()) return 1;
        for (thread = 0; !waits && thread < threads; thread++) kernel(arguments);
    }
    return 0;
}
