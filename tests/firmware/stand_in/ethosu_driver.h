/* The three functions of Arm's core driver that generated code calls. */
#include <stddef.h>
#include <stdint.h>

struct ethosu_driver;
struct ethosu_driver *ethosu_reserve_driver(void);
void ethosu_release_driver(struct ethosu_driver *driver);
int ethosu_invoke_v3(struct ethosu_driver *driver, const void *payload, const int payload_bytes,
                     uint64_t *const regions, const size_t *region_bytes, const int count, void *argument);
