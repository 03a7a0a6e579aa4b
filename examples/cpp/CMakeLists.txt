cmake_minimum_required(VERSION 3.16)
project(send CXX)

find_package(mrcache 0.1 REQUIRED)

add_executable(send send.cpp)
target_link_libraries(send PRIVATE mrcache::mrcache)

add_executable(send-static send.cpp)
target_link_libraries(send-static PRIVATE mrcache::static)
