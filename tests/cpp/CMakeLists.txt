include(FetchContent)
FetchContent_Declare(googletest
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
  DOWNLOAD_EXTRACT_TIMESTAMP ON FIND_PACKAGE_ARGS NAMES GTest)
set(INSTALL_GTEST OFF)
FetchContent_MakeAvailable(googletest)

function(trimtab_test name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE trimtab GTest::gmock_main)
  trimtab_warnings(${name})
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endfunction()

trimtab_test(logic_test dispatch_test.cpp place_test.cpp plan_test.cpp report_test.cpp route_test.cpp rows_test.cpp schedule_test.cpp)
trimtab_test(mover_test host_mover_test.cpp parallel_test.cpp)
trimtab_test(stress_test stress_test.cpp)
add_test(NAME balanced_step COMMAND balanced_step)
set_tests_properties(mover_test stress_test balanced_step PROPERTIES LABELS threads)

# The example again, as a project of its own against the installed library.
if(NOT TRIMTAB_SANITIZE)
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
  add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
  add_test(NAME find_package COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp ${CMAKE_CURRENT_BINARY_DIR}/consumer
    --build-generator "Unix Makefiles" --build-options -DCMAKE_PREFIX_PATH=${prefix}
    --test-command balanced_step)
  set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
  set_tests_properties(find_package PROPERTIES FIXTURES_REQUIRED installed)
endif()

# It replaces operator new, as the sanitizers do.
if(NOT TRIMTAB_SANITIZE)
  trimtab_test(allocation_test allocation_test.cpp)
endif()
