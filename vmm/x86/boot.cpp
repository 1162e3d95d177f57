#include "vmm/x86/boot.h"

#include <asm/bootparam.h>

#include <array>

#include "base/error.h"
#include "base/io.h"
#include "vmm/x86/kernel_loader.h"
#include "vmm/x86/layout.h"
#include "vmm/x86/mp_table.h"

namespace thaw {
namespace {

constexpr std::size_t kMaxCommandLine = 2047;
constexpr std::uint32_t kUsableRam = 1;

// Flat 64-bit code and flat data, at the selectors that the protocol names.
constexpr std::uint16_t kCodeSelector = 0x10, kDataSelector = 0x18;
constexpr std::array<std::uint64_t, 4> kGdt{0, 0, 0x00af'9b00'0000'ffff, 0x00cf'9300'0000'ffff};

constexpr std::uint64_t kCr0Protected = 1, kCr0ExtensionType = 1 << 4, kCr0NumericError = 1 << 5;
constexpr std::uint64_t kCr0Paging = 1ULL << 31, kCr4Pae = 1 << 5, kEferLongMode = 1 << 8 | 1 << 10;

// Maps all RAM below the hole onto itself, in 2 MiB pages.
void write_page_tables(GuestMemory memory) {
  constexpr std::uint64_t kPresentAndWritable = 3, kLarge = 0x80, kEntrySize = 8, kLargePage = 2 * kMiB;
  const auto top = layout::kPageTables, pointers = top + kPageSize, directories = pointers + kPageSize;
  const auto link = [](GuestAddr table) { return static_cast<std::uint64_t>(table) | kPresentAndWritable; };
  memory.store(top, link(pointers));
  for (std::uint64_t i = 0; i * kGiB < memory.below_hole().size(); ++i) {
    memory.store(pointers + kEntrySize * i, link(directories + kPageSize * i));
  }
  for (std::uint64_t i = 0; i * kLargePage < memory.below_hole().size(); ++i) {
    memory.store(directories + kEntrySize * i, i * kLargePage | kLarge | kPresentAndWritable);
  }
}

void describe_ram(boot_params& parameters, GuestMemory memory) {
  const auto add = [&](std::uint64_t start, std::uint64_t size) {
    if (size > 0) parameters.e820_table[parameters.e820_entries++] = {.addr = start, .size = size, .type = kUsableRam};
  };
  add(0, layout::kLowRamEnd);
  add(layout::kHighRamStart, memory.below_hole().size() - layout::kHighRamStart);
  add(GuestMemory::kHoleEnd, memory.above_hole().size());
}

// At the top, since the kernel puts early allocations right behind its own end.
void load_initrd(setup_header& header, int file, std::span<std::byte> ram, std::uint64_t kernel_end) {
  const auto size = file_size(file);
  if (size + kPageSize > ram.size() - kernel_end) {
    throw RequestError{"the initrd does not fit in ", format_size(ram.size()), " beside the kernel; raise --memory"};
  }
  const auto start = round_down(ram.size() - size, kPageSize);
  read_at(file, ram.subspan(start, size), 0);
  header.ramdisk_image = static_cast<std::uint32_t>(start);
  header.ramdisk_size = static_cast<std::uint32_t>(size);
}

kvm_segment flat_segment(std::uint16_t selector, std::uint8_t type) {
  kvm_segment segment{};
  segment.limit = 0xffff'ffff;
  segment.selector = selector;
  segment.type = type;
  segment.present = segment.s = segment.g = 1;
  (selector == kCodeSelector ? segment.l : segment.db) = 1;
  return segment;
}

}  // namespace

kvm_regs prepare_boot(const BootSource& source, GuestMemory memory, std::uint32_t cpus) {
  const auto& line = source.command_line;
  if (line.size() > kMaxCommandLine) {
    throw RequestError{"the kernel's command line has ", line.size(), " bytes with its devices; ", kMaxCommandLine,
                       " fit"};
  }
  const auto kernel = load_kernel(source.kernel.get(), memory);
  std::memcpy(memory.slice(layout::kCommandLine, line.size() + 1).data(), line.c_str(), line.size() + 1);

  boot_params parameters{};
  parameters.hdr.boot_flag = 0xaa55;
  parameters.hdr.header = 0x5372'6448;  // "HdrS"
  parameters.hdr.version = 0x020c;
  parameters.hdr.type_of_loader = 0xff;  // One without an assigned number.
  parameters.hdr.cmd_line_ptr = static_cast<std::uint32_t>(layout::kCommandLine);
  if (source.initrd) load_initrd(parameters.hdr, source.initrd.get(), memory.below_hole(), kernel.end);
  describe_ram(parameters, memory);
  memory.store(layout::kBootParameters, parameters);
  memory.store(layout::kGdt, kGdt);
  write_page_tables(memory);
  write_mp_table(memory, cpus);

  kvm_regs registers{};
  registers.rflags = 2;  // The one bit that is always set.
  registers.rip = static_cast<std::uint64_t>(kernel.entry);
  registers.rsi = static_cast<std::uint64_t>(layout::kBootParameters);
  registers.rsp = static_cast<std::uint64_t>(layout::kPageTables);
  return registers;
}

kvm_sregs enter_long_mode(kvm_sregs special) {
  // Intel checks these on entry: each segment is marked accessed, and the task is a busy, 64-bit one.
  constexpr std::uint8_t kCode = 0xb, kData = 0x3, kBusyTask = 0xb;
  special.cs = flat_segment(kCodeSelector, kCode);
  special.ds = special.es = special.fs = special.gs = special.ss = flat_segment(kDataSelector, kData);
  special.tr.type = kBusyTask;
  special.gdt.base = static_cast<std::uint64_t>(layout::kGdt);
  special.gdt.limit = sizeof kGdt - 1;
  special.idt.limit = 0;
  special.cr0 = kCr0Protected | kCr0ExtensionType | kCr0NumericError | kCr0Paging;
  special.cr3 = static_cast<std::uint64_t>(layout::kPageTables);
  special.cr4 = kCr4Pae;
  special.efer = kEferLongMode;
  return special;
}

}  // namespace thaw
