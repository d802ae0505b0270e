/* Helium forms of kernels in portable.c, with the same results, and helpers for formulas on four lanes.
 * The innermost loops are in assembly, since GCC 12 neither predicates a loop's tail nor alternates loads with products.
 */

/* The empty statement keeps the pointer in a register of its own, which the access before it can then advance. */
#define armpipe_advance(pointer, step) (pointer) += (step); __asm("" : "+r"(pointer))

static inline uint32x4_t armpipe_offsets(int stride) { return vmulq_n_u32(vidupq_n_u32(0, 1), (uint32_t)stride); }

static inline int32x4_t armpipe_shift_lanes(int32x4_t x, int32x4_t right)
{
    return vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(x), vnegq_s32(right)));
}

static inline int32x4_t armpipe_mul_round_lanes(int32x4_t a, int32x4_t b, int shift)
{
    if (shift == 32) return vrmulhq_s32(a, b);
    if (shift > 32) return vrshlq_n_s32(vmulhq_s32(a, b), 32 - shift);
    const uint32x4_t low = vrshlq_n_u32(vreinterpretq_u32_s32(vmulq_s32(a, b)), -shift);
    return vreinterpretq_s32_u32(vaddq_u32(vshlq_r_u32(vreinterpretq_u32_s32(vmulhq_s32(a, b)), 32 - shift), low));
}

/* The product is cut off at least one bit below the result's last, so the shift's rounding is the only one. */
static inline int32x4_t armpipe_scale_lanes(int32x4_t x, int32x4_t multiplier, int32x4_t exponent)
{
    const int32x4_t right = vminq_s32(exponent, vdupq_n_s32(-1));
    return vrshlq_s32(vqdmulhq_s32(vqshlq_s32(x, vsubq_s32(exponent, right)), multiplier), right);
}

static inline int32x4_t armpipe_scale_twice_lanes(int32x4_t x, int32x4_t multiplier, int32x4_t exponent)
{
    const int32x4_t right = vminq_s32(exponent, vdupq_n_s32(0));
    const int32x4_t high = vqrdmulhq_s32(vqshlq_s32(x, vsubq_s32(exponent, right)), multiplier);
    return vrshlq_s32(vqaddq_s32(high, vshrq_n_s32(vandq_s32(high, right), 31)), right);
}

static inline int32x4_t armpipe_interpolate_lanes(const int16_t *table, int32x4_t x)
{
    const uint32x4_t index = vreinterpretq_u32_s32(vaddq_n_s32(vshrq_n_s32(x, 7), 256));
    const int32x4_t low = vldrhq_gather_shifted_offset_s32(table, index);
    const int32x4_t slope = vsubq_s32(vldrhq_gather_shifted_offset_s32(table + 1, index), low);
    return vmlaq_n_s32(vmulq_s32(slope, vandq_s32(x, vdupq_n_s32(127))), low, 128);
}

static inline void armpipe_copy(void *to, const void *from, int bytes)
{
    __asm volatile("dlstp.8 lr, %[bytes]\n"
                   "1: vldrb.8 q0, [%[from]], #16\n"
                   "vstrb.8 q0, [%[to]], #16\n"
                   "letp lr, 1b"
                   : [to] "+&r"(to), [from] "+&r"(from) : [bytes] "r"(bytes) : "q0", "lr", "memory");
}

static inline void armpipe_fill(void *to, int byte, int bytes)
{
    __asm volatile("vdup.8 q0, %[byte]\n"
                   "dlstp.8 lr, %[bytes]\n"
                   "1: vstrb.8 q0, [%[to]], #16\n"
                   "letp lr, 1b"
                   : [to] "+&r"(to) : [byte] "r"(byte), [bytes] "r"(bytes) : "q0", "lr", "memory");
}

