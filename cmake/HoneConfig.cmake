# find_package(Hone) gives Hone::client, the C++ client library. Its header is <client/client.h>.

include(CMakeFindDependencyMacro)
foreach(package absl CURL nlohmann_json OpenSSL PkgConfig Protobuf spdlog Threads)
  find_dependency(${package})
endforeach()
pkg_check_modules(grpc REQUIRED IMPORTED_TARGET grpc++)
pkg_check_modules(images REQUIRED IMPORTED_TARGET libexif libjpeg libpng libwebpdemux)
pkg_check_modules(minizip REQUIRED IMPORTED_TARGET minizip)
pkg_check_modules(muparser REQUIRED IMPORTED_TARGET muparser)
pkg_check_modules(pcre2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(yaml REQUIRED IMPORTED_TARGET yaml-cpp)

include("${CMAKE_CURRENT_LIST_DIR}/HoneTargets.cmake")
