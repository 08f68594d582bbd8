# The libraries that come from the system. scripts/setup installs them.

find_package(Threads REQUIRED)
find_package(Protobuf REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(CURL REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(SQLite3 REQUIRED)
find_program(HONE_GRPC_PLUGIN grpc_cpp_plugin REQUIRED)
find_program(HONE_ESBUILD esbuild REQUIRED)
find_library(HONE_GRPC_REFLECTION grpc++_reflection REQUIRED)
find_path(HONE_VALIJSON_INCLUDE_DIR valijson/schema.hpp REQUIRED)
# Only the header: the library comes with the driver, and is loaded when it is needed.
find_path(HONE_NVML_INCLUDE_DIR nvml.h HINTS ${HONE_WHEELS_DIR}/nvidia/cu13/include PATHS /usr/local/cuda/include
          REQUIRED DOC "The folder with nvml.h, from the CUDA Toolkit or the wheel cuda-toolkit[nvml]")

# The CMake packages of these differ between the distributions; their pkg-config files do not.
find_package(PkgConfig REQUIRED)
pkg_check_modules(grpc REQUIRED IMPORTED_TARGET grpc++)
pkg_check_modules(http REQUIRED IMPORTED_TARGET gnutls libmicrohttpd)
pkg_check_modules(images REQUIRED IMPORTED_TARGET libexif libjpeg libpng libwebpdemux)
pkg_check_modules(minizip REQUIRED IMPORTED_TARGET minizip)
pkg_check_modules(muparser REQUIRED IMPORTED_TARGET muparser)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(postgres REQUIRED IMPORTED_TARGET libpq>=14)
pkg_check_modules(xml REQUIRED IMPORTED_TARGET pugixml)
pkg_check_modules(sentencepiece REQUIRED IMPORTED_TARGET sentencepiece)
pkg_check_modules(yaml REQUIRED IMPORTED_TARGET yaml-cpp)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-pull prometheus-cpp-core)
