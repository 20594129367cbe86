# nvcc makes an image of each kernel, which kernels/table.c puts into the program. An image has
# machine code for these architectures, and PTX of the last for later GPUs.
set(CUDA_ARCHS "@architectures@" CACHE STRING "The GPUs to compile for")
find_package(CUDAToolkit REQUIRED)
target_include_directories(model PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(model PUBLIC ${CMAKE_DL_LIBS})
set(code "")
foreach(n IN LISTS CUDA_ARCHS)
    list(APPEND code -gencode=arch=compute_${n},code=sm_${n})
endforeach()
list(GET CUDA_ARCHS -1 n)
list(APPEND code -gencode=arch=compute_${n},code=compute_${n})
string(REGEX REPLACE "[[*?]" "[\\0]" here "${PROJECT_SOURCE_DIR}") # as a pattern for itself
file(GLOB headers "${here}/kernels/*.cuh")

function(run_nvcc source output)
    get_filename_component(folder "${output}" DIRECTORY)
    add_custom_command(OUTPUT "${output}" DEPENDS "${source}" ${headers} VERBATIM
        COMMAND "${CMAKE_COMMAND}" -E make_directory "${folder}"
        COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" ${ARGN} "${PROJECT_SOURCE_DIR}/${source}" -o "${output}")
    target_sources(model PRIVATE "${output}")
endfunction()

function(add_images sources)
    foreach(source IN LISTS sources)
        string(REGEX REPLACE "cu$" "fatbin" image "${PROJECT_BINARY_DIR}/${source}")
        run_nvcc("${source}" "${image}" @flags@ ${ARGN} -fatbin)
        set_property(SOURCE kernels/table.c APPEND PROPERTY OBJECT_DEPENDS "${image}")
    endforeach()
endfunction()

function(add_cuda_objects sources)
    foreach(source IN LISTS sources)
        run_nvcc("${source}" "${PROJECT_BINARY_DIR}/${source}.o"
            -std=c++17 -O2 -Xcompiler=-fPIC ${code} ${ARGN} -c)
    endforeach()
    target_link_libraries(model PUBLIC CUDA::cudart_static)
endfunction()

@kernels@
add_images("${cuda_kernels}" ${code})
@hopper@
add_images("${sm90_kernels}" -gencode=arch=compute_90a,code=sm_90a)
set_property(SOURCE kernels/table.c PROPERTY COMPILE_DEFINITIONS
    "TP_EMBED_FOLDER=\"${PROJECT_BINARY_DIR}/\"")
