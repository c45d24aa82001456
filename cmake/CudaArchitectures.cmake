# Sets CMAKE_CUDA_ARCHITECTURES: from TORCH_CUDA_ARCH_LIST, else for this machine's GPUs, else for
# any from sm_75 on. It also runs as a script, with `cmake -P`, and then prints them.

set(wanted "$ENV{TORCH_CUDA_ARCH_LIST}")
if(NOT wanted)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE wanted RESULT_VARIABLE failure ERROR_QUIET)
  if(failure OR NOT wanted MATCHES "^[0-9]")
    set(wanted "7.5 8.0 9.0+PTX")
  endif()
endif()

string(REGEX MATCHALL "[^ ;,\n]+" wanted "${wanted}")
set(architectures "")
foreach(each IN LISTS wanted)
  if(NOT each MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
    message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST must hold versions such as 8.0 or 9.0+PTX, but has ${each}.")
  elseif(CMAKE_MATCH_3)
    list(APPEND architectures ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
  else()
    list(APPEND architectures ${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real)
  endif()
endforeach()
list(REMOVE_DUPLICATES architectures)
set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "GPUs to compile for")
if(CMAKE_SCRIPT_MODE_FILE)
  message(STATUS "${architectures}")
endif()
