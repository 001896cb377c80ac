# No fused multiply-add, so that sums have the same bits with every instruction set.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>)
# Nothing reads floating-point exception flags. Without this, selects keep loops from vectorizing.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-fno-trapping-math>)

if(TRIMTAB_SANITIZE)
  add_compile_options(-fsanitize=${TRIMTAB_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TRIMTAB_SANITIZE})
endif()

function(trimtab_warnings target)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;$<$<BOOL:${TRIMTAB_WERROR}>:-Werror>>")
endfunction()
