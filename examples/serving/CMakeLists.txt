# A project of its own, which serves a run with an installed sparseloom.
cmake_minimum_required(VERSION 3.24)
project(serving LANGUAGES CXX)

find_package(sparseloom 0.1 REQUIRED)

add_executable(serving main.cpp)
target_link_libraries(serving PRIVATE sparseloom::run)
