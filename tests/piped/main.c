/* Firmware for the model `m`, whose NPU is at the other end of its standard streams. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ethosu_driver.h"
#include "m.h"

enum { JOB = 1000 };

static struct ethosu_driver {
    const void *payload;
    uint64_t *regions; /* Like Arm's driver, it reads these only when the job ends. */
    const size_t *region_bytes;
    int payload_bytes, count, polls, reserved;
} npu;

static void tell(int32_t number) { fwrite(&number, sizeof number, 1, stdout); }

static void send(const void *bytes, size_t count)
{
    tell((int32_t)count);
    if (count) fwrite(bytes, 1, count, stdout);
}

static void receive(void *bytes, size_t count)
{
    fflush(stdout);
    if (count && fread(bytes, 1, count, stdin) != count) exit(0);
}

struct ethosu_driver *ethosu_reserve_driver(void) { return npu.reserved++ ? NULL : &npu; }

void ethosu_release_driver(struct ethosu_driver *driver) { driver->reserved--; }

int ethosu_invoke_async(struct ethosu_driver *driver, const void *payload, int payload_bytes, uint64_t *regions,
                        const size_t *region_bytes, int count, void *argument)
{
    (void)argument;
    *driver = (struct ethosu_driver){payload, regions, region_bytes, payload_bytes, count, 2, 1};
    return 0;
}

int ethosu_wait(struct ethosu_driver *driver, bool block)
{
    if (!block && driver->polls-- > 0) return 1;
    tell(JOB);
    send(driver->payload, (size_t)driver->payload_bytes);
    size_t sizes[4] = {0, driver->region_bytes[1], driver->count == 3 ? driver->region_bytes[2] : 0, 0};
    int32_t constants[2]; /* The driver is not told their sizes. */
    receive(constants, sizeof constants);
    sizes[0] = (size_t)constants[0], sizes[3] = (size_t)constants[1];
    for (int i = 0; i < 4; i++) send(i < driver->count ? (void *)(uintptr_t)driver->regions[i] : NULL, sizes[i]);
    receive((void *)(uintptr_t)driver->regions[1], driver->region_bytes[1]);
    return 0;
}

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *payload, int payload_bytes, uint64_t *regions,
                     const size_t *region_bytes, int count, void *argument)
{
    ethosu_invoke_async(driver, payload, payload_bytes, regions, region_bytes, count, argument);
    return ethosu_wait(driver, true);
}

/* Of just that size, so that the sanitiser sees any access beyond it. */
static void *memory(size_t count)
{
    void *block;
    return posix_memalign(&block, M_ALIGNMENT, count) ? NULL : memset(block, 0x5A, count);
}

#ifdef STATEFUL
static m_state state;
#define ARGUMENTS arena, cache, &state
#else
#define ARGUMENTS arena, cache
#endif

static void *arena, *cache;

static int call(int32_t how)
{
    m_job job;
    if (how == 0) return m_invoke(ARGUMENTS);
    if (how == 3) return m_selftest(arena, cache);
#ifdef M_EXTERNAL_WEIGHTS
    if (how > 3) {
        static void *files[16], **file = files;
        receive(*file = memory((size_t)how), (size_t)how);
        return m_load_weights(*file++, (size_t)how);
    }
#endif
    int status = m_start(&job, ARGUMENTS);
    if (status != M_OK) return status;
    if (how == 1) return m_finish(&job);
    while ((status = m_poll(&job)) == M_RUNNING) continue;
    return status;
}

int main(void)
{
    arena = memory(M_ARENA_SIZE);
    cache = memory(M_CACHE_SIZE);
#ifdef STATEFUL
    m_reset(&state);
#endif
    for (int32_t how;;) {
        receive(&how, sizeof how);
        receive(arena, M_ARENA_SIZE);
        tell(call(how));
        send(arena, M_ARENA_SIZE);
    }
}
