// Counts the process's C++ allocations, apart from the stand-in driver's own.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <new>

extern "C" {
long host_allocations = 0;
}

static void* allocate(size_t size, size_t alignment, void* caller) {
  Dl_info library;
  if (!dladdr(caller, &library) || !std::strstr(library.dli_fname, "libcuda")) ++host_allocations;
  return std::aligned_alloc(alignment, (size / alignment + 1) * alignment);
}

void* operator new(size_t size) { return allocate(size, 16, __builtin_return_address(0)); }

void* operator new(size_t size, std::align_val_t alignment) {
  return allocate(size, size_t(alignment), __builtin_return_address(0));
}
