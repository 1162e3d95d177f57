# A multiboot kernel for QEMU's software AMD-V. It injects one interrupt into a guest, which then spins with interrupts
# off for longer than QEMU's budget of instructions. It prints how often the guest's handler ran.
.code32

.set CODE, 8
.set DATA, 16
.set VECTOR, 0x20
.set DEBUG_CONSOLE, 0xe9
.set DEBUG_EXIT, 0xf4
.set MSR_EFER, 0xc0000080
.set EFER_SVME, 1 << 12
.set MSR_HOST_SAVE_AREA, 0xc0010117
.set EXIT_VMMCALL, 0x81

.macro flat_segment selector, attributes
  .word \selector, \attributes
  .long 0xffffffff
  .quad 0
.endm

.macro table_register base, limit
  .long 0, \limit, \base, 0
.endm

.text
.set MULTIBOOT_MAGIC, 0x1badb002
  .long MULTIBOOT_MAGIC, 0, -MULTIBOOT_MAGIC

.globl _start
_start:
  # An interrupt gate holds its handler's address in two halves.
  mov $handler, %eax
  mov %ax, gate
  shr $16, %eax
  mov %ax, gate + 6

  mov $MSR_EFER, %ecx
  rdmsr
  or $EFER_SVME, %eax
  wrmsr
  mov $MSR_HOST_SAVE_AREA, %ecx
  mov $host_state, %eax
  xor %edx, %edx
  wrmsr
  mov $vmcb, %eax
  vmrun

  mov $'?', %al
  cmpl $EXIT_VMMCALL, exit_code
  jne 1f
  mov digit, %al
1:
  out %al, $DEBUG_CONSOLE
  out %al, $DEBUG_EXIT

guest:
  mov $60000000, %ecx
  loop .
  vmmcall

handler:
  incb digit
  iret

.data
.balign 4096
vmcb:                       # See appendix B of AMD's manual, volume 2.
.org vmcb + 0x10
  .long 3                   # Intercepts VMRUN and VMMCALL.
.org vmcb + 0x58
  .long 1                   # The address space's id.
.org vmcb + 0x70
exit_code:
.org vmcb + 0xa8
  .long 1 << 31 | VECTOR    # The event to inject: an external interrupt.
.org vmcb + 0x400
  flat_segment DATA, 0xc93  # ES
  flat_segment CODE, 0xc9b  # CS
  flat_segment DATA, 0xc93  # SS
  flat_segment DATA, 0xc93  # DS
.org vmcb + 0x460
  table_register gdt, 3*8-1
.org vmcb + 0x480
  table_register idt, VECTOR*8+7
.org vmcb + 0x4d0
  .long EFER_SVME
.org vmcb + 0x558
  .quad 0x11, 0x400, 0, 2   # CR0 in protected mode, DR7, DR6, and RFLAGS with interrupts off.
  .long guest
.org vmcb + 0x5d8
  .long stack_top
.org vmcb + 4096

host_state:
  .skip 4096
gdt:
  .quad 0, 0x00cf9b000000ffff, 0x00cf93000000ffff
idt:
  .skip VECTOR * 8
gate:
  .word 0, CODE, 0x8e00, 0
  .skip 256
stack_top:
digit:
  .byte '0'
