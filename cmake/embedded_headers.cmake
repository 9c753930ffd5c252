# Puts the text of every header that NVRTC compiles into the library.

file(GLOB_RECURSE device_headers CONFIGURE_DEPENDS
  src/rules/*.h src/rules/*.cuh src/kernels/*.h src/kernels/*.cuh)
set(embedded_source ${PROJECT_BINARY_DIR}/generated/embedded_headers.cpp)

add_custom_command(
  OUTPUT ${embedded_source}
  COMMAND ${CMAKE_COMMAND} "-DROOT=${PROJECT_SOURCE_DIR}/src" "-DHEADERS=${device_headers}"
          "-DOUTPUT=${embedded_source}" -P ${CMAKE_CURRENT_LIST_DIR}/write_embedded_headers.cmake
  DEPENDS ${device_headers} ${CMAKE_CURRENT_LIST_DIR}/write_embedded_headers.cmake
  COMMENT "Embedding the device headers"
  VERBATIM)
target_sources(foveal PRIVATE ${embedded_source})
