#include "training/cli/entry.h"

#include <malloc.h>

#include <csignal>
#include <iostream>
#include <nlohmann/json.hpp>

#include "training/cli/commands.h"
#include "training/loop/predictor.h"

struct sparseloom_run {
  sparseloom::training::Predictor predictor;
};

namespace {

thread_local std::string latest_message;

int status_of(c10::function_ref<void()> action) {
  latest_message.clear();
  sparseloom::training::forget_notes();
  try {
    action();
    return 0;
  } catch (const sparseloom::training::UserError& error) {
    latest_message = error.what();
    return 2;
  } catch (const c10::Error& error) {
    latest_message = error.what_without_backtrace();
  } catch (const std::bad_alloc&) {
    latest_message = "out of memory";
  } catch (const std::exception& error) {
    latest_message = error.what();
  }
  return 1;
}

void prepare_process() {
  // A limit on file size then fails a write as a full disk does, and does not kill the process.
  std::signal(SIGXFSZ, SIG_IGN);
#ifdef __GLIBC__
  // Every step frees what the next one allocates. Handing that back would cost a fault per page.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 512 << 20);
#endif
}

}  // namespace

int sparseloom_main(int argc, char** argv) {
  using namespace sparseloom::training;
  prepare_process();
  const int status = status_of([&] {
    dispatch(all_commands(), {argv, static_cast<size_t>(argc)});
    if (!std::cout.flush()) {
      throw std::runtime_error("cannot write to standard output");
    }
  });
  if (status != 0) {
    std::cerr << "sparseloom: " + latest_message + "\n";
  }
  return status;
}

const char* sparseloom_message() { return latest_message.c_str(); }

int sparseloom_open(const char* folder, const char* device, sparseloom_run** run) {
  return status_of(
      [&] { *run = new sparseloom_run{sparseloom::training::Predictor::open({folder}, device)}; });
}

void sparseloom_close(sparseloom_run* run) { delete run; }

int sparseloom_evaluate(sparseloom_run* run, const char* data, const char* edges) {
  return status_of([&] {
    const sparseloom::training::Request request{.data = data, .edges = edges};
    latest_message = run->predictor.evaluate(request).json().dump();
  });
}

int sparseloom_predict(sparseloom_run* run, const char* data, const char* edges,
                       const char* output) {
  return status_of(
      [&] { run->predictor.predict({.data = data, .edges = edges, .output = output}); });
}

int sparseloom_recommend(sparseloom_run* run, const char* data, int k, const char* output) {
  return status_of([&] { run->predictor.recommend({.data = data, .output = output}, k); });
}

int sparseloom_export(sparseloom_run* run, const char* table, const char* output) {
  return status_of([&] { run->predictor.export_table(table, output, /*as_int8=*/false); });
}
