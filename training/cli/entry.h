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
/// `encoding`, `edges` and `split` may be empty. The message is the metrics as JSON.
int sparseloom_evaluate(sparseloom_run* run, const char* data, const char* encoding,
                        const char* edges, const char* split);
int sparseloom_predict(sparseloom_run* run, const char* data, const char* encoding,
                       const char* edges, const char* output);
int sparseloom_recommend(sparseloom_run* run, const char* data, const char* encoding, int k,
                         const char* output);
int sparseloom_export(sparseloom_run* run, const char* table, const char* output);
}
#pragma GCC visibility pop
