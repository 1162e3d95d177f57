thaw_program(thaw-init
  init/berth.cpp init/cgroup.cpp init/command.cpp init/connection.cpp init/file_writer.cpp init/main.cpp init/poller.cpp
  init/spawn.cpp init/system.cpp)
target_link_libraries(thaw-init PRIVATE thaw_base)

set(initrd ${PROJECT_BINARY_DIR}/share/thaw/initrd)
add_custom_command(
  OUTPUT ${initrd} ${initrd}.sha256
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/init/pack $<TARGET_FILE:thaw-init> ${initrd}
  DEPENDS thaw-init init/pack
  VERBATIM)
add_custom_target(initrd ALL DEPENDS ${initrd})
