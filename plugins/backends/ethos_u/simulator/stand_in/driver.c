/* It programs the registers that Arm's driver does for a job, so the host cannot tell the two apart. */
#include "ethosu_driver.h"

#include <stdio.h>

enum { STATUS = 1, CMD = 2, QBASE = 4, QCONFIG = 7, QSIZE = 8, CONFIG = 10, REGIONCFG = 15, BASEP = 32 }; /* In words. */
enum { RECORD_CONFIG = 1, RECORD_COMMANDS = 2, RECORD_FILLER = 5 };
enum { START = 1, CLEAR_IRQ = 2, END_REACHED = 1 << 5, CACHE = 2 };
#define COP1 0x31504F43u
#define PRODUCT_AND_MACS 0xF000000Fu

static struct ethosu_driver *only;

static int refuse(const char *why)
{
    fprintf(stderr, "driver: %s\n", why);
    return -1;
}

int ethosu_init(struct ethosu_driver *driver, void *registers, const void *fast_memory, size_t fast_memory_size,
                uint32_t secure, uint32_t privileged)
{
    (void)secure, (void)privileged;
    *driver = (struct ethosu_driver){registers, (uintptr_t)fast_memory, fast_memory_size, false, false};
    only = driver;
    return 0;
}

struct ethosu_driver *ethosu_reserve_driver(void)
{
    if (only == NULL || only->reserved) return NULL;
    only->reserved = true;
    return only;
}

void ethosu_release_driver(struct ethosu_driver *driver) { driver->reserved = false; }

void ethosu_irq_handler(struct ethosu_driver *driver)
{
    driver->registers[CMD] = CLEAR_IRQ;
    driver->finished = true;
}

/* The host runs the job when it sees this call. */
__attribute__((noipa)) void ethosu_semaphore_take(volatile bool *flag)
{
    while (!*flag) {}
    *flag = false;
}

static int run(struct ethosu_driver *driver, const uint32_t *commands, uint32_t words, const uint64_t *regions, int count)
{
    static const uint32_t ports[] = {NPU_REGIONCFG_0, NPU_REGIONCFG_1, NPU_REGIONCFG_2, 1};
    volatile uint32_t *registers = driver->registers;
    if ((uintptr_t)commands % 16 != 0) return refuse("the commands are not aligned to 16 bytes");
    registers[QBASE] = (uintptr_t)commands;
    registers[QSIZE] = 4 * words;
    registers[QCONFIG] = NPU_QCONFIG;
    registers[REGIONCFG] = 0;
    for (int i = 0; i < count && i < 4; i++) {
        if (regions[i] % 16 != 0) return refuse("a region is not aligned to 16 bytes");
        registers[BASEP + 2 * i] = (uint32_t)regions[i];
        registers[REGIONCFG] |= ports[i] << 2 * i;
    }
    registers[CMD] = START;
    ethosu_semaphore_take(&driver->finished);
    return registers[STATUS] & END_REACHED ? 0 : refuse("the NPU stopped before the end of the commands");
}

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *payload, int payload_bytes, uint64_t *regions,
                     const size_t *region_bytes, int count, void *argument)
{
    const uint32_t *word = payload, *end = word + payload_bytes / 4;
    (void)argument;
    if (word == end || *word++ != COP1) return refuse("the payload does not start with COP1");
    if (driver->fast_memory != 0 && count > CACHE) {
        if (region_bytes[CACHE] > driver->fast_memory_size) return refuse("the fast memory is too small");
        regions[CACHE] = driver->fast_memory;
    }
    while (word < end) {
        uint32_t head = *word++;
        switch (head & 0xFF) {
        case RECORD_CONFIG:
            if ((*word ^ driver->registers[CONFIG]) & PRODUCT_AND_MACS) return refuse("the stream is for another NPU");
            word += 2;
            break;
        case RECORD_COMMANDS:
            return run(driver, word, head >> 16 | (head & 0xFF00) << 8, regions, count);
        case RECORD_FILLER:
            break;
        default:
            return refuse("the payload has an unknown record");
        }
    }
    return refuse("the payload has no commands");
}
