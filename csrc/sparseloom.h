// The whole public interface.
#pragma once

#include <sparseloom/core/check.h>
#include <sparseloom/embedding/activations.h>
#include <sparseloom/embedding/embedding.h>
#include <sparseloom/sparse/csr.h>
#include <sparseloom/sparse/ops.h>
#include <sparseloom/sparse/pattern.h>
