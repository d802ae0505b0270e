/* TOSA's operators in C99. library.py says how this file is cut up.
 * Two things are left to the compiler, and all of Arm's agree: >> keeps the sign, and a cast to a signed type wraps.
 */

static inline int32_t armpipe_add(int32_t a, int32_t b) { return (int32_t)((uint32_t)a + (uint32_t)b); }

static inline int32_t armpipe_sub(int32_t a, int32_t b) { return (int32_t)((uint32_t)a - (uint32_t)b); }

static inline int32_t armpipe_mul(int32_t a, int32_t b) { return (int32_t)((uint32_t)a * (uint32_t)b); }

static inline int32_t armpipe_divide(int32_t a, int32_t b) { return b == -1 ? armpipe_sub(0, a) : b ? a / b : a; }

/* A function, since compilers warn if a variable is compared with itself. */
static inline bool armpipe_greater(int32_t a, int32_t b) { return a > b; }

static inline int32_t armpipe_clamp(int32_t x, int32_t low, int32_t high)
{
    const int32_t raised = x < low ? low : x;
    return raised > high ? high : raised;
}

static inline int32_t armpipe_saturate(int64_t x)
{
    return x == (int32_t)x ? (int32_t)x : x < 0 ? INT32_MIN : INT32_MAX;
}

/* x / 2^shift, with halves rounded up. */
static inline int32_t armpipe_round(int32_t x, int shift)
{
    return shift ? (x >> shift) + ((x >> (shift - 1)) & 1) : x;
}

static inline int32_t armpipe_mul_round(int32_t a, int32_t b, int shift)
{
    return (int32_t)((((int64_t)a * b >> (shift - 1)) + 1) >> 1);
}

/* x * multiplier * 2^(exponent - 31), rounded once. TOSA requires that the left shift does not overflow. */
static inline int32_t armpipe_scale(int32_t x, int32_t multiplier, int exponent)
{
    if (exponent < -1) return ((int32_t)((int64_t)x * multiplier >> 32) + (1 << (-2 - exponent))) >> (-1 - exponent);
    const int32_t shifted = (int32_t)((uint32_t)x << (exponent + 1));
    const int32_t held = shifted >> (exponent + 1) == x ? shifted : x < 0 ? INT32_MIN : INT32_MAX;
    return (int32_t)(((int64_t)held * multiplier + 0x80000000) >> 32);
}

/* The same with TOSA's double rounding: first at bit 31 of the product, and then with halves away from zero. */
static inline int32_t armpipe_scale_twice(int32_t x, int32_t multiplier, int exponent)
{
    if (exponent >= 0) return armpipe_scale(x, multiplier, exponent);
    const int32_t high = (int32_t)(((int64_t)x * multiplier + 0x40000000) >> 31);
    return armpipe_round(high - (high < 0), -exponent);
}

static inline int32_t armpipe_scale_wide(int64_t x, int32_t multiplier, int exponent)
{
    const int64_t halves = (int64_t)((uint64_t)x * (uint32_t)multiplier) >> (30 - exponent);
    return armpipe_saturate((halves + 1) >> 1);
}

static inline int32_t armpipe_clz(int32_t x)
{
    uint32_t bits = (uint32_t)x;
    int32_t zeros = 32;
    for (int half = 16; half; half >>= 1) {
        if (bits >> half) bits >>= half, zeros -= half;
    }
    return zeros - (int32_t)bits;
}

static inline int32_t armpipe_interpolate(const int16_t *table, int32_t x)
{
    const int16_t *entry = table + 256 + (x >> 7);
    return entry[0] * 128 + (entry[1] - entry[0]) * (x & 127);
}

static inline int32_t armpipe_nearest(float x)
{
    return x >= 2147483648.0f ? INT32_MAX : x >= -2147483648.0f ? (int32_t)rintf(x) : x < 0 ? INT32_MIN : 0;
}

static inline void armpipe_copy(void *to, const void *from, int bytes) { memcpy(to, from, (size_t)bytes); }

static inline void armpipe_fill(void *to, int byte, int bytes) { memset(to, byte, (size_t)bytes); }

/* Cell k of window o is at (o * stride + k * dilation - pad) / spread, if that is whole and inside the input. */
typedef struct { int in, out, kernel, stride, dilation, spread, pad; } armpipe_axis;

typedef struct { armpipe_axis z, y, x; int channels, element_bytes; } armpipe_window;

