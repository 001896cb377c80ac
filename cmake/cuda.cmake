# Adds the CUDA back end to the trimtab target, and sets TRIMTAB_HAS_CUDA.

set(kernels
  src/plan/plan_kernel.cu
  src/route/activation_kernels.cu
  src/route/route_kernels.cu
  src/route/row_kernels.cu
  src/route/sort_kernels.cu
  src/transfer/gradient_sum.cu
  src/transfer/poison.cu
  src/transfer/tile_stream_mover.cu)
set(oldest_cuda 12.8)

set(TRIMTAB_HAS_CUDA ${TRIMTAB_CUDA})
if(TRIMTAB_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit ${oldest_cuda} QUIET)
  set(TRIMTAB_HAS_CUDA OFF)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    set(TRIMTAB_HAS_CUDA ON)
  endif()
endif()
message(STATUS "trimtab's CUDA back end (needs CUDA ${oldest_cuda} or newer): ${TRIMTAB_HAS_CUDA}")
if(NOT TRIMTAB_HAS_CUDA)
  return()
endif()

set(TRIMTAB_HAS_CUDA ON)
find_package(CUDAToolkit ${oldest_cuda} REQUIRED)
target_sources(trimtab PRIVATE ${kernels} src/cuda/device.cpp src/transfer/copy_engine_mover.cpp)
target_compile_definitions(trimtab PUBLIC TRIMTAB_WITH_CUDA)

if(TRIMTAB_CUDA STREQUAL "EMULATED")
  include(tests/emulator/emulator.cmake)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES $ENV{CUDAARCHS})
endif()
if(NOT CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100)
endif()
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
endif()
enable_language(CUDA)
# nvcc's host compiler may be older than the C++ compiler. Its library directory must stay off the
# link line, or the linker takes its libstdc++.
set(CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES "")
set(CMAKE_CUDA_IMPLICIT_LINK_LIBRARIES "")
set_target_properties(trimtab PROPERTIES
  CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY None)
# Static, so that the library loads on a machine with no CUDA.
target_link_libraries(trimtab PRIVATE CUDA::cudart_static)

set(nvcc_flags --expt-relaxed-constexpr -lineinfo -fmad=false -Xptxas=-warn-spills,-warn-lmem-usage)
if(TRIMTAB_WERROR)
  list(APPEND nvcc_flags -Werror=all-warnings -Xptxas=-Werror -Xcompiler=-Wall,-Wextra,-Werror)
endif()
target_compile_options(trimtab PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
