find_package(OpenCL REQUIRED)
target_link_libraries(model PUBLIC OpenCL::OpenCL)
# The program holds the kernels' text.
string(REGEX REPLACE "[[*?]" "[\\0]" here "${PROJECT_SOURCE_DIR}") # as a pattern for itself
file(GLOB texts "${here}/kernels/*.cl" "${here}/kernels/prelude.h")
set_property(SOURCE kernels/table.c PROPERTY OBJECT_DEPENDS ${texts})
# As an option, since CMake drops a definition that has a "#".
set_property(SOURCE kernels/table.c PROPERTY COMPILE_OPTIONS
    "-DTP_EMBED_FOLDER=\"${PROJECT_SOURCE_DIR}/\"")