/* Negative for padding. */
static inline int armpipe_position(const armpipe_axis *axis, int at)
{
    if (axis->spread > 1) at = at % axis->spread ? -1 : at / axis->spread;
    return at < axis->in ? at : -1;
}

/* Writes the cells of one line of a window, which starts at `at`. */
static inline void armpipe_patch_line(const armpipe_axis *x, const int8_t *line, int at, int cell, int zero, int8_t *to)
{
    for (int k = 0; k < x->kernel; k++, at += x->dilation, to += cell) {
        const int column = armpipe_position(x, at);
        if (column < 0) armpipe_fill(to, zero, cell);
        else armpipe_copy(to, line + column * cell, cell);
    }
}

/* The windows of some output pixels, one after another (im2col). */
static void armpipe_patches(const armpipe_window *w, const void *input, int first, int count, int zero, void *patches)
{
    const int cell = w->channels * w->element_bytes, run = w->x.kernel * cell, pitch = w->x.in * cell;
    int8_t *to = (int8_t *)patches;
    for (int pixel = first; pixel < first + count; pixel++) {
        const int row = pixel / w->x.out, plane = row / w->y.out, image = plane / w->z.out;
        const int left = pixel % w->x.out * w->x.stride - w->x.pad, top = row % w->y.out * w->y.stride - w->y.pad;
        const bool whole = w->x.dilation == 1 && left >= 0 && left + w->x.kernel <= w->x.in;
        for (int kz = 0; kz < w->z.kernel; kz++) {
            const int z = armpipe_position(&w->z, plane % w->z.out * w->z.stride + kz * w->z.dilation - w->z.pad);
            for (int ky = 0; ky < w->y.kernel; ky++, to += run) {
                const int y = armpipe_position(&w->y, top + ky * w->y.dilation);
                if (z < 0 || y < 0) {
                    armpipe_fill(to, zero, run);
                    continue;
                }
                const int8_t *line = (const int8_t *)input + ((image * w->z.in + z) * w->y.in + y) * pitch;
                if (whole) armpipe_copy(to, line + left * cell, run);
                else armpipe_patch_line(&w->x, line, left, cell, zero, to);
            }
        }
    }
}

/* sums[r][c] is the dot product of row r of a and row c of b. */
static void armpipe_dots_T(const ELEMENT *a, int a_stride, int rows, const WEIGHT *b, int b_stride, int columns,
                           int depth, SUM *sums)
{
    for (int r = 0; r < rows; r++, sums += columns) {
        const ELEMENT *x = a + r * a_stride;
        for (int c = 0; c < columns; c += 2) {
            const int next = c + 1 < columns ? c + 1 : c;
            const WEIGHT *b0 = b + c * b_stride, *b1 = b + next * b_stride;
            WRAPPING s0 = 0, s1 = 0;
            for (int k = 0; k < depth; k++) {
                s0 += (WRAPPING)(x[k] * b0[k]);
                s1 += (WRAPPING)(x[k] * b1[k]);
            }
            sums[c] = (SUM)s0;
            sums[next] = (SUM)s1;
        }
    }
}

static void armpipe_row_sums(const int8_t *x, int stride, int rows, int depth, int factor, int32_t addend,
                             int32_t *sums)
{
    for (int r = 0; r < rows; r++) {
        int32_t sum = 0;
        for (int k = 0; k < depth; k++) sum = armpipe_add(sum, x[r * stride + k]);
        sums[r] = armpipe_add(armpipe_mul(sum, factor), addend);
    }
}

/* The part of a window that is inside the image: where it starts in the input and in the kernel, and its size. */
typedef struct { int input, kernel, height, width; } armpipe_part;

/* How many of a window's cells are inside on one axis, after `skipped` that are not. */
static inline int armpipe_inside(const armpipe_axis *axis, int start, int *skipped)
{
    const int end = start < axis->in ? (axis->in - start + axis->dilation - 1) / axis->dilation : 0;
    *skipped = start < 0 ? (axis->dilation - 1 - start) / axis->dilation : 0;
    return (end < axis->kernel ? end : axis->kernel) - *skipped;
}

static inline armpipe_part armpipe_clip(const armpipe_window *w, int pixel)
{
    const int row = pixel / w->x.out;
    const int top = row % w->y.out * w->y.stride - w->y.pad, left = pixel % w->x.out * w->x.stride - w->x.pad;
    int ky, kx;
    const int height = armpipe_inside(&w->y, top, &ky), width = armpipe_inside(&w->x, left, &kx);
    const int y = row / w->y.out * w->y.in + top + ky * w->y.dilation, x = left + kx * w->x.dilation;
    const armpipe_part part = {(y * w->x.in + x) * w->channels, ky * w->x.kernel + kx, width > 0 ? height : 0, width};
    return part;
}

