#include "vmm/x86/kernel_loader.h"

#include <elf.h>

#include <algorithm>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/io.h"
#include "vmm/x86/layout.h"

namespace thaw {
namespace {

constexpr unsigned kMaxSegments = 64;

bool lies_within(std::uint64_t start, std::uint64_t size, std::uint64_t limit) {
  return start <= limit && size <= limit - start;
}

Elf64_Ehdr read_header(int file, std::uint64_t size) {
  Elf64_Ehdr header{};
  if (size >= sizeof header) read_at(file, std::as_writable_bytes(std::span{&header, 1}), 0);
  if (std::string_view{reinterpret_cast<const char*>(header.e_ident), SELFMAG} != ELFMAG) {
    throw RequestError{
        "the kernel is not an ELF file; give an uncompressed vmlinux (extract-vmlinux unpacks a bzImage)"};
  }
  if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_machine != EM_X86_64 || header.e_type != ET_EXEC) {
    throw RequestError{"the kernel is not an x86-64 executable; give the vmlinux of an x86-64 build"};
  }
  if (header.e_phentsize != sizeof(Elf64_Phdr) || header.e_phnum > kMaxSegments ||
      !lies_within(header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr), size)) {
    throw RequestError{"the kernel's segment table is damaged; build or copy the kernel again"};
  }
  return header;
}

void load_segment(int file, std::uint64_t size, const Elf64_Phdr& segment, std::span<std::byte> ram) {
  if (segment.p_filesz > segment.p_memsz || !lies_within(segment.p_offset, segment.p_filesz, size)) {
    throw RequestError{"the kernel file is truncated or damaged; build or copy it again"};
  }
  if (segment.p_paddr < layout::kHighRamStart)
    throw RequestError{"the kernel asks to be loaded below 1M; it is no vmlinux"};
  if (!lies_within(segment.p_paddr, segment.p_memsz, ram.size())) {
    throw RequestError{"the kernel does not fit in ", format_size(ram.size()), " of memory; raise --memory"};
  }
  read_at(file, ram.subspan(segment.p_paddr, segment.p_filesz), segment.p_offset);
}

}  // namespace

LoadedKernel load_kernel(int file, GuestMemory memory) {
  const auto size = file_size(file);
  const auto header = read_header(file, size);
  std::vector<Elf64_Phdr> segments(header.e_phnum);
  read_at(file, std::as_writable_bytes(std::span{segments}), header.e_phoff);

  LoadedKernel kernel{.entry = GuestAddr{header.e_entry}};
  bool entry_is_loaded = false;
  for (const auto& segment : segments) {
    if (segment.p_type != PT_LOAD || segment.p_memsz == 0) continue;
    load_segment(file, size, segment, memory.below_hole());
    kernel.end = std::max(kernel.end, segment.p_paddr + segment.p_memsz);
    entry_is_loaded = entry_is_loaded || header.e_entry - segment.p_paddr < segment.p_filesz;
  }
  if (!entry_is_loaded) throw RequestError{"the kernel's entry point lies outside it; give a vmlinux"};
  return kernel;
}

}  // namespace thaw
