# The wheel's libraries, under the target names of a source build and none of its own.
# WHEEL is the executorch package. As in a source build, only the thread pool defines its macro.

function(present name library)
  add_library(${name} INTERFACE IMPORTED GLOBAL)
  target_link_libraries(${name} INTERFACE "-Wl,--no-as-needed" "${WHEEL}/lib/lib${library}.so"
                        ${ARGN})
endfunction()

present(executorch_core executorch)
target_include_directories(executorch_core INTERFACE "${WHEEL}/include"
                           "${WHEEL}/include/executorch/runtime/core/portable_type/c10")
target_compile_definitions(executorch_core INTERFACE C10_USING_CUSTOM_GENERATED_MACROS)
foreach(name executorch extension_module extension_tensor)
  present(${name} executorch executorch_core)
endforeach()
present(executorch_kernels executorch_kernels_optimized executorch_core)
present(extension_threadpool executorch_threadpool executorch_core)
target_compile_definitions(extension_threadpool INTERFACE ET_USE_THREADPOOL)
