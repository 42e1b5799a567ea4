# Programs that exercise the C++ and Fortran wrappers. tests/examples/test_examples.py runs them.
cmake_minimum_required(VERSION 3.20)
project(WrapperTests LANGUAGES C CXX Fortran)

find_package(DiffusionRollout REQUIRED)

add_library(spy OBJECT spy.c)
target_link_libraries(spy PUBLIC DiffusionRollout::diffusion_rollout)
foreach(call engine_open engine_close rollout_create rollout_destroy rollout_push)
  target_link_options(spy INTERFACE LINKER:--wrap=dro_${call})
endforeach()

add_executable(cpp wrapper.cpp)
target_compile_features(cpp PRIVATE cxx_std_17)
target_link_libraries(cpp PRIVATE spy)

add_library(module STATIC ${DiffusionRollout_FORTRAN_SOURCE})
target_compile_options(module PUBLIC -fcheck=bounds,pointer INTERFACE -Wno-compare-reals)
target_link_libraries(module PUBLIC DiffusionRollout::diffusion_rollout)

add_executable(fortran wrapper.f90)
target_link_libraries(fortran PRIVATE module spy)
add_executable(field field.f90)
target_link_libraries(field PRIVATE module)
