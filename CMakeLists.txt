# Builds cfe_kernels._native where there is a CUDA compiler. The package works without it.
#
#   CUDACXX=path/to/nvcc   the compiler, if it is not the one on PATH
#   CUDAARCHS="60;70"      other cards than the default ones
#   CFE_CUDA=1 or 0        fail without a compiler, or build nothing even with one
cmake_minimum_required(VERSION 3.24)
project(cfe_core LANGUAGES NONE)

if("$ENV{CFE_CUDA}" STREQUAL "0")
  return()
endif()
# Kernels that were asked for must build, and CMake then says why it does not.
if("$ENV{CFE_CUDA}" STREQUAL "1" OR NOT "$ENV{CUDACXX}$ENV{CUDAARCHS}" STREQUAL "")
  set(lack FATAL_ERROR)
else()
  set(lack WARNING)
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "cfe-core: no working CUDA compiler, so the CUDA kernels are left out")
    return()
  endif()
endif()

set(chosen_cards "${CMAKE_CUDA_ARCHITECTURES}$ENV{CUDAARCHS}") # before enable_language sets a default
enable_language(CXX CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(${lack} "cfe-core: the CUDA kernels need CUDA 12 or newer")
  return()
endif()
# Machine code serves its whole generation on any driver. The last keeps its PTX, for later cards.
if(NOT chosen_cards AND CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
  set(CMAKE_CUDA_ARCHITECTURES 61-real 70-real 80-real 90)
elseif(NOT chosen_cards)
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90) # CUDA 13 has dropped Pascal
endif()

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(${lack} "cfe-core: the CUDA kernels need Python's headers")
  return()
endif()
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE
)
find_package(nanobind CONFIG REQUIRED)

file(GLOB kernels CONFIGURE_DEPENDS kernels/csrc/*.cu)
nanobind_add_module(_native NOMINSIZE bindings/module.cpp ${kernels})
target_include_directories(_native PRIVATE kernels/csrc ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_native PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Wno-deprecated-gpu-targets>)
# With its own runtime, the module depends on neither torch's CUDA version nor the toolkit that built it.
set_target_properties(_native PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
install(TARGETS _native LIBRARY DESTINATION cfe_kernels)
