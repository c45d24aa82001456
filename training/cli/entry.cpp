#include "training/cli/entry.h"

#include <malloc.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "training/cli/commands.h"
#include "training/io/tables/c_data.h"
#include "training/train/interrupts.h"
#include "training/train/watchdog.h"

struct sparseloom_run {
  std::unique_ptr<sparseloom::training::Predictor> predictor;
};

namespace {

using sparseloom::training::Console;
using sparseloom::training::Ranks;
using sparseloom::training::Watchdog;

thread_local std::string latest_message;

int status_of(c10::function_ref<void()> action, Console&& console = Console()) {
  latest_message.clear();
  const Console::Scope scope(console);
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

void run_command(std::span<char*> argv, const Ranks& ranks) {
  dispatch(sparseloom::training::all_commands(), argv, ranks, std::cout);
  if (!std::cout.flush()) {
    throw std::runtime_error("cannot write to standard output");
  }
}

int reported(int status) {
  if (status != 0) {
    std::cerr << "sparseloom: " + latest_message + "\n";
  }
  return status;
}

/// Discards what is written to a stream, while it lives.
class Muted : std::streambuf {
 public:
  explicit Muted(std::ostream& stream) : stream_(stream), former_(stream.rdbuf(this)) {}
  Muted(const Muted&) = delete;
  Muted& operator=(const Muted&) = delete;
  ~Muted() override { stream_.rdbuf(former_); }

 private:
  int_type overflow(int_type letter) override { return traits_type::not_eof(letter); }

  std::ostream& stream_;
  std::streambuf* former_;
};

void run_on_every_rank(std::span<char*> argv, const Ranks& ranks) {
  std::optional<Muted> results;
  std::optional<Muted> messages;
  if (!ranks.is_leader()) {
    results.emplace(std::cout);
    messages.emplace(std::cerr);
  }
  Watchdog watchdog(ranks);
  bool is_lost_contact = false;
  const int status = status_of([&] {
    try {
      run_command(argv, ranks);
      ranks.barrier();
    } catch (const std::exception& error) {
      is_lost_contact = Watchdog::is_lost_contact(error);
      throw;
    }
  });
  if (status != 0) {
    watchdog.fail({status, latest_message, is_lost_contact});
  }
  watchdog.finish();
}

}  // namespace

void sparseloom_own_process() {
  sparseloom::training::take_over_signals();
#ifdef __GLIBC__
  // Every step frees what the next one allocates. Handing that back would cost a fault per page.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 512 << 20);
#endif
}

int sparseloom_main(int argc, char** argv) {
  return reported(status_of([&] { run_command({argv, static_cast<size_t>(argc)}, Ranks()); }));
}

int sparseloom_main_in_group(int argc, char** argv, const char* group_name) {
  return reported(status_of([&] {
    const std::span arguments(argv, argc);
    const Ranks ranks(c10d::resolve_process_group(group_name));
    if (ranks.size() > 1 && argc > 1 && std::string_view(argv[1]) == "train") {
      run_on_every_rank(arguments, ranks);
    } else if (ranks.is_leader()) {
      run_command(arguments, Ranks());
    }
  }));
}

const char* sparseloom_message() { return latest_message.c_str(); }

int sparseloom_open(const char* folder, const char* device, sparseloom_run** run) {
  return status_of(
      [&] { *run = new sparseloom_run{sparseloom::training::Predictor::open({folder}, device)}; });
}

void sparseloom_close(sparseloom_run* run) { delete run; }

int sparseloom_serve(sparseloom_run* run, const char* command, const char* flags, size_t size,
                     const sparseloom_rows* rows) {
  sparseloom::training::Arguments arguments{.command = command};
  std::vector<sparseloom::training::OutputColumn> output;
  arguments.output = &output;
  std::vector<std::string> in_memory;
  for (const char* flag = flags; flag < flags + size; flag += std::strlen(flag) + 1) {
    const char* equals = std::strchr(flag, '=');
    equals == nullptr ? void(in_memory.emplace_back(flag))
                      : void(arguments.flags.emplace(std::string(flag, equals), equals + 1));
  }
  const auto answer = [&] {
    for (const sparseloom_rows* given = rows; const std::string& name : in_memory) {
      ++given;
      arguments.tables[name] =
          sparseloom::training::import_rows(name, {given->schema, given->array});
    }
    latest_message = serve(*run->predictor, arguments);
    if (!output.empty()) {
      export_rows(std::move(output), {rows->schema, rows->array});
    }
  };
  return arguments.has("data") ? status_of(answer) : status_of(answer, Console(nullptr));
}

int sparseloom_call(int argc, char** argv, void (*say)(const char*), bool (*wants_stop)()) {
  const auto answer = [&] {
    std::ostringstream out;
    dispatch(sparseloom::training::all_commands(), {argv, static_cast<size_t>(argc)}, Ranks(), out);
    latest_message = out.str();
  };
  return status_of(answer,
                   Console([say](const std::string& text) { say(text.c_str()); }, wants_stop));
}
