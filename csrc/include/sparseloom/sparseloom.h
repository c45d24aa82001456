// The whole public interface.
#pragma once

#include "csrc/core/check.h"
#include <sparseloom/activations.h>
#include <sparseloom/embedding.h>
#include <sparseloom/csr.h>
#include <sparseloom/ops.h>
#include <sparseloom/pattern.h>
