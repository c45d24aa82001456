#include "training/train/report/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "training/config/console.h"
#include "training/config/error.h"

namespace sparseloom::training {
namespace {

constexpr double kSecondsBetweenBars = 0.1;
constexpr double kSecondsBetweenLines = 10;
constexpr int kBarWidth = 16;
constexpr const char* kEraseLine = "\r\033[K";

size_t terminal_width() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(int64_t rows_per_epoch, int64_t epochs)
    : rows_per_epoch_(std::max<int64_t>(rows_per_epoch, 1)),
      epochs_(epochs),
      on_terminal_(Console::current().is_terminal()) {}

bool Progress::is_due() const {
  return since_shown_.seconds() >= (on_terminal_ ? kSecondsBetweenBars : kSecondsBetweenLines);
}

void Progress::show(int64_t epoch, int64_t rows_done, double loss) {
  const double fraction = std::min(1.0, static_cast<double>(rows_done) / rows_per_epoch_);
  const double rate = rows_seen_ / since_start_.seconds();
  const double rows_left = (static_cast<double>(epochs_ - epoch) - fraction) * rows_per_epoch_;
  const auto filled = static_cast<size_t>(fraction * kBarWidth);
  const std::string done = on_terminal_ ? concat('[', std::string(filled, '='),
                                                 std::string(kBarWidth - filled, ' '), ']')
                                        : concat(format_fixed(100 * fraction, 0), '%');
  const std::string line = concat("epoch ", epoch + 1, "/", epochs_, " ", done, "  loss ",
                                  format_fixed(loss, 4), "  ", format_count(std::llround(rate)),
                                  " rows/s  ", format_duration(rows_left / rate), " left");
  if (on_terminal_) {
    // A line that wrapped could not be erased.
    say(kEraseLine + line.substr(0, terminal_width() - 1));
    bar_is_drawn_ = true;
  } else {
    print(line);
  }
  since_shown_.restart();
}

void Progress::print(const std::string& line) {
  erase();
  say(line + "\n");
}

void Progress::erase() {
  if (bar_is_drawn_) {
    say(kEraseLine);
    bar_is_drawn_ = false;
  }
}

}  // namespace sparseloom::training
