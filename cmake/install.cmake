# What `cmake --install` puts in a prefix. The programs find the rest relative to themselves, so the
# folders under the prefix are not configurable.
set(own_libraries "$ORIGIN/../libexec/shardprof/lib")
foreach(program shardprof shardprof-worker shardprof-fleet)
  if(TARGET ${program})
    # Libraries that stay where the build found them are looked for there, after our own.
    set_target_properties(${program} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON
                          INSTALL_RPATH "${own_libraries}")
    install(TARGETS ${program} RUNTIME DESTINATION bin)
  endif()
endforeach()
if(TARGET shardprof-worker)
  set_property(TARGET shardprof-worker PROPERTY INSTALL_RPATH "$ORIGIN" "${own_libraries}")
  set_target_properties(shardprof-worker-library PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON
                        INSTALL_RPATH "${own_libraries}")
  install(TARGETS shardprof-worker-library LIBRARY DESTINATION bin)
endif()
if(TARGET shardprof-llama)
  install(TARGETS shardprof-llama LIBRARY DESTINATION bin)
endif()
if(TARGET shardprof-fleet)
  # MPI's link flags name its folder, and they come before what INSTALL_RPATH gives.
  target_link_options(shardprof-fleet PRIVATE "LINKER:-rpath,${own_libraries}")
endif()

install(FILES "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/sched-pipeline" DESTINATION bin)
install(DIRECTORY configs docs examples python DESTINATION share/shardprof
        PATTERN __pycache__ EXCLUDE)
install(FILES results/vit-base-cpu.yml DESTINATION share/shardprof/results)

function(install_reference form name folder)
  set(file "${PROJECT_BINARY_DIR}/reference/${name}")
  # As it is installed, so that a build of the program alone is enough.
  install(CODE "execute_process(COMMAND \"$<TARGET_FILE:shardprof>\" reference ${form}
                                OUTPUT_FILE \"${file}\" COMMAND_ERROR_IS_FATAL ANY)")
  install(FILES "${file}" DESTINATION "${folder}")
endfunction()
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/reference")
install_reference(man shardprof.1 share/man/man1)
install_reference(bash shardprof share/bash-completion/completions)
install_reference(zsh _shardprof share/zsh/site-functions)

# The toolchain that `make` creates lies in the checkout, which an installation must outlive.
if(SHARDPROF_ENVIRONMENT)
  install(CODE "execute_process(
    COMMAND \"${SHARDPROF_PYTHON}\" \"${PROJECT_SOURCE_DIR}/cmake/copy_environment.py\"
            \"${SHARDPROF_ENVIRONMENT}\" \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/libexec/shardprof\"
    COMMAND_ERROR_IS_FATAL ANY)" COMPONENT environment)
  # It is there only after `make llama-cpp`.
  install(DIRECTORY "${SHARDPROF_ENVIRONMENT}/llama-cpp/bin" DESTINATION libexec/shardprof/llama-cpp
          USE_SOURCE_PERMISSIONS OPTIONAL COMPONENT environment)
endif()