/* The loop of armpipe_held_dots, for so many whole vectors after the head. */
#define armpipe_held_loop(vectors)                                                                                \
    __asm volatile("vldrb.8 q0, [%[a]]\n vand q0, q0, %q[mask]\n add %[a], %[head]\n"                            \
                   ".irp i, 1, 2, 3, 4, 5\n .if \\i <= " #vectors "\n vldrb.8 q\\i, [%[a]], #16\n .endif\n .endr\n" \
                   "dls lr, %[columns]\n"                                                                         \
                   "1: vldrb.8 q6, [%[b]]\n"                                                                      \
                   ".if " #vectors "\n add %[b], %[head]\n .endif\n"                                              \
                   "vmladav.s8 %[sum], q0, q6\n"                                                                  \
                   ".irp i, 1, 2, 3, 4, 5\n .if \\i <= " #vectors "\n"                                            \
                   "vldrb.8 q6, [%[b], #16 * (\\i - 1)]\n vmladava.s8 %[sum], q\\i, q6\n"                         \
                   ".endif\n .endr\n"                                                                             \
                   "add %[b], %[rest]\n"                                                                          \
                   "str %[sum], [%[sums]], #4\n"                                                                  \
                   "le lr, 1b"                                                                                    \
                   : [a] "+&r"(a), [b] "+&r"(b), [sums] "+&r"(sums), [sum] "=&Te"(sum)                            \
                   : [mask] "w"(mask), [head] "r"(head), [rest] "r"(vectors ? b_stride - head : b_stride),        \
                     [columns] "r"(columns)                                                                       \
                   : "q0", "q1", "q2", "q3", "q4", "q5", "q6", "lr", "memory")

/* One row of 16 to 96 elements, held in registers, times each row of b. The head is what precedes the whole vectors:
 * it is loaded as a whole one too, and a's copy of it is masked.
 */
static inline void armpipe_held_dots(const int8_t *a, const int8_t *b, int b_stride, int columns, int depth, int32_t *sums)
{
    const int head = (depth - 1) % 16 + 1;
    const int8x16_t mask = vshrq_n_s8(vsubq_n_s8(vreinterpretq_s8_u8(vidupq_n_u8(0, 1)), (int8_t)head), 7);
    int32_t sum;
    switch ((depth - 1) / 16) {
    case 0: armpipe_held_loop(0); break;
    case 1: armpipe_held_loop(1); break;
    case 2: armpipe_held_loop(2); break;
    case 3: armpipe_held_loop(3); break;
    case 4: armpipe_held_loop(4); break;
    default: armpipe_held_loop(5);
    }
}

static inline void armpipe_tiny_dots(const int8_t *a, const int8_t *b, int b_stride, int columns, int depth, int32_t *sums)
{
    const mve_pred16_t inside = vctp8q((uint32_t)depth);
    const int8x16_t held = vldrbq_z_s8(a, inside);
    do {
        *sums++ = vmladavq_s8(held, vldrbq_z_s8(b, inside));
        b += b_stride;
    } while (--columns);
}

/* Two rows times two, so that loads and products alternate. For that, a0 is read one vector ahead: into a1's row. */
static inline void armpipe_dots_2x2(const int8_t *a0, const int8_t *a1, const int8_t *b0, const int8_t *b1, int depth,
                                    int32_t *upper, int32_t *lower)
{
    int32_t s00 = 0, s01 = 0, s10 = 0, s11 = 0;
    __asm volatile("dlstp.8 lr, %[depth]\n"
                   "vldrb.8 q0, [%[a0]], #16\n"
                   "1: vldrb.8 q1, [%[b0]], #16\n"
                   "vmladava.s8 %[s00], q0, q1\n"
                   "vldrb.8 q2, [%[b1]], #16\n"
                   "vmladava.s8 %[s01], q0, q2\n"
                   "vldrb.8 q3, [%[a1]], #16\n"
                   "vmladava.s8 %[s10], q3, q1\n"
                   "vldrb.8 q0, [%[a0]], #16\n"
                   "vmladava.s8 %[s11], q3, q2\n"
                   "letp lr, 1b"
                   : [a0] "+r"(a0), [a1] "+r"(a1), [b0] "+r"(b0), [b1] "+r"(b1), [s00] "+Te"(s00), [s01] "+Te"(s01),
                     [s10] "+Te"(s10), [s11] "+Te"(s11)
                   : [depth] "r"(depth) : "q0", "q1", "q2", "q3", "lr", "memory");
    upper[0] = s00, upper[1] = s01, lower[0] = s10, lower[1] = s11;
}

