# What `cmake --install` and CPack give, as the components client, server, worker, libtorch and dev.

install(TARGETS hone COMPONENT client)
install(TARGETS hone-server COMPONENT server)
foreach(component client worker)
  install(FILES "$<TARGET_FILE:hone_sentencepiece>" DESTINATION lib/hone/sentencepiece RENAME ${component}.so
          COMPONENT ${component})
endforeach()

if(HONE_TRAINER)
  cmake_path(GET HONE_TORCH_DIR PARENT_PATH torch_parent)
  cmake_path(GET HONE_TORCH_DIR FILENAME torch_name)
  # To change the path by itself, CMake would pad it in the build with an empty entry, which makes the
  # loader search the current folder.
  list(TRANSFORM HONE_TORCH_LIBRARY_DIRS PREPEND "$ORIGIN/../lib/hone/${torch_name}/" OUTPUT_VARIABLE folders)
  list(JOIN folders ":" installed_path)
  set_target_properties(hone-trainer PROPERTIES BUILD_WITH_INSTALL_RPATH ON
                        INSTALL_RPATH "${folders};${HONE_TORCH_DIR}/lib")
  install(TARGETS hone-worker hone-trainer COMPONENT worker)
  install(CODE "file(RPATH_SET FILE \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/bin/hone-trainer\"
                     NEW_RPATH [[${installed_path}]])" COMPONENT worker)
  install(CODE "
    set(TRAINER \"$<TARGET_FILE:hone-trainer>\")
    set(SOURCE \"${torch_parent}\")
    set(WITH_CUDA ${HONE_CUDA})
    include(\"${CMAKE_CURRENT_LIST_DIR}/InstallTorch.cmake\")" COMPONENT libtorch)
endif()

set(libraries arch client common data hub messages net report rpc services)
foreach(name IN LISTS libraries)
  set_target_properties(hone_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(hone_${name} INTERFACE cxx_std_20)
  install(TARGETS hone_${name} EXPORT Hone ARCHIVE DESTINATION lib/hone COMPONENT dev
          INCLUDES DESTINATION include/hone)
endforeach()
install(FILES "${PROJECT_BINARY_DIR}/data/libhone_bridge.a" DESTINATION lib/hone COMPONENT dev)
install(DIRECTORY client common "${PROJECT_BINARY_DIR}/proto/hone" DESTINATION include/hone COMPONENT dev
        FILES_MATCHING PATTERN *.h PATTERN cli EXCLUDE PATTERN python EXCLUDE)
install(DIRECTORY proto/hone/v1 DESTINATION share/hone/proto/hone COMPONENT dev)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(HoneConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT Hone NAMESPACE Hone:: FILE HoneTargets.cmake DESTINATION lib/cmake/Hone COMPONENT dev)
install(FILES cmake/HoneConfig.cmake "${PROJECT_BINARY_DIR}/HoneConfigVersion.cmake"
        DESTINATION lib/cmake/Hone COMPONENT dev)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_NAME hone)
set(CPACK_PACKAGE_CONTACT Hone)
set(CPACK_PACKAGE_DIRECTORY "${PROJECT_BINARY_DIR}/packages")
set(CPACK_STRIP_FILES ON)
set(CPACK_THREADS 0)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_COMPRESSION_TYPE zstd)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
list(TRANSFORM HONE_TORCH_LIBRARY_DIRS PREPEND "${HONE_TORCH_DIR}/"
     OUTPUT_VARIABLE CPACK_DEBIAN_PACKAGE_SHLIBDEPS_PRIVATE_DIRS)
set(CPACK_DEBIAN_CLIENT_PACKAGE_DEPENDS "ca-certificates, libsentencepiece0")
set(CPACK_DEBIAN_WORKER_PACKAGE_DEPENDS
    "ca-certificates, libsentencepiece0, hone-libtorch (= ${PROJECT_VERSION})")
# Some of these need the driver's library, which no package may demand.
set(CPACK_DEBIAN_LIBTORCH_PACKAGE_SHLIBDEPS OFF)
set(CPACK_DEBIAN_LIBTORCH_PACKAGE_DEPENDS "libstdc++6, zlib1g")
set(CPACK_DEBIAN_DEV_PACKAGE_SHLIBDEPS OFF)
string(JOIN ", " CPACK_DEBIAN_DEV_PACKAGE_DEPENDS libabsl-dev "libcurl4-openssl-dev | libcurl-dev"
       libexif-dev libgrpc++-dev libjpeg-dev libminizip-dev libmuparser-dev libpcre2-dev libpng-dev
       libprotobuf-dev libspdlog-dev libssl-dev libwebp-dev libyaml-cpp-dev nlohmann-json3-dev pkg-config)
include(CPack)
