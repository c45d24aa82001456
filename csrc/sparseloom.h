// The whole public interface.
#pragma once

#include <sparseloom/sparse/csr.h>
#include <sparseloom/sparse/ops.h>
#include <sparseloom/sparse/pattern.h>