static inline void armpipe_dots_1x4(const int8_t *a, const int8_t *b0, int b_stride, int depth, int32_t *sums)
{
    const int8_t *b1 = b0 + b_stride, *b2 = b1 + b_stride, *b3 = b2 + b_stride;
    int32_t s0 = 0, s1 = 0, s2 = 0, s3 = 0;
    __asm volatile("dlstp.8 lr, %[depth]\n"
                   "1: vldrb.8 q0, [%[a]], #16\n"
                   "vldrb.8 q1, [%[b0]], #16\n"
                   "vmladava.s8 %[s0], q0, q1\n"
                   "vldrb.8 q2, [%[b1]], #16\n"
                   "vmladava.s8 %[s1], q0, q2\n"
                   "vldrb.8 q1, [%[b2]], #16\n"
                   "vmladava.s8 %[s2], q0, q1\n"
                   "vldrb.8 q2, [%[b3]], #16\n"
                   "vmladava.s8 %[s3], q0, q2\n"
                   "letp lr, 1b"
                   : [a] "+r"(a), [b0] "+r"(b0), [b1] "+r"(b1), [b2] "+r"(b2), [b3] "+r"(b3), [s0] "+Te"(s0),
                     [s1] "+Te"(s1), [s2] "+Te"(s2), [s3] "+Te"(s3)
                   : [depth] "r"(depth) : "q0", "q1", "q2", "lr", "memory");
    sums[0] = s0, sums[1] = s1, sums[2] = s2, sums[3] = s3;
}

static inline int32_t armpipe_dot(const int8_t *a, const int8_t *b, int depth)
{
    int32_t sum = 0;
    __asm volatile("dlstp.8 lr, %[depth]\n"
                   "1: vldrb.8 q0, [%[a]], #16\n"
                   "vldrb.8 q1, [%[b]], #16\n"
                   "vmladava.s8 %[sum], q0, q1\n"
                   "letp lr, 1b"
                   : [a] "+r"(a), [b] "+r"(b), [sum] "+Te"(sum) : [depth] "r"(depth) : "q0", "q1", "lr", "memory");
    return sum;
}

__attribute__((noinline)) static void armpipe_two_rows(const int8_t *a0, const int8_t *a1, const int8_t *b, int b_stride,
                                                       int columns, int depth, int32_t *sums)
{
    for (const int32_t *end = sums + (columns & ~1); sums != end; sums += 2, b += 2 * b_stride) {
        armpipe_dots_2x2(a0, a1, b, b + b_stride, depth, sums, sums + columns);
    }
    if (columns & 1) sums[0] = armpipe_dot(a0, b, depth), sums[columns] = armpipe_dot(a1, b, depth);
}

__attribute__((noinline)) static void armpipe_one_row(const int8_t *a, const int8_t *b, int b_stride, int columns,
                                                      int depth, int32_t *sums)
{
    for (; columns >= 4; columns -= 4, sums += 4, b += 4 * b_stride) armpipe_dots_1x4(a, b, b_stride, depth, sums);
    for (; columns; columns--, b += b_stride) *sums++ = armpipe_dot(a, b, depth);
}

static void armpipe_dots_s8(const int8_t *a, int a_stride, int rows, const int8_t *b, int b_stride, int columns,
                            int depth, int32_t *sums)
{
    for (; depth > 96 && a_stride >= 16 && rows > 1; rows -= 2, a += 2 * a_stride, sums += 2 * columns) {
        armpipe_two_rows(a, a + a_stride, b, b_stride, columns, depth, sums);
    }
    for (; rows; rows--, a += a_stride, sums += columns) {
        if (depth < 16) armpipe_tiny_dots(a, b, b_stride, columns, depth, sums);
        else if (depth <= 96) armpipe_held_dots(a, b, b_stride, columns, depth, sums);
        else armpipe_one_row(a, b, b_stride, columns, depth, sums);
    }
}

/* Eight elements of `bytes` each, as int16. */
static inline int16x8_t armpipe_eight(const int8_t *from, int bytes)
{
    return bytes == 1 ? vldrbq_s16(from) : vldrhq_s16((const int16_t *)(const void *)from);
}

static inline int16x8_t armpipe_up_to_eight(const int8_t *from, int bytes, mve_pred16_t inside)
{
    return bytes == 1 ? vldrbq_z_s16(from, inside) : vldrhq_z_s16((const int16_t *)(const void *)from, inside);
}

