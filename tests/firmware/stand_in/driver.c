/* A driver that hands each job to the test. */
#include "ethosu_driver.h"

struct ethosu_driver {
    int reserved;
};

static struct ethosu_driver only;
int (*npu)(const void *payload, int payload_bytes, const uint64_t *regions, const size_t *region_bytes, int count);

struct ethosu_driver *ethosu_reserve_driver(void) { return only.reserved++ ? NULL : &only; }

void ethosu_release_driver(struct ethosu_driver *driver) { driver->reserved--; }

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *payload, const int payload_bytes,
                     uint64_t *const regions, const size_t *region_bytes, const int count, void *argument)
{
    (void)argument;
    return driver == &only ? npu(payload, payload_bytes, regions, region_bytes, count) : -1;
}
