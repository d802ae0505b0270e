/* QEMU's mps3-an547 starts from the vectors in its ITCM. All else is in DDR, which has room for any model. */
MEMORY {
    ITCM : ORIGIN = 0x00000000, LENGTH = 512K
    DDR : ORIGIN = 0x60000000, LENGTH = 1008M
}
ENTRY(Reset_Handler)
EXTERN(ethosu_invoke_v3 ethosu_semaphore_take ethosu_irq_handler) /* The host wants them, called or not. */
SECTIONS {
    .vectors : { KEEP(*(.vectors)) *(.vectors.*) } > ITCM
    .text : { *(.text*) } > DDR
    .ARM.exidx : { *(.ARM.exidx*) } > DDR
    .rodata : { *(.rodata*) *(nn_model) } > DDR
    .data : { *(.data*) } > DDR
    .bss (NOLOAD) : { *(.bss*) *(COMMON) } > DDR
    .heap (NOLOAD) : ALIGN(8) { end = .; . += 1M; stack_top = .; } > DDR
}
