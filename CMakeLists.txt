cmake_minimum_required(VERSION 3.20)

file(STRINGS pyproject.toml version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(DiffusionRollout VERSION ${version} LANGUAGES CXX)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)

option(DRO_CUDA "Build the GPU path if nvcc 12.3 or later is found" ON)
option(DRO_ONNXRUNTIME "Run dit.onnx in the C library if ONNX Runtime is found" ON)
option(DRO_TENSORRT "Run dit.plan in the C library if TensorRT is found" ON)
option(DRO_TESTS "Build the C library's tests, for ctest" OFF)
option(DRO_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# No fused multiply-adds, here or in nvcc, so that the CPU and the GPU round alike.
add_compile_options(-Wall -Wextra -ffp-contract=off -fno-math-errno)
if(DRO_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options(${sanitizers})
  add_link_options(${sanitizers})
endif()

add_library(core OBJECT
  csrc/core/batch.cpp csrc/core/engine.cpp csrc/core/rollout.cpp csrc/core/rollout_state.cpp
  csrc/core/trajectory_queue.cpp csrc/device/cpu_device.cpp csrc/formats/engine_file.cpp
  csrc/formats/json.cpp csrc/formats/onnx_passes.cpp csrc/formats/spec.cpp)
target_include_directories(core PUBLIC csrc)

# pip's copy of nvcc comes first. It lies in site-packages, which is on CMAKE_PREFIX_PATH.
find_program(DRO_NVCC nvcc PATH_SUFFIXES nvidia/cu13/bin PATHS /usr/local/cuda/bin)
if(DRO_NVCC)
  file(REAL_PATH ${DRO_NVCC} nvcc)
  cmake_path(GET nvcc PARENT_PATH nvcc_folder)
  find_path(DRO_CUDA_INCLUDE cuda.h HINTS ${nvcc_folder}/../include PATHS /usr/local/cuda/include)
endif()
if(DRO_CUDA_INCLUDE)
  file(STRINGS ${DRO_CUDA_INCLUDE}/cuda.h cuda_version REGEX "^#define CUDA_VERSION ")
  string(REGEX MATCH "[0-9]+" cuda_version "${cuda_version}")
endif()

if(DRO_CUDA AND DRO_NVCC AND cuda_version GREATER_EQUAL 12030)
  set(with_cuda ON)
  # Only device code goes through nvcc. The driver loads it, so no CUDA library is linked.
  set(window_ptx ${CMAKE_CURRENT_BINARY_DIR}/window_kernels.ptx)
  add_custom_command(OUTPUT ${window_ptx}
    COMMAND ${DRO_NVCC} -ptx -arch=compute_75 -std=c++17 --fmad=false -allow-unsupported-compiler
      -ccbin ${CMAKE_CXX_COMPILER} -I${PROJECT_SOURCE_DIR}/csrc
      -o ${window_ptx} ${PROJECT_SOURCE_DIR}/csrc/device/window_kernels.cu
    COMMAND ${CMAKE_COMMAND} -DPTX=${window_ptx} -P ${PROJECT_SOURCE_DIR}/cmake/PortablePtx.cmake
    # The assembler refuses anything that the older version lacks.
    COMMAND ${DRO_NVCC} -cubin -arch=sm_75 -ccbin ${CMAKE_CXX_COMPILER}
      -o ${window_ptx}.cubin ${window_ptx}
    DEPENDS csrc/device/window_kernels.cu csrc/core/window.h csrc/core/frames.h csrc/core/noise.h
      cmake/PortablePtx.cmake
    VERBATIM)
  target_sources(core PRIVATE
    csrc/device/cuda_device.cpp csrc/device/cuda_driver.cpp csrc/backends/kernels.cpp)
  set_source_files_properties(csrc/device/cuda_device.cpp PROPERTIES
    OBJECT_DEPENDS ${window_ptx} COMPILE_DEFINITIONS "DRO_WINDOW_KERNELS=\"${window_ptx}\"")
  target_include_directories(core SYSTEM PRIVATE ${DRO_CUDA_INCLUDE})
  target_link_libraries(core PUBLIC ${CMAKE_DL_LIBS})
  message(STATUS "diffusion-rollout: with the GPU path (${DRO_NVCC})")
else()
  target_sources(core PRIVATE csrc/device/no_cuda.cpp)
  message(STATUS "diffusion-rollout: for the CPU only (the GPU path needs nvcc 12.3 or later)")
endif()

if(SKBUILD)
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  # At the top level, where a checkout's own runtime/ folder cannot hide it.
  pybind11_add_module(_diffusion_rollout NO_EXTRAS
    csrc/python/module.cpp csrc/python/arrays.cpp csrc/python/jobs.cpp)
  target_link_libraries(_diffusion_rollout PRIVATE core)
  install(TARGETS _diffusion_rollout DESTINATION . COMPONENT python)
else()
  include(cmake/Dependencies.cmake)
  include(cmake/Library.cmake)
  if(DRO_TESTS)
    enable_language(C)
    enable_testing()
    add_subdirectory(tests/csrc/c/ctest)
  endif()
endif()
