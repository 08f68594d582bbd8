set(generated "${CMAKE_CURRENT_BINARY_DIR}")
set(protoc protobuf::protoc "-I${CMAKE_CURRENT_SOURCE_DIR}")
set(messages hone/v1/job_spec hone/v1/job hone/v1/chat hone/internal/checkpoint hone/internal/data_report
             hone/internal/record hone/internal/self_test hone/internal/sentencepiece hone/internal/task
             hone/internal/tensorboard)
set(services hone/v1/access_service hone/v1/job_service hone/v1/blob_service hone/v1/worker_service)

set(definitions ${messages} ${services})
list(TRANSFORM definitions APPEND .proto OUTPUT_VARIABLE definition_files)
list(TRANSFORM messages APPEND .pb.cc OUTPUT_VARIABLE message_sources)
list(TRANSFORM services APPEND .proto OUTPUT_VARIABLE service_files)
list(TRANSFORM services APPEND .pb.cc OUTPUT_VARIABLE service_sources)
list(TRANSFORM services APPEND .grpc.pb.cc OUTPUT_VARIABLE stub_sources)
set(sources ${message_sources} ${service_sources} ${stub_sources})
list(TRANSFORM sources REPLACE "cc$" "h" OUTPUT_VARIABLE headers)

add_custom_command(
  OUTPUT ${sources} ${headers} job_spec.descriptor.inc
  COMMAND ${protoc} --cpp_out=. ${definition_files}
  COMMAND ${protoc} --grpc_out=. "--plugin=protoc-gen-grpc=${HONE_GRPC_PLUGIN}" ${service_files}
  COMMAND ${protoc} --include_source_info -o job_spec.descriptor hone/v1/job_spec.proto
  COMMAND "${CMAKE_COMMAND}" -DFILE=job_spec.descriptor -P "${PROJECT_SOURCE_DIR}/cmake/Embed.cmake"
  DEPENDS ${definition_files}
  COMMENT "Generating the protocol")
add_custom_target(hone_generated DEPENDS job_spec.descriptor.inc)

# The messages alone, for the code that knows no transport.
add_library(hone_messages STATIC ${message_sources})
add_dependencies(hone_messages hone_generated)
target_include_directories(hone_messages SYSTEM PUBLIC "$<BUILD_INTERFACE:${generated}>")
target_link_libraries(hone_messages PUBLIC protobuf::libprotobuf)

# The stubs have no loop worth optimising.
set_source_files_properties(${stub_sources} PROPERTIES COMPILE_OPTIONS -O0)
add_library(hone_services STATIC ${service_sources} ${stub_sources})
target_link_libraries(hone_services PUBLIC hone_messages PkgConfig::grpc)

hone_light_optimisation(hone_messages hone_services)
