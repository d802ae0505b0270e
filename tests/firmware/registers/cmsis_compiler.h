/* While the driver waits for an event, the NPU of registers.c does its job. */
#include <string.h>

void serve_registers(void);
#define __WFE() serve_registers()
#define __SEV() ((void)0)
