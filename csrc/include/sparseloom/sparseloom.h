// The whole interface of the library. That of a trained run is in run.h.
#pragma once

#include <sparseloom/activations.h>
#include <sparseloom/csr.h>
#include <sparseloom/embedding.h>
#include <sparseloom/graph.h>
#include <sparseloom/masks.h>
#include <sparseloom/ops.h>
#include <sparseloom/pattern.h>
#include <sparseloom/runtime.h>
