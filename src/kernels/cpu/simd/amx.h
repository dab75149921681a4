/* Intel's AMX: eight tile registers of 16 rows of 64 bytes, named by literal numbers. Without the
 * instructions this is an exact software model, which fails where they would. */
#ifndef HG_AMX_H
#define HG_AMX_H

#include "bfloat16.h"

#if (defined(__AMX_BF16__) || defined(__AMXBF16__)) && defined(HG_BFLOAT16_X86) /* older clang */
#define HG_HAS_AMX 1
#if defined(__linux__)
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

/* Zero, or an error number. Until a process has asked, the first tile instruction is illegal. */
static int hg_ask_for_tiles(void) {
#if defined(__linux__)
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) ? errno : 0;
#else
    return -1;
#endif
}

HG_INLINE void hg_configure_tiles(void) {
    static const struct { uint8_t palette, start, zeros[14]; uint16_t bytes[16]; uint8_t rows[16]; }
        shape = {1, 0, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&shape);
}

/* gcc's tile loads do not tell the optimiser that they read memory. */
#define hg_tiles_read_memory() __asm__ volatile("" ::: "memory")
#define hg_release_tiles() _tile_release()
#define hg_zero_tile(tile) _tile_zero(tile)
#define hg_load_tile(tile, place, step) _tile_loadd(tile, place, step)
#define hg_stream_tile(tile, place, step) _tile_stream_loadd(tile, place, step)
#define hg_store_tile(tile, place, step) _tile_stored(tile, place, step)
#define hg_multiply_tiles(sums, a, b) _tile_dpbf16ps(sums, a, b)

#else
#define HG_HAS_AMX 0

typedef union { uint32_t pairs[16][16]; float sums[16][16]; } hg_tile;
static __thread struct { hg_tile tiles[8]; int is_configured; } hg_tile_state;

static int hg_ask_for_tiles(void) { return 0; }

static inline hg_tile *hg_tile_numbered(int tile) {
    if (!hg_tile_state.is_configured) __builtin_trap();
    return &hg_tile_state.tiles[tile];
}

static void hg_configure_tiles(void) {
    memset(&hg_tile_state, 0, sizeof hg_tile_state);
    hg_tile_state.is_configured = 1;
}

#define hg_tiles_read_memory() ((void)0)
#define hg_release_tiles() (hg_tile_state.is_configured = 0)
#define hg_zero_tile(tile) memset(hg_tile_numbered(tile), 0, sizeof(hg_tile))
#define hg_stream_tile hg_load_tile

/* Every row is read whole, wanted or not, so a load past a buffer's end faults here too. */
static void hg_load_tile(int tile, const void *place, int64_t step) {
    hg_tile *target = hg_tile_numbered(tile);
    for (int row = 0; row < 16; row++) memcpy(target->pairs[row], (char *)place + row * step, 64);
}

static void hg_store_tile(int tile, void *place, int64_t step) {
    const hg_tile *source = hg_tile_numbered(tile);
    for (int row = 0; row < 16; row++) memcpy((char *)place + row * step, source->sums[row], 64);
}

/* Whether the number in the high half of each word, shifted left, is zero or within 2^+-`range`. */
static inline int hg_is_tame(const hg_tile *tile, int shift, uint32_t range) {
    uint32_t wild = 0;
    for (int i = 0; i < 256; i++) {
        uint32_t bits = tile->pairs[i / 16][i % 16] << shift & 0x7FFF0000;
        wild |= (bits != 0) & ((bits >> 23) - (127 - range) > 2 * range);
    }
    return !wild;
}

/* Two sums start at zero. One takes the even steps of the depth in order, and one the odd steps.
 * The result is `sums + (even + odd)`, and every operation flushes subnormal numbers to zero. */
static void hg_multiply_tiles(int sums, int a, int b) {
    hg_tile *out = hg_tile_numbered(sums), *left = hg_tile_numbered(a), *right = hg_tile_numbered(b);
    const uint32_t HIGH = 0xFFFF0000, ONE = 0x3F800000;
    /* Products of tame numbers are exact, and no sum of them is subnormal, so vectors will do. */
    int is_tame = hg_is_tame(left, 0, 50) && hg_is_tame(left, 16, 50) && hg_is_tame(right, 0, 50)
                  && hg_is_tame(right, 16, 50) && hg_is_tame(out, 0, 100);
    for (int i = 0; i < 256; i += is_tame ? HG_LANES : 1) {
        const uint32_t *row = left->pairs[i / 16];
        float *total = &out->sums[i / 16][i % 16];
        if (is_tame) {
            hg_vec even = {0}, odd = {0};
            for (int k = 0; k < 16; k++) {
                hg_uvec x = (hg_uvec)hg_splat_int(row[k]);
                hg_uvec y = (hg_uvec)hg_load((const float *)&right->pairs[k][i % 16]);
                even += (hg_vec)(x << 16) * (hg_vec)(y << 16);
                odd += (hg_vec)(x & HIGH) * (hg_vec)(y & HIGH);
            }
            hg_store(total, hg_load(total) + (even + odd));
            continue;
        }
        union { float value; uint32_t bits; } even = {0}, odd = {0};
        for (int k = 0; k < 16; k++) {
            uint32_t y = right->pairs[k][i % 16];
            even.value = hg_model_step(row[k] << 16, y << 16, even.value);
            odd.value = hg_model_step(row[k] & HIGH, y & HIGH, odd.value);
        }
        even.value = hg_model_step(even.bits, ONE, odd.value);
        *total = hg_model_step(even.bits, ONE, *total);
    }
}
#endif

#endif
