// The library's C interface, which the executable and Python share. Each function returns an exit
// status: 0 for success, 2 for a mistake in the config, flags or data, and 1 for anything else.
#pragma once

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
/// Runs a command that takes a run, such as `predict`, on this one. `argv` is its name, and then
/// its flags as "NAME=VALUE". The message is what it would print.
int sparseloom_serve(sparseloom_run* run, int argc, char** argv);
}
#pragma GCC visibility pop