/* A depthwise convolution that makes `multiplier` channels of each. */
static inline void armpipe_multiplied_T(const armpipe_window *w, const ELEMENT *input, int zero, const WEIGHT *weights,
                                        int first, int count, SUM *sums, int multiplier)
{
    const int outputs = w->channels * multiplier, step = w->x.dilation * w->channels;
    for (int pixel = first; pixel < first + count; pixel++) {
        const armpipe_part part = armpipe_clip(w, pixel);
        for (int c = 0; c < outputs; c++) {
            WRAPPING sum = 0;
            for (int y = 0; y < part.height; y++) {
                const ELEMENT *cells = input + part.input + y * w->y.dilation * w->x.in * w->channels + c / multiplier;
                const WEIGHT *taps = weights + (part.kernel + y * w->x.kernel) * outputs + c;
                for (int x = 0; x < part.width; x++) sum += (WRAPPING)((cells[x * step] - zero) * taps[x * outputs]);
            }
            *sums++ = (SUM)sum;
        }
    }
}

static void armpipe_depthwise_T(const armpipe_window *w, const ELEMENT *input, int zero, const WEIGHT *weights,
                                int first, int count, SUM *sums)
{
    armpipe_multiplied_T(w, input, zero, weights, first, count, sums, 1);
}

/* Whether x takes the place of the largest so far. The first NaN wins. */
static inline bool armpipe_exceeds_T(ELEMENT x, ELEMENT best) { return x > best; }

static inline bool armpipe_exceeds_f32(float x, float best) { return !(x <= best) && !isnan(best); }

static void armpipe_max_pool_T(const armpipe_window *w, const ELEMENT *input, int pixels, ELEMENT *output)
{
    const int channels = w->channels, pitch = w->x.in * channels;
    for (int pixel = 0; pixel < pixels; pixel++) {
        const armpipe_part part = armpipe_clip(w, pixel);
        for (int c = 0; c < channels; c++) {
            ELEMENT best = LOWEST;
            for (int y = 0; y < part.height; y++) {
                const ELEMENT *cells = input + part.input + y * pitch + c;
                for (int x = 0; x < part.width; x++) {
                    if (armpipe_exceeds_T(cells[x * channels], best)) best = cells[x * channels];
                }
            }
            *output++ = best;
        }
    }
}

static inline SUM armpipe_window_sum_T(const armpipe_window *w, const ELEMENT *input, armpipe_part part)
{
    WRAPPING sum = 0;
    for (int y = 0; y < part.height; y++) {
        const ELEMENT *cells = input + part.input + y * w->x.in * w->channels;
        for (int x = 0; x < part.width; x++) sum += (WRAPPING)cells[x * w->channels];
    }
    return (SUM)sum;
}

/* TOSA divides by multiplying with this. */
typedef struct { int count, exponent; int32_t multiplier; } armpipe_reciprocal;

static inline void armpipe_invert(armpipe_reciprocal *reciprocal, int count)
{
    if (reciprocal->count == count) return;
    const int bits = 32 - armpipe_clz(count - 1);
    reciprocal->count = count;
    reciprocal->exponent = 1 - bits;
    reciprocal->multiplier = (int32_t)((((int64_t)1 << 30 | 1) << bits) / count);
}

static void armpipe_average_pool_T(const armpipe_window *w, const ELEMENT *input, int pixels, ELEMENT *output,
                                   int input_zero, int output_zero)
{
    armpipe_reciprocal by = {0, 0, 0};
    for (int pixel = 0; pixel < pixels; pixel++) {
        const armpipe_part part = armpipe_clip(w, pixel);
        armpipe_invert(&by, part.height * part.width);
        for (int c = 0; c < w->channels; c++) {
            const int32_t sum = (int32_t)armpipe_window_sum_T(w, input + c, part);
            const int32_t centred = armpipe_sub(sum, armpipe_mul(by.count, input_zero));
            const int32_t mean = armpipe_scale(centred, by.multiplier, by.exponent);
            *output++ = (ELEMENT)armpipe_clamp(mean + output_zero, LOWEST, ~LOWEST);
        }
    }
}

