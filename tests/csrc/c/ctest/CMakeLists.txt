# Each test is a C99 program over the public header. Its argument is the device: cpu or gpu.
set(CMAKE_C_STANDARD 99)
set(CMAKE_C_EXTENSIONS OFF)
add_compile_options($<$<COMPILE_LANGUAGE:C>:-Wpedantic>)
add_compile_definitions(_GNU_SOURCE WINDOW_KERNELS="${window_ptx}"
  SOURCES="${CMAKE_CURRENT_SOURCE_DIR}")

add_library(support STATIC engines.c support.c)
target_link_libraries(support PUBLIC diffusion_rollout ${system_libraries})

if(with_cuda)
  add_library(fake_cuda SHARED ${PROJECT_SOURCE_DIR}/tests/support/fake_cuda/driver.cpp)
  target_include_directories(fake_cuda PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  target_include_directories(fake_cuda SYSTEM PRIVATE ${DRO_CUDA_INCLUDE})
  set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1
    LIBRARY_OUTPUT_DIRECTORY fake_cuda CXX_VISIBILITY_PRESET default
    COMPILE_OPTIONS "-O1;-ffp-contract=off")  # its fibers would mislead the sanitizers
endif()

# Runs test_<name>.c on each of: cpu, fake_gpu (the stand-in driver) and gpu (a real one).
function(add_c_test name)
  add_executable(test_${name} test_${name}.c)
  target_link_libraries(test_${name} PRIVATE support)
  foreach(place IN LISTS ARGN)
    string(REPLACE fake_ "" device ${place})
    if((device STREQUAL cpu AND NOT with_onnxruntime) OR (device STREQUAL gpu AND NOT with_cuda))
      continue()
    endif()
    set(test ${name}.${place})
    add_test(NAME ${test} COMMAND test_${name} ${device})
    set_tests_properties(${test} PROPERTIES LABELS ${place} TIMEOUT 300)
    if(place STREQUAL gpu)
      set_tests_properties(${test} PROPERTIES SKIP_RETURN_CODE 77)
    elseif(place STREQUAL fake_gpu)
      set_tests_properties(${test} PROPERTIES
        ENVIRONMENT LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/fake_cuda:$ENV{LD_LIBRARY_PATH})
    endif()
    # A test that passes is silent, so any output is the library's. ASan warns of the fibers.
    if(NOT (DRO_SANITIZE AND place STREQUAL fake_gpu))
      set_tests_properties(${test} PROPERTIES FAIL_REGULAR_EXPRESSION ".")
    endif()
  endforeach()
endfunction()

add_c_test(arguments cpu fake_gpu gpu)
add_c_test(arrays cpu fake_gpu gpu)
add_c_test(rollout cpu fake_gpu gpu)
add_c_test(trust cpu fake_gpu gpu)
add_c_test(state cpu fake_gpu gpu)
add_c_test(causal cpu fake_gpu gpu)
add_c_test(stored_state cpu)
add_c_test(mutation cpu fake_gpu)
add_c_test(threads cpu gpu)
add_c_test(arithmetic cpu fake_gpu gpu)
if(with_cuda)
  add_c_test(device fake_gpu gpu)
  target_include_directories(test_device SYSTEM PRIVATE ${DRO_CUDA_INCLUDE})
endif()
if(with_tensorrt)
  add_c_test(plan fake_gpu)
  target_link_libraries(test_plan PRIVATE ${TensorRT_LIBRARY})
endif()
# These watch the allocator, which AddressSanitizer replaces.
if(NOT DRO_SANITIZE)
  add_c_test(memory cpu gpu)
  add_c_test(allocations fake_gpu)
  target_sources(test_allocations PRIVATE counted_new.cpp)
endif()