__attribute__((always_inline)) static inline void armpipe_wide_dots(const int16_t *a, int a_stride, int rows,
                                                                    const int8_t *b, int b_stride, int bytes,
                                                                    int columns, int depth, int64_t *sums)
{
    const mve_pred16_t rest = vctp16q((uint32_t)depth & 7);
    for (; rows; rows--, a += a_stride, sums += columns) {
        for (int c = 0; c < columns; c += 2) {
            const int next = c + 1 < columns ? c + 1 : c;
            const int8_t *b0 = b + c * b_stride * bytes, *b1 = b + next * b_stride * bytes;
            const int16_t *x = a;
            int64_t s0 = 0, s1 = 0;
            for (int turns = depth >> 3; turns; turns--, x += 8, b0 += 8 * bytes, b1 += 8 * bytes) {
                const int16x8_t held = vldrhq_s16(x);
                s0 = vmlaldavaq_s16(s0, held, armpipe_eight(b0, bytes));
                s1 = vmlaldavaq_s16(s1, held, armpipe_eight(b1, bytes));
            }
            if (depth & 7) {
                const int16x8_t held = vldrhq_z_s16(x, rest);
                s0 = vmlaldavaq_s16(s0, held, armpipe_up_to_eight(b0, bytes, rest));
                s1 = vmlaldavaq_s16(s1, held, armpipe_up_to_eight(b1, bytes, rest));
            }
            sums[c] = s0, sums[next] = s1;
        }
    }
}

static void armpipe_dots_s16(const int16_t *a, int a_stride, int rows, const int8_t *b, int b_stride, int columns,
                             int depth, int64_t *sums)
{
    armpipe_wide_dots(a, a_stride, rows, b, b_stride, 1, columns, depth, sums);
}

static void armpipe_dots_s16s16(const int16_t *a, int a_stride, int rows, const int16_t *b, int b_stride, int columns,
                                int depth, int64_t *sums)
{
    armpipe_wide_dots(a, a_stride, rows, (const int8_t *)b, b_stride, 2, columns, depth, sums);
}

static void armpipe_row_sums(const int8_t *x, int stride, int rows, int depth, int factor, int32_t addend, int32_t *sums)
{
    for (; rows; rows--, x += stride) {
        const int8_t *row = x;
        int32_t sum = 0;
        __asm volatile("dlstp.8 lr, %[depth]\n"
                       "1: vldrb.8 q0, [%[row]], #16\n"
                       "vaddva.s8 %[sum], q0\n"
                       "letp lr, 1b"
                       : [row] "+r"(row), [sum] "+Te"(sum) : [depth] "r"(depth) : "q0", "lr", "memory");
        *sums++ = armpipe_add(armpipe_mul(sum, factor), addend);
    }
}

/* The sums of eight channels, as the products of int16 leave them. */
typedef struct { int32x4_t even, odd; } armpipe_eight_sums;

static inline void armpipe_tap(const int8_t **cell, int step, const int8_t **tap, int channels, int zero,
                               armpipe_eight_sums *sums)
{
    const int16x8_t x = vsubq_n_s16(vldrbq_s16(*cell), (int16_t)zero), weight = vldrbq_s16(*tap);
    armpipe_advance(*cell, step);
    armpipe_advance(*tap, channels);
    sums->even = vaddq_s32(sums->even, vmullbq_int_s16(x, weight));
    sums->odd = vaddq_s32(sums->odd, vmulltq_int_s16(x, weight));
}

/* One pixel, eight channels at a time. The last eight may overlap those before. */
__attribute__((always_inline)) static inline void armpipe_taps(const armpipe_window *w, const int8_t *cells, int zero,
                                                               const int8_t *taps, int height, int width, int32_t *to)
{
    const int channels = w->channels, step = w->x.dilation * channels;
    const int down = w->y.dilation * w->x.in * channels - (width - 1) * step, skip = (w->x.kernel - width + 1) * channels;
    for (int next = 0; next < channels; next += 8) {
        const int c = next < channels - 8 ? next : channels - 8;
        const int8_t *cell = cells + c, *tap = taps + c;
        armpipe_eight_sums sums = {vdupq_n_s32(0), vdupq_n_s32(0)};
        for (int y = height; y > 0; y--) {
            if (width > 1) armpipe_tap(&cell, step, &tap, channels, zero, &sums);
            if (width > 2) armpipe_tap(&cell, step, &tap, channels, zero, &sums);
            for (int x = 3; x < width; x++) armpipe_tap(&cell, step, &tap, channels, zero, &sums);
            armpipe_tap(&cell, down, &tap, skip, zero, &sums);
        }
        vstrwq_scatter_offset_s32(to + c, armpipe_offsets(8), sums.even);
        vstrwq_scatter_offset_s32(to + c + 1, armpipe_offsets(8), sums.odd);
    }
}