static void armpipe_average_pool_f32(const armpipe_window *w, const float *input, int pixels, float *output)
{
    for (int pixel = 0; pixel < pixels; pixel++) {
        const armpipe_part part = armpipe_clip(w, pixel);
        const float count = (float)(part.height * part.width);
        for (int c = 0; c < w->channels; c++) *output++ = armpipe_window_sum_f32(w, input + c, part) / count;
    }
}

/* Output cell o of a resize is at (o * down + offset) / up. */
typedef struct { int in, out, up, down, offset; } armpipe_grid;

/* The input cells on either side of an output cell, and how far it is from the first, in steps of 1 / up. */
typedef struct { int low, high, part; } armpipe_sample;

static inline armpipe_sample armpipe_locate(const armpipe_grid *grid, int cell)
{
    const int at = cell * grid->down + grid->offset + grid->up, above = at / grid->up, last = grid->in - 1;
    const armpipe_sample sample = {armpipe_clamp(above - 1, 0, last), armpipe_clamp(above, 0, last), at % grid->up};
    return sample;
}

static inline int armpipe_closest(const armpipe_grid *grid, int cell)
{
    const armpipe_sample sample = armpipe_locate(grid, cell);
    return 2 * sample.part >= grid->up ? sample.high : sample.low;
}

static void armpipe_nearest_cells(const armpipe_grid *grids, const void *input, int images, int cell, void *output)
{
    int8_t *to = (int8_t *)output;
    for (int row = 0; row < images * grids[0].out; row++) {
        const int y = row / grids[0].out * grids[0].in + armpipe_closest(grids, row % grids[0].out);
        for (int x = 0; x < grids[1].out; x++, to += cell) {
            armpipe_copy(to, (const int8_t *)input + (y * grids[1].in + armpipe_closest(grids + 1, x)) * cell, cell);
        }
    }
}

/* Integers are left multiplied by `up`, as TOSA has it. */
static inline SUM armpipe_blend_T(SUM low, SUM high, int part, int up) { return low * (up - part) + high * part; }

static inline float armpipe_blend_f32(float low, float high, int part, int up)
{
    const float share = (float)part / (float)up;
    return low * (1.0f - share) + high * share;
}

static void armpipe_bilinear_T(const armpipe_grid *grids, const ELEMENT *input, int images, int channels, SUM *output)
{
    const int pitch = grids[1].in * channels;
    for (int row = 0; row < images * grids[0].out; row++) {
        const armpipe_sample y = armpipe_locate(grids, row % grids[0].out);
        const ELEMENT *image = input + row / grids[0].out * grids[0].in * pitch;
        const ELEMENT *upper = image + y.low * pitch, *lower = image + y.high * pitch;
        for (int column = 0; column < grids[1].out; column++) {
            const armpipe_sample x = armpipe_locate(grids + 1, column);
            for (int c = 0, left = x.low * channels, right = x.high * channels; c < channels; c++) {
                const SUM top = armpipe_blend_T(upper[left + c], upper[right + c], x.part, grids[1].up);
                const SUM bottom = armpipe_blend_T(lower[left + c], lower[right + c], x.part, grids[1].up);
                *output++ = armpipe_blend_T(top, bottom, y.part, grids[0].up);
            }
        }
    }
}

static void armpipe_argmax_T(const ELEMENT *input, int outer, int length, int inner, int32_t *output)
{
    for (int i = 0; i < outer * inner; i++) {
        const ELEMENT *line = input + i / inner * length * inner + i % inner;
        ELEMENT best = line[0];
        int32_t index = 0;
        for (int k = 1; k < length; k++) {
            if (armpipe_exceeds_T(line[k * inner], best)) best = line[k * inner], index = k;
        }
        output[i] = index;
    }
}

/* False if an index is out of range. */
static bool armpipe_gather(const void *values, const int32_t *indices, void *output, int batches, int rows, int count,
                           int bytes)
{
    for (int i = 0; i < batches * count; i++) {
        if (indices[i] < 0 || indices[i] >= rows) return false;
        const int row = i / count * rows + indices[i];
        armpipe_copy((int8_t *)output + i * bytes, (const int8_t *)values + row * bytes, bytes);
    }
    return true;
}

static bool armpipe_scatter(const void *updates, const int32_t *indices, void *output, int batches, int rows, int count,
                            int bytes)
{
    for (int i = 0; i < batches * count; i++) {
        if (indices[i] < 0 || indices[i] >= rows) return false;
        const int row = i / count * rows + indices[i];
        armpipe_copy((int8_t *)output + row * bytes, (const int8_t *)updates + i * bytes, bytes);
    }
    return true;
}
