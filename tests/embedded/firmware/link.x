/* Arm's MPS2 AN386 board, a Cortex-M4, as QEMU has it. The loader fills RAM, so nothing is copied. */
MEMORY {
    CODE : ORIGIN = 0x00000000, LENGTH = 256K
    RAM : ORIGIN = 0x20000000, LENGTH = 128K
}

ENTRY(reset)

SECTIONS {
    .text : {
        LONG(ORIGIN(RAM) + LENGTH(RAM))
        KEEP(*(.vectors))
        *(.text .text.* .rodata .rodata.*)
    } > CODE
    .data : { *(.data .data.* .bss .bss.*) } > RAM
    /DISCARD/ : { *(.ARM.exidx .ARM.exidx.*) }
}
