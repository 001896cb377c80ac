find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS NOMINSIZE
  activation.cpp arrays.cpp foresight.cpp module.cpp placement.cpp planning.cpp routing.cpp rows.cpp simulation.cpp transfers.cpp)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE trimtab)
if(TRIMTAB_HAS_CUDA)
  target_sources(_core PRIVATE cuda_movers.cpp cuda_routes.cpp)
endif()
if(LINUX)
  # Or calls to our own CUDA runtime could bind to the one that PyTorch has loaded.
  target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
  # PyTorch may already have loaded a libstdc++ that is older than the compiler's.
  target_link_options(_core PRIVATE -static-libstdc++ -static-libgcc)
endif()
trimtab_warnings(_core)

if(NOT SKBUILD)
  return()
endif()
nanobind_add_stub(stubs MODULE _core OUTPUT _core.pyi PYTHON_PATH $<TARGET_FILE_DIR:_core>
  PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stubs.pattern DEPENDS _core)
install(TARGETS _core LIBRARY DESTINATION trimtab)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi DESTINATION trimtab)
