# Debian's own asks for hipcc and the device libraries.
if(NOT TARGET hip::host)
  add_library(hip::host INTERFACE IMPORTED)
  set_target_properties(hip::host PROPERTIES
    INTERFACE_COMPILE_DEFINITIONS __HIP_PLATFORM_AMD__ INTERFACE_LINK_LIBRARIES amdhip64)
endif()
