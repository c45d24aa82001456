// The library's C interface, which the executable and Python share. Each function returns an exit
// status: 0 for success, 2 for a mistake in the config, flags or data, and 1 for anything else.
#pragma once

#include <sparseloom/detail/arrow_abi.h>

#include <cstddef>

#pragma GCC visibility push(default)
extern "C" {

/// For a process that only runs a command: sets its allocator up for training, and lets Ctrl-C save
/// a checkpoint. No other function changes such things.
void sparseloom_own_process();

/// The whole command line. Prints its own errors.
int sparseloom_main(int argc, char** argv);
/// The same on one rank of the process group that c10d knows by this name. All ranks run `train`;
/// any other command runs on rank 0 alone. If `train` fails on any rank, this ends the process.
int sparseloom_main_in_group(int argc, char** argv, const char* group_name);

/// The error or the result of this thread's latest call to a function below.
const char* sparseloom_message();

struct sparseloom_run;

int sparseloom_open(const char* folder, const char* device, sparseloom_run** run);
void sparseloom_close(sparseloom_run* run);

struct sparseloom_rows {
  ArrowSchema* schema;
  ArrowArray* array;
};

/// Runs a command that takes a run, such as "predict", on this one. Any number of threads may.
/// `flags` has "NAME=VALUE" for each, with a NUL after it. One that is only "NAME" takes over the
/// next of `rows`, from the second on. The first gets the output, and the message is what the
/// command would print.
int sparseloom_serve(sparseloom_run* run, const char* command, const char* flags, size_t size,
                     const sparseloom_rows* rows);

/// A whole command line, whose message is what it would print. Any thread may call `say` with its
/// progress, and `wants_stop`.
int sparseloom_call(int argc, char** argv, void (*say)(const char*), bool (*wants_stop)());
}
#pragma GCC visibility pop