static void armpipe_depthwise_s8(const armpipe_window *w, const int8_t *input, int zero, const int8_t *weights, int first,
                                 int count, int32_t *sums)
{
    if (w->channels < 8) {
        armpipe_multiplied_s8(w, input, zero, weights, first, count, sums, 1);
        return;
    }
    for (int pixel = first; pixel < first + count; pixel++, sums += w->channels) {
        const armpipe_part part = armpipe_clip(w, pixel);
        const int8_t *cells = input + part.input, *taps = weights + part.kernel * w->channels;
        if (part.width == 3) armpipe_taps(w, cells, zero, taps, part.height, 3, sums);
        else armpipe_taps(w, cells, zero, taps, part.height, part.width, sums);
    }
}

/* Four channels at a time, in 32 bits, which hold the sum of 511 products. */
static void armpipe_depthwise_s16(const armpipe_window *w, const int16_t *input, int zero, const int8_t *weights,
                                  int first, int count, int64_t *sums)
{
    const int channels = w->channels, step = w->x.dilation * channels, pitch = w->y.dilation * w->x.in * channels;
    if (channels < 4 || w->y.kernel * w->x.kernel > 511) {
        armpipe_multiplied_s16(w, input, zero, weights, first, count, sums, 1);
        return;
    }
    for (int pixel = first; pixel < first + count; pixel++, sums += channels) {
        const armpipe_part part = armpipe_clip(w, pixel);
        for (int next = 0; next < channels; next += 4) {
            const int c = next < channels - 4 ? next : channels - 4;
            int32x4_t sum = vdupq_n_s32(0);
            for (int y = 0; y < part.height; y++) {
                const int16_t *cell = input + part.input + y * pitch + c;
                const int8_t *tap = weights + (part.kernel + y * w->x.kernel) * channels + c;
                for (int x = 0; x < part.width; x++) {
                    sum = vaddq_s32(sum, vmulq_s32(vldrhq_s32(cell + x * step), vldrbq_s32(tap + x * channels)));
                }
            }
            sums[c] = vgetq_lane_s32(sum, 0), sums[c + 1] = vgetq_lane_s32(sum, 1);
            sums[c + 2] = vgetq_lane_s32(sum, 2), sums[c + 3] = vgetq_lane_s32(sum, 3);
        }
    }
}

static void armpipe_max_pool_s8(const armpipe_window *w, const int8_t *input, int pixels, int8_t *output)
{
    const int channels = w->channels, pitch = w->x.in * channels;
    for (int pixel = 0; pixel < pixels; pixel++, output += channels) {
        const armpipe_part part = armpipe_clip(w, pixel);
        for (int c = 0; c < channels; c += 16) {
            const mve_pred16_t inside = vctp8q((uint32_t)(channels - c));
            int8x16_t best = vdupq_n_s8(INT8_MIN);
            for (int y = 0; y < part.height; y++) {
                const int8_t *cells = input + part.input + y * pitch + c;
                for (int x = 0; x < part.width; x++) best = vmaxq_s8(best, vldrbq_z_s8(cells + x * channels, inside));
            }
            vstrbq_p_s8(output + c, best, inside);
        }
    }
}

static void armpipe_average_pool_s8(const armpipe_window *w, const int8_t *input, int pixels, int8_t *output,
                                    int input_zero, int output_zero)
{
    const int channels = w->channels, pitch = w->x.in * channels;
    armpipe_reciprocal by = {0, 0, 0};
    for (int pixel = 0; pixel < pixels; pixel++, output += channels) {
        const armpipe_part part = armpipe_clip(w, pixel);
        armpipe_invert(&by, part.height * part.width);
        for (int c = 0; c < channels; c += 4) {
            const mve_pred16_t inside = vctp32q((uint32_t)(channels - c));
            int32x4_t sum = vdupq_n_s32(armpipe_mul(by.count, -input_zero));
            for (int y = 0; y < part.height; y++) {
                const int8_t *cells = input + part.input + y * pitch + c;
                for (int x = 0; x < part.width; x++) sum = vaddq_s32(sum, vldrbq_z_s32(cells + x * channels, inside));
            }
            sum = vaddq_n_s32(armpipe_scale_lanes(sum, vdupq_n_s32(by.multiplier), vdupq_n_s32(by.exponent)), output_zero);
            vstrbq_p_s32(output + c, vminq_s32(vmaxq_s32(sum, vdupq_n_s32(INT8_MIN)), vdupq_n_s32(INT8_MAX)), inside);
        }
    }
}
