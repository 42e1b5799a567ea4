# libdiffusion_rollout, shared and static, with its CMake package and its pkg-config file.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(c_api OBJECT csrc/c/api.cpp)
target_include_directories(c_api PRIVATE csrc csrc/include)
set_property(SOURCE csrc/c/api.cpp PROPERTY COMPILE_DEFINITIONS DRO_VERSION="${PROJECT_VERSION}")

set(backend_libraries)
set(runs_kernels "no (needs nvcc and DRO_CUDA=ON)")
set(runs_onnx "no (needs -DONNXRuntime_ROOT=<its C++ package> and DRO_ONNXRUNTIME=ON)")
set(runs_plan "no (needs the GPU path, -DTensorRT_ROOT=<version 11 or later> and DRO_TENSORRT=ON)")
if(with_cuda)
  set(runs_kernels "yes")
endif()
if(with_onnxruntime)
  target_sources(c_api PRIVATE
    csrc/backends/onnx_cpu.cpp csrc/backends/onnx_cuda.cpp csrc/backends/onnx_session.cpp)
  target_include_directories(c_api SYSTEM PRIVATE ${ONNXRuntime_INCLUDE_DIR})
  set_property(SOURCE csrc/c/api.cpp APPEND PROPERTY COMPILE_DEFINITIONS DRO_WITH_ONNXRUNTIME)
  list(APPEND backend_libraries ${ONNXRuntime_LIBRARY})
  set(runs_onnx "yes (${ONNXRuntime_LIBRARY})")
endif()
if(with_tensorrt)
  target_sources(c_api PRIVATE csrc/backends/tensorrt.cpp)
  set_property(SOURCE csrc/backends/tensorrt.cpp PROPERTY COMPILE_OPTIONS
    -isystem${TensorRT_INCLUDE_DIR} -isystem${DRO_CUDA_INCLUDE})
  set_property(SOURCE csrc/c/api.cpp APPEND PROPERTY COMPILE_DEFINITIONS DRO_WITH_TENSORRT)
  list(APPEND backend_libraries ${TensorRT_LIBRARY})
  set(runs_plan "yes (${TensorRT_LIBRARY})")
endif()
message(STATUS "libdiffusion_rollout ${PROJECT_VERSION} runs")
message(STATUS "  dit.kernels: ${runs_kernels}")
message(STATUS "  dit.onnx:    ${runs_onnx}")
message(STATUS "  dit.plan:    ${runs_plan}")

# Where a program must look for these libraries when it runs, and the linker flags that say so.
function(run_path folders_result flags_result)
  set(folders)
  foreach(library IN LISTS ARGN)
    cmake_path(GET library PARENT_PATH folder)
    if(NOT folder IN_LIST CMAKE_PLATFORM_IMPLICIT_LINK_DIRECTORIES
        AND NOT folder MATCHES "^(/usr)?/lib/${CMAKE_LIBRARY_ARCHITECTURE}$")
      list(APPEND folders ${folder})
    endif()
  endforeach()
  set(${folders_result} ${folders} PARENT_SCOPE)
  list(TRANSFORM folders PREPEND "-Wl,-rpath,")
  set(${flags_result} ${folders} PARENT_SCOPE)
endfunction()

run_path(backend_folders backend_flags ${backend_libraries})
run_path(libstdcxx_folder libstdcxx_flag ${newer_libstdcxx})
# Plain names, since a C or Fortran project can neither infer the C++ runtime nor find Threads.
set(system_libraries -lstdc++ -lm -lpthread -ldl)
set(public_links ${newer_libstdcxx} ${libstdcxx_flag})
set(private_links ${backend_libraries} ${backend_flags} ${system_libraries})

set(objects $<TARGET_OBJECTS:core> $<TARGET_OBJECTS:c_api>)
add_library(diffusion_rollout SHARED ${objects})
add_library(diffusion_rollout_static STATIC ${objects})
foreach(target diffusion_rollout diffusion_rollout_static)
  add_library(DiffusionRollout::${target} ALIAS ${target})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME diffusion_rollout LINKER_LANGUAGE CXX)
  target_include_directories(${target} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>
    $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()
target_link_libraries(diffusion_rollout_static INTERFACE ${public_links} ${private_links})
target_link_libraries(diffusion_rollout
  PRIVATE ${newer_libstdcxx} ${backend_libraries} ${system_libraries} INTERFACE ${public_links})

# Hidden visibility alone still exports what the standard library's templates instantiate.
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(diffusion_rollout PRIVATE LINKER:--version-script=${exports})
set_target_properties(diffusion_rollout PROPERTIES LINK_DEPENDS ${exports}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
set_property(TARGET diffusion_rollout APPEND PROPERTY INSTALL_RPATH ${backend_folders})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/DiffusionRollout)
install(TARGETS diffusion_rollout diffusion_rollout_static EXPORT DiffusionRolloutTargets)
install(DIRECTORY csrc/include/ TYPE INCLUDE)
install(EXPORT DiffusionRolloutTargets NAMESPACE DiffusionRollout:: DESTINATION ${package_folder})
configure_package_config_file(cmake/DiffusionRolloutConfig.cmake.in DiffusionRolloutConfig.cmake
  INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_INCLUDEDIR)
write_basic_package_version_file(DiffusionRolloutConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/DiffusionRolloutConfig.cmake
  ${PROJECT_BINARY_DIR}/DiffusionRolloutConfigVersion.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN public_links " " public_flags)
list(JOIN private_links " " private_flags)
configure_file(cmake/diffusion_rollout.pc.in diffusion_rollout.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/diffusion_rollout.pc
  DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
