cmake_minimum_required(VERSION 4.4)
project(trimtab VERSION 0.1.0 LANGUAGES CXX)

set(TRIMTAB_CUDA AUTO CACHE STRING "AUTO (if nvcc is found), ON, OFF, or EMULATED (for tests)")
option(TRIMTAB_PYTHON "Build the Python module" OFF)
option(TRIMTAB_TESTS "Build the tests and examples" OFF)
option(TRIMTAB_BENCHMARKS "Build the benchmarks" OFF)
option(TRIMTAB_WERROR "Treat compiler warnings as errors" OFF)
set(TRIMTAB_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
include(cmake/flags.cmake)
find_package(Threads REQUIRED)

add_library(trimtab STATIC
  src/foresee/foresight.cpp
  src/foresee/seating.cpp
  src/foresee/spill_ahead.cpp
  src/lanes/simd.cpp
  src/place/arrange.cpp
  src/place/connect.cpp
  src/place/demand.cpp
  src/place/eplb.cpp
  src/place/greedy.cpp
  src/place/homes.cpp
  src/place/layouts.cpp
  src/place/packing.cpp
  src/place/proposal.cpp
  src/place/search.cpp
  src/plan/eplb_policy.cpp
  src/plan/feplb.cpp
  src/plan/flow.cpp
  src/plan/forecast.cpp
  src/plan/foremoe.cpp
  src/plan/foremoe_recompute.cpp
  src/plan/laer.cpp
  src/plan/plan.cpp
  src/plan/planner.cpp
  src/plan/strategy.cpp
  src/plan/topology.cpp
  src/plan/ultraep.cpp
  src/route/activation.cpp
  src/route/router.cpp
  src/route/rows.cpp
  src/simulate/census.cpp
  src/simulate/cost_model.cpp
  src/simulate/estimate.cpp
  src/simulate/replay.cpp
  src/transfer/fault.cpp
  src/transfer/host_mover.cpp
  src/transfer/report.cpp
  src/transfer/schedule.cpp
  src/transfer/window.cpp)
add_library(trimtab::trimtab ALIAS trimtab)
target_compile_features(trimtab PUBLIC cxx_std_20)
target_include_directories(trimtab
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
target_link_libraries(trimtab PUBLIC Threads::Threads)
trimtab_warnings(trimtab)
include(cmake/cuda.cmake)

if(TRIMTAB_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(NOT SKBUILD)
  include(cmake/install.cmake)
endif()
if(TRIMTAB_TESTS)
  enable_testing()
  add_subdirectory(examples/cpp)
  add_subdirectory(tests/cpp)
endif()
if(TRIMTAB_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
